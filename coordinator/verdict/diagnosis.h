#pragma once

#include <string>
#include <vector>

#include "compression/pipeline.h"

namespace wring {

// Where to look when a result misses a gate.
struct Diagnosis {
  struct Layer {
    std::string name;
    std::string harm;  // "4.2 dB", or "keeps 10% of its weights"
  };
  std::vector<Layer> worst_layers;
  std::vector<std::string> remedies;  // one for each kind of step, under its name
};

Diagnosis diagnose(const std::vector<StepRecord>& steps, const Model& original,
                   const Model& written, const Target& target);

}  // namespace wring
