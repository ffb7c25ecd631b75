#pragma once

#include "compression/step.h"
#include "quant/pack/packing_plan.h"

// Makes a language model round activations as its server will, before its weights are packed.

namespace wring {

struct ServingOptions {
  SmoothingOptions smooth;
  bool rounds_cache = false;  // to 8-bit floats
};

class Serving {
 public:
  // `layers` are those that will be packed. They lose any rounding that they had.
  Serving(const Model& model, const std::vector<LayerToPack>& layers,
          const ServingOptions& options);

  int count_passes() const { return (smoothed_.empty() ? 0 : 1) + (needs_text() ? 1 : 0); }
  int64_t count_temporary_bytes(const Model& model) const;
  bool needs_text() const;
  bool changes_graph() const {
    return was_rounded_ || !roundings_.empty() || options_.rounds_cache;
  }
  // As "int8 by token, and an fp8 cache"; empty if nothing is rounded.
  std::string description() const;

  // Adds the roundings, with scales of 1. Throws InputError unless the graph is a language model's.
  void sketch(Model& model) const;
  // A collective, which smooths the model and calibrates them too. Unless it needs text, `text` may
  // be null, and then nothing is smoothed.
  void apply(Model& model, const Dataset* text, const StepContext& context) const;

  // Says how each layer's input is rounded.
  void add_details(PackingPlan& plan) const;

 private:
  void calibrate(Model& model, const Dataset& text, Worker& worker) const;

  ServingOptions options_;
  bool was_rounded_;
  std::vector<std::string> layers_;
  std::map<std::string, ActivationRounding> roundings_;  // by layer
  std::map<std::string, ActivationRounding> smoothed_;   // those that gain by it
  std::map<std::string, std::string> experts_;           // by their inputs: pattern_of()
};

}  // namespace wring
