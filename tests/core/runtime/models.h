#pragma once

#include <gtest/gtest.h>

#include <cmath>

#include "core/files/onnx.h"
#include "core/runtime/executor.h"
#include "core/tensor/math.h"

// Small models in ONNX's text syntax, for the executor's tests.
namespace wring::test_models {

// In [-1, 1).
inline Tensor noise(const Shape& shape, uint64_t seed) {
  return random_uniform(shape, seed) * 2.0 + -1.0;
}

// Inputs whose names start with "w_" become random constants; with "w_positive", in [0.5, 1.5).
inline Model parse(const std::string& graph, int opset = 20) {
  Model model = parse_onnx("<ir_version: 10, opset_import: [\"\": " + std::to_string(opset) +
                           ", \"custom\": 1]> g " + graph);
  uint64_t seed = 100;
  std::erase_if(model.graph.inputs, [&](const std::string& name) {
    if (!name.starts_with("w_")) return false;
    Tensor value = noise(*known_shape(model, name), ++seed);
    if (name.starts_with("w_positive")) value = value * 0.5 + 1.0;
    value.freeze();
    model.graph.constants[name] = value;
    return true;
  });
  return model;
}

inline NamedTensors random_inputs(const Model& model, uint64_t seed = 1) {
  NamedTensors inputs;
  for (const std::string& name : model.graph.inputs) {
    inputs[name] = noise(*known_shape(model, name), ++seed) * 3.0;
  }
  return inputs;
}

// Observing all of these leaves nothing to fuse or fold.
inline std::vector<std::string> computed_tensors(const Model& model) {
  std::vector<std::string> names;
  for_each_node(model.graph, [&](const Node& node) {
    names.insert(names.end(), node.outputs.begin(), node.outputs.end());
  });
  return names;
}

inline testing::AssertionResult agree(const Tensors& actual, const Tensors& expected,
                                      double tolerance) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "counts differ";
  for (size_t output = 0; output < actual.size(); ++output) {
    if (actual[output].shape() != expected[output].shape() ||
        actual[output].dtype() != expected[output].dtype()) {
      return testing::AssertionFailure() << "output " << output << " differs in shape or type";
    }
    const std::vector<double> values = actual[output].to_vector<double>();
    const std::vector<double> wanted = expected[output].to_vector<double>();
    for (size_t i = 0; i < values.size(); ++i) {
      if (std::abs(values[i] - wanted[i]) <= tolerance * (1 + std::abs(wanted[i]))) continue;
      return testing::AssertionFailure() << "output " << output << ", element " << i << " is "
                                         << values[i] << ", not " << wanted[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace wring::test_models
