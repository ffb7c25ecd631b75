#include "coordinator/runtime/layer_kernels.h"

#include <algorithm>
#include <map>

#include "core/base/text.h"
#include "quant/lower/qdq.h"

namespace wring {
namespace {

bool is_layer_operator(const std::string& op) {
  return std::ranges::any_of(
      std::initializer_list<const char*>{"*Conv*", "*MatMul*", "*Gemm*", "*Attention", "*LSTM",
                                         "GRU", "RNN"},
      [&](const char* pattern) { return matches_glob(pattern, op); });
}

// The runtime names a node that it has rewritten after the old one, or after its output.
const Node* find_source(std::string name, const std::map<std::string, const Node*>& layers) {
  while (!layers.contains(name)) {
    const size_t cut = name.find_last_of("_/");
    if (cut == std::string::npos) return nullptr;
    name.resize(cut);
  }
  return layers.at(name);
}

}  // namespace

std::vector<LayerKernel> find_layer_kernels(const std::vector<KernelCall>& calls,
                                            const Model& model) {
  constexpr int64_t kInputInIntegers = 4;  // of MatMulNBits' `accuracy_level`
  std::map<std::string, const Node*> layers;
  for_each_node(model.graph, [&](const Node& node) {
    if (!is_layer_operator(node.op)) return;
    layers[node.name] = &node;
    layers.emplace(node.outputs.front(), &node);
  });
  std::vector<LayerKernel> kernels;
  for (const auto& [name, op] : calls) {
    if (!is_layer_operator(op)) continue;
    const Node* source = find_source(name, layers);
    const bool keeps_floats = source != nullptr && source->op == "MatMulNBits" &&
                              source->integer("accuracy_level", 0) != kInputInIntegers;
    kernels.push_back({source != nullptr ? source->name : name, op,
                       is_quantized_operator({.op = op}) && !keeps_floats});
  }
  return kernels;
}

}  // namespace wring
