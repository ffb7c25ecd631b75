#include <algorithm>
#include <unordered_map>

#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/quantizer.h"
#include "core/runtime/limits.h"
#include "core/runtime/preparation.h"
#include "core/runtime/registry.h"
#include "core/runtime/simplify.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// A compact value has at most kGrowth times its inputs' elements, and kSmall more.
constexpr int64_t kGrowth = 4;
constexpr int64_t kSmall = 4096;
// All of them together take at most kFoldedGrowth times the model's weights, and kFoldedBytes more.
constexpr int64_t kFoldedGrowth = 16;
constexpr int64_t kFoldedBytes = int64_t{16} << 20U;

int64_t total_size(const Tensors& tensors) {
  int64_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.defined() ? tensor.size() : 0;
  return total;
}

class Folder {
 public:
  Folder(Model& model, const FoldingRules& rules) : opset_(model.opset), rules_(rules) {
    for (const std::string& name : rules.kept) ++readers_[name];
    for_each_graph(model.graph, [&](Graph& graph) {
      for (const auto& [name, value] : graph.constants) homes_[name] = &graph.constants;
      for (const std::string& name : graph.outputs) ++readers_[name];
      for (const Node& node : graph.nodes) {
        for (const std::string& name : node.inputs) ++readers_[name];
      }
    });
  }

  void fold(Graph& graph, bool is_main) {
    NameSet folded;
    for (Node& node : graph.nodes) {
      for (Graph& inner : node.subgraphs) fold(inner, false);
      if (std::optional<Tensors> values = evaluate(node, is_main)) {
        replace(graph, node, *values);
        folded.insert(node.name);
      }
    }
    std::erase_if(graph.nodes, [&](const Node& node) { return folded.contains(node.name); });
  }

 private:
  bool may_fold(const Node& node) const {
    const Operator* definition = find_operator(node);
    const auto is_known = [&](const std::string& name) {
      return name.empty() || homes_.contains(name);
    };
    const auto is_kept = [&](const std::string& name) { return rules_.kept.contains(name); };
    return definition != nullptr && !definition->is_random &&
           std::ranges::all_of(node.inputs, is_known) &&
           std::ranges::none_of(node.outputs, is_kept) &&
           (!rules_.may_fold || rules_.may_fold(node));
  }

  std::optional<Tensors> evaluate(const Node& node, bool always_runs) const {
    if (!may_fold(node)) return std::nullopt;
    Tensors inputs;
    for (const std::string& name : node.inputs) {
      inputs.push_back(name.empty() ? Tensor() : homes_.at(name)->at(name));
    }
    const int64_t size_limit = kGrowth * total_size(inputs) + kSmall;
    Tensors values;
    try {
      NodeReader reader(node, opset_);
      const Kernel kernel = find_operator(node)->build(reader);
      if (!reader.unread_attributes().empty()) return std::nullopt;
      values = kernel(inputs);
      for (const Tensor& value : values) {
        if (value.defined()) MemoryAllowance::require_within(value.byte_count());
      }
      if (rules_.compact && total_size(values) > size_limit) return std::nullopt;
      for (Tensor& value : values) {
        if (rules_.compact && value.defined()) value = row_major(value);
      }
    } catch (const OverAllowance& error) {
      if (rules_.compact || !always_runs) return std::nullopt;
      throw InputError("node '{}' ({}): {}", node.name, node.op, error.what());
    } catch (const InputError&) {
      return std::nullopt;
    }
    values.resize(node.outputs.size());
    for (size_t i = 0; i < values.size(); ++i) {
      if (!node.outputs[i].empty() && !values[i].defined()) return std::nullopt;
    }
    return values;
  }

  void replace(Graph& graph, const Node& node, const Tensors& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const std::string& name = node.outputs[i];
      if (name.empty() || readers_[name] == 0) continue;
      const Tensor& value = values[i];
      value.freeze();
      graph.constants[name] = value;
      homes_[name] = &graph.constants;
    }
    for (const std::string& name : node.inputs) {
      if (!name.empty() && --readers_[name] == 0) homes_.at(name)->erase(name);
    }
  }

  int64_t opset_;
  const FoldingRules& rules_;
  std::unordered_map<std::string, NamedTensors*> homes_;  // where each constant is
  std::unordered_map<std::string, int64_t> readers_;
};

bool is_not_quantization(const Node& node) {
  return node.domain != kWringDomain && node.op != "QuantizeLinear" &&
         node.op != "DequantizeLinear" && node.op != "DynamicQuantizeLinear";
}

}  // namespace

void evaluate_constants(Model& model, const FoldingRules& rules) {
  // A node past this stays as it is, so no message is shown.
  std::optional<MemoryAllowance> allowance;
  if (rules.compact) allowance.emplace(kFoldedBytes + kFoldedGrowth * weight_bytes(model), "");
  Folder(model, rules).fold(model.graph, true);
}

void fold_constants(Model& model) {
  FoldingRules rules{.may_fold = is_not_quantization, .compact = true};
  for_each_graph(model.graph, [&](Graph& graph) {
    rules.kept.insert(graph.outputs.begin(), graph.outputs.end());
  });
  evaluate_constants(model, rules);
  remove_unused(model);
}

}  // namespace wring
