#pragma once

#include <map>
#include <string>

#include "core/graph/quantizer.h"
#include "quant/place/placement.h"

namespace wring {

// Every value that quantizing a model settles.
struct Decisions {
  // Equal ones share their scale's storage.
  std::map<std::string, Quantizer> activations;  // by tensor
  std::map<std::string, Quantizer> weights;      // by layer

  struct Bias {
    size_t input;
    Tensor values;
  };
  std::map<std::string, Bias> biases;  // by the node that reads one
  NamedTensors bias_changes;           // by layer: what correcting its bias added
};

// Gives each layer in a sub-graph that reads a tensor from outside its own copy of it. The copy is
// calibrated on the samples that take the branch, and its quantizer lands where runtimes fuse it.
void copy_captured_operands(Model& model);

// A copy of `model`, which `index` and `placement` describe, with the quantizers and biases in it.
Model insert_quantizers(const Model& model, const GraphIndex& index, const Placement& placement,
                        const Decisions& decisions);

}  // namespace wring
