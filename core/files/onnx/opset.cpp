#include <onnx/defs/schema.h>
#include <onnx/version_converter/convert.h>

#include <algorithm>
#include <span>
#include <unordered_map>
#include <utility>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"
#include "core/graph/index.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The converter's time grows with the square of the graph that it is given.
constexpr size_t kNodesPerConversion = 128;

bool needs_conversion(const Node& node, int64_t from, int64_t to) {
  if (!node.domain.empty()) return false;
  if (node.op == "Scan" && from < 9) {
    throw InputError("node '{}' is a Scan of opset 8; export the model at opset 9 or later",
                     node.name);
  }
  // Since then Constant, If, Loop and Scan have only gained types.
  if (node.op == "Constant" || !node.subgraphs.empty()) return false;
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op, static_cast<int>(from));
  return schema != nullptr &&
         schema != onnx::OpSchemaRegistry::Schema(node.op, static_cast<int>(to));
}

// The converter drops names, mistreats sub-graphs and refuses unknown operators. So it is given
// only the nodes whose operators changed, side by side and unconnected, and each result is spliced
// in.
class OpsetRaiser {
 public:
  OpsetRaiser(Model& model, int64_t opset)
      : model_(model), opset_(opset), index_(model.graph), names_(model.graph) {}

  void run() {
    std::vector<const Node*> nodes;
    for_each_node(std::as_const(model_.graph), [&](const Node& node) {
      if (needs_conversion(node, model_.opset, opset_)) nodes.push_back(&node);
    });
    for (size_t first = 0; first < nodes.size(); first += kNodesPerConversion) {
      convert(std::span(nodes).subspan(first, std::min(kNodesPerConversion, nodes.size() - first)));
    }
    for_each_graph(model_.graph, [&](Graph& graph) { splice(graph); });
    model_.opset = opset_;
  }

 private:
  using Aliases = std::unordered_map<std::string, std::string>;

  // Gives each of `tensors` a name of its own in `batch`, and adds it to `ends`.
  void detach(std::vector<std::string>& tensors, std::vector<std::string>& ends, Model& batch,
              std::vector<std::string>& originals) const {
    while (!tensors.empty() && tensors.back().empty()) tensors.pop_back();
    for (std::string& tensor : tensors) {
      if (tensor.empty()) continue;
      const std::string alias = "t" + std::to_string(batch.types.size());
      const auto type = model_.types.find(tensor);
      batch.types[alias] = type == model_.types.end() ? TensorType{} : type->second;
      ends.push_back(alias);
      originals.push_back(std::exchange(tensor, alias));
    }
  }

  void convert(std::span<const Node* const> nodes) {
    Model batch{.opset = model_.opset};
    std::vector<std::string> inputs;
    std::vector<std::string> outputs;
    for (const Node* original : nodes) {
      Node& node = batch.graph.nodes.emplace_back(*original);
      // Hardmax changed as Softmax did, but the converter adapts only the latter.
      if (node.op == "Hardmax") node.op = "Softmax";
      detach(node.inputs, batch.graph.inputs, batch, inputs);
      detach(node.outputs, batch.graph.outputs, batch, outputs);
    }
    Graph converted;
    try {
      onnx::ModelProto proto = onnx::version_conversion::ConvertVersion(
          export_model(batch, write_inline), static_cast<int>(opset_));
      TensorFiles none;
      converted = import_model(proto, none).graph;
    } catch (const std::exception& error) {
      if (nodes.size() == 1) {
        throw InputError(
            "node '{}' ({}) cannot be converted from opset {} to {} ({}); export the "
            "model at opset {}",
            nodes[0]->name, nodes[0]->op, model_.opset, opset_, library_message(error), opset_);
      }
      convert(nodes.first(nodes.size() / 2));
      convert(nodes.subspan(nodes.size() / 2));
      return;
    }
    Aliases aliases{{"", ""}};
    for (size_t i = 0; i < inputs.size(); ++i) aliases[converted.inputs.at(i)] = inputs[i];
    for (size_t i = 0; i < outputs.size(); ++i) aliases[converted.outputs.at(i)] = outputs[i];
    auto next = converted.nodes.begin();
    for (const Node* original : nodes) {
      Graph& replacement = replacements_[original->name];
      take_replacement(*original, converted, next, aliases, replacement);
      repair(*original, replacement);
    }
  }

