#include "quant/effect/judged.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_set>

#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "quant/layer.h"

namespace wring {
namespace {

using TensorSet = std::unordered_set<std::string>;

bool reads_only_shape(const Node& node) { return node.op == "Shape" || node.op == "Size"; }

bool rounds_to_whole(const Node& node) {
  return node.op == "Ceil" || node.op == "Floor" || node.op == "Round" ||
         (node.op == "Cast" && !is_floating(dtype_from_onnx(node.integer("to", 0))));
}

// The inputs whose values decide the shape of the node's result.
std::vector<size_t> size_inputs(const Node& node) {
  static const std::map<std::string, std::vector<size_t>> kInputs{
      {"ConstantOfShape", {0}}, {"Expand", {1}},    {"Loop", {0}},
      {"OneHot", {1}},          {"Pad", {1}},       {"Range", {0, 1}},
      {"Reshape", {1}},         {"Resize", {2, 3}}, {"Slice", {1, 2}},
      {"Split", {1}},           {"Tile", {1}}};
  const auto found = kInputs.find(node.op);
  return found == kInputs.end() ? std::vector<size_t>() : found->second;
}

std::vector<std::string> all_inputs(const Node& node) {
  std::vector<std::string> inputs = captured_inputs(node);
  inputs.insert(inputs.begin(), node.inputs.begin(), node.inputs.end());
  return inputs;
}

class JudgedFinder {
 public:
  explicit JudgedFinder(const Model& model) : model_(model), index_(model.graph) {
    trace_back();
    trace_forward();
  }

  std::vector<JudgedTensor> find() && {
    for (const std::string& output : model_.graph.outputs) {
      for (const std::string& part : unlike_parts(output)) judge(part);
    }
    for (const Node& node : model_.graph.nodes) {
      if (rounds_to_whole(node) && sizes_.contains(node.outputs[0]) &&
          smooth_.contains(node.inputs[0]) && is_float(node.inputs[0])) {
        judged_.push_back({node.inputs[0], true});
      }
    }
    return std::move(judged_);
  }

 private:
  bool has_weights(const Node& node) const {
    bool found = is_product(node) || has_unquantizable_weights(node, index_);
    for (const Graph& graph : node.subgraphs) {
      found = found || std::ranges::any_of(graph.nodes,
                                           [&](const Node& inner) { return has_weights(inner); });
    }
    return found;
  }

  bool is_float(const std::string& tensor) const {
    const auto type = model_.types.find(tensor);
    return type == model_.types.end() || is_floating(type->second.dtype);
  }

  void trace_back() {
    for (auto node = model_.graph.nodes.rbegin(); node != model_.graph.nodes.rend(); ++node) {
      const auto gives = [&](const TensorSet& set) {
        return std::ranges::any_of(node->outputs, [&](auto& name) { return set.contains(name); });
      };
      const std::vector<std::string> inputs = all_inputs(*node);
      if (has_weights(*node) || gives(before_layers_)) {
        before_layers_.insert(inputs.begin(), inputs.end());
      }
      for (const size_t input : size_inputs(*node)) sizes_.insert(node->input(input));
      if (gives(sizes_) && !reads_only_shape(*node) && !has_weights(*node)) {
        sizes_.insert(inputs.begin(), inputs.end());
      }
    }
  }

  // A filter that layers follow routes tokens to experts, and leaves the outputs' shapes alone.
  bool chooses(const Node& node) const {
    const bool filters = node.op == "NonZero" || node.op == "Compress" || node.op == "Unique";
    return chooses_boxes(model_.graph, node) ||
           (filters && !before_layers_.contains(node.outputs[0]));
  }

  void trace_forward() {
    for (const Node& node : model_.graph.nodes) {
      if (reads_only_shape(node)) continue;
      const std::vector<std::string> inputs = all_inputs(node);
      const auto reads = [&](const TensorSet& set) {
        return std::ranges::any_of(inputs, [&](auto& name) { return set.contains(name); });
      };
      const bool is_layer = has_weights(node);
      const bool is_chosen = reads(chosen_) || (reads(learned_) && chooses(node));
      const bool is_smooth = !is_chosen && (is_layer || (reads(smooth_) && !rounds_to_whole(node)));
      const bool is_learned = is_layer || reads(learned_);
      for (const std::string& output : node.outputs) {
        if (output.empty()) continue;
        if (is_learned) learned_.insert(output);
        if (is_chosen) chosen_.insert(output);
        if (is_smooth) smooth_.insert(output);
      }
    }
  }

  // Coordinates in pixels would drown the scores beside them. Parts that unlike operators made are
  // taken for unlike things.
  std::vector<std::string> unlike_parts(const std::string& output) const {
    const Node* node = index_.producer(output);
    while (node != nullptr && (node->op == "Transpose" || node->op == "Reshape" ||
                               node->op == "Identity" || node->op == "Cast")) {
      node = index_.producer(node->inputs[0]);
    }
    if (node == nullptr || node->op != "Concat") return {output};
    std::set<std::string> makers;
    for (const std::string& part : node->inputs) {
      if (learned_.contains(part)) makers.insert(index_.producer(part)->op);
    }
    return makers.size() > 1 ? node->inputs : std::vector{output};
  }

  void judge(const std::string& output) {
    for (std::vector<std::string> open{output}; !open.empty();) {
      const std::string tensor = std::move(open.back());
      open.pop_back();
      if (!learned_.contains(tensor) || !visited_.insert(tensor).second) continue;
      const Node& maker = *index_.producer(tensor);
      const bool hides_its_floats = !maker.subgraphs.empty() && has_weights(maker);
      if (smooth_.contains(tensor) && (is_float(tensor) || hides_its_floats)) {
        judged_.push_back({tensor});
      } else {
        std::ranges::reverse_copy(all_inputs(maker), std::back_inserter(open));
      }
    }
  }

  const Model& model_;
  const GraphIndex index_;
  TensorSet sizes_;          // whose values decide a shape
  TensorSet before_layers_;  // that a layer depends on
  TensorSet learned_;        // whose values depend on a layer
  TensorSet chosen_;         // and on a choice among what layers gave
  TensorSet smooth_;         // that are learned, with no choice or rounding since the last layer
  TensorSet visited_;
  std::vector<JudgedTensor> judged_;
};

}  // namespace

std::vector<JudgedTensor> find_judged_tensors(const Model& model) {
  return JudgedFinder(model).find();
}

// A router of experts, or a classifier's best five, keeps fewer than a detector does.
bool chooses_boxes(const Graph& graph, const Node& node) {
  constexpr int64_t kFewestKept = 32;
  if (node.op != "TopK") return node.op == "NonMaxSuppression";
  const auto count = graph.constants.find(node.input(1));
  return count == graph.constants.end() || count->second.item<int64_t>() >= kFewestKept;
}

Model giving(Model model, const std::vector<JudgedTensor>& tensors) {
  std::vector<std::string> outputs;
  const GraphIndex index(model.graph);
  for (const JudgedTensor& tensor : tensors) {
    const Node* reader = index.sole_consumer(tensor.name);
    const bool is_replaced = reader != nullptr && is_quantizer(*reader);
    outputs.push_back(is_replaced ? reader->outputs[0] : tensor.name);
  }
  model.graph.outputs = outputs;
  remove_unused(model);
  for (const std::string& output : outputs) model.types.try_emplace(output);
  return model;
}

}  // namespace wring