  // Takes nodes up to the one that makes the original's outputs, and gives them real names.
  void take_replacement(const Node& original, Graph& converted, std::vector<Node>::iterator& next,
                        Aliases& aliases, Graph& replacement) {
    const auto restore = [&](std::string& tensor, const std::string& wanted) {
      const auto [alias, is_new] = aliases.try_emplace(tensor);
      if (is_new) alias->second = names_.make(wanted);
      const auto constant = converted.constants.find(tensor);
      if (constant != converted.constants.end()) {
        replacement.constants[alias->second] = constant->second;
      }
      tensor = alias->second;
    };
    for (bool is_last = false; !is_last && next != converted.nodes.end(); ++next) {
      Node& node = replacement.nodes.emplace_back(std::move(*next));
      is_last = std::ranges::any_of(node.outputs, [&](const std::string& output) {
        return !output.empty() && aliases.contains(output);
      });
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        restore(node.inputs[i], fmt::format("{}_input_{}", original.name, i));
      }
      for (std::string& output : node.outputs) restore(output, original.name + "_" + node.op);
    }
    const bool has_name = std::ranges::count(replacement.nodes, original.name, &Node::name) != 0;
    if (!has_name) replacement.nodes.back().name = original.name;
    for (Node& node : replacement.nodes) {
      if (node.name != original.name) node.name = node.outputs.front();
    }
  }

  // Puts right what the converter gets wrong.
  void repair(const Node& original, Graph& replacement) {
    Node& node = *std::ranges::find(replacement.nodes, original.name, &Node::name);
    if (original.op == "Hardmax") node.op = original.op;
    if (original.op == "Resize" || original.op == "Upsample") repair_resize(original, replacement);
    if (original.op == "GroupNormalization") repair_group_norm(original, replacement);
    if (original.op == "PRelu" && model_.opset < 7) repair_slope(node, replacement);
    if (original.op != "Clip" && original.op != "Pad") return;
    // Limits and padding values that were attributes come back as float32, whatever the input is.
    const auto type = model_.types.find(original.input(0));
    for (auto& [name, value] : replacement.constants) {
      if (type == model_.types.end() || value.dtype() != DType::kFloat32) continue;
      value = cast(value, type->second.dtype);
      value.freeze();
    }
  }

  std::string add_constant(Graph& replacement, const std::string& wanted, const Tensor& value) {
    std::string name = names_.make(wanted);
    (replacement.constants[name] = value).freeze();
    return name;
  }

  // Opset 21 takes a scale and a bias for each channel, where opset 18 took one for each group.
  void repair_group_norm(Node norm, Graph& replacement) {
    if (model_.opset >= 21 || opset_ < 21) return;
    replacement = {};
    const auto add = [&](const std::string& op, const std::vector<std::string>& inputs) {
      std::string name = names_.make(norm.name + "_" + op);
      replacement.nodes.push_back({name, op, inputs, {name}});
      return name;
    };
    const auto list = [&](const std::vector<int64_t>& values) {
      return add_constant(replacement, norm.name + "_sizes", Tensor::of(values));
    };
    const std::string channels = add("Gather", {add("Shape", {norm.input(0)}), list({1})});
    const std::string group_size = add("Div", {channels, list({norm.integer("num_groups", 1)})});
    for (const size_t input : {1, 2}) {
      const std::string column = add("Reshape", {norm.input(input), list({-1, 1})});
      norm.inputs.at(input) = add("Reshape", {add("Expand", {column, group_size}), list({-1})});
    }
    replacement.nodes.push_back(std::move(norm));
  }

  // Before opset 7 a vector of slopes ran along the channels, not along the last axis.
  void repair_slope(Node& prelu, Graph& replacement) {
    const Tensor* slope = index_.constant(prelu.input(1));
    const auto rank = std::ssize(known_shape(model_, prelu.input(0)).value_or(Shape{}));
    if (slope == nullptr || slope->rank() != 1 || rank < 3) return;
    prelu.inputs[1] = add_constant(replacement, prelu.name + "_slope", along_axis(*slope, 1, rank));
  }

  // Before opset 11 coordinates were asymmetric, and the nearest was found by rounding down on
  // axes that grow and up on axes that shrink.
  void repair_resize(const Node& original, Graph& replacement) {
    if (model_.opset >= 11) return;
    Node& resize = replacement.nodes.back();
    replacement.constants.erase(std::exchange(resize.inputs[1], ""));
    resize.attributes["coordinate_transformation_mode"] = "asymmetric";
    if (resize.text("mode", "nearest") != "nearest") return;
    bool grows = true;
    bool shrinks = original.op == "Resize";
    if (const Tensor* constant = index_.constant(resize.inputs[2])) {
      const std::vector<float> scales = constant->to_vector<float>();
      grows = std::ranges::any_of(scales, [](float scale) { return scale > 1; });
      shrinks = std::ranges::any_of(scales, [](float scale) { return scale < 1; });
    }
    resize.attributes["nearest_mode"] = shrinks && !grows ? "ceil" : "floor";
    if (shrinks && grows) shrink_then_grow(replacement);
  }

  void shrink_then_grow(Graph& replacement) {
    Node grow = std::move(replacement.nodes.back());
    replacement.nodes.pop_back();
    const std::string one = add_constant(replacement, grow.name + "_one", Tensor::scalar(1.0F));
    const auto limit_scales = [&](Node& resize, const std::string& op) {
      const std::string name = names_.make(resize.name + "_scales");
      replacement.nodes.push_back({name, op, {std::exchange(resize.inputs[2], name), one}, {name}});
    };
    Node shrink = grow;
    shrink.name = shrink.outputs[0] = grow.inputs[0] = names_.make(grow.name + "_shrink");
    shrink.attributes["nearest_mode"] = "ceil";
    limit_scales(shrink, "Min");
    limit_scales(grow, "Max");
    replacement.nodes.push_back(std::move(shrink));
    replacement.nodes.push_back(std::move(grow));
  }

  void splice(Graph& graph) {
    std::vector<Node> nodes;
    for (Node& node : graph.nodes) {
      const auto found = replacements_.find(node.name);
      if (found == replacements_.end()) {
        nodes.push_back(std::move(node));
        continue;
      }
      graph.constants.merge(found->second.constants);
      std::ranges::move(found->second.nodes, std::back_inserter(nodes));
    }
    graph.nodes = std::move(nodes);
  }

  Model& model_;
  int64_t opset_;
  GraphIndex index_;
  NameMaker names_;
  std::unordered_map<std::string, Graph> replacements_;  // by the name of the node replaced
};

}  // namespace

void raise_opset(Model& model, int64_t opset) {
  if (model.opset >= opset) return;
  OpsetRaiser(model, opset).run();
  infer_types(model);
}

}  // namespace wring
