#include "quant/transform/channel_paths.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/graph/edit.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Of a layer's data and of its output.
int64_t axes_after_channels(const Node& layer, const Tensor& weight) {
  return layer.op == "Conv" ? weight.rank() - 2 : 0;
}

Tensor along_channels(const Tensor& vector, int64_t axes_after) {
  return along_axis(vector, 0, axes_after + 1);
}

class PathTracer {
 public:
  PathTracer(const Model& model, const GraphIndex& index, const Node& source)
      : model_(model), index_(index), path_{.source = &source} {}

  std::optional<ChannelPath> trace() && {
    const std::optional<int64_t> after = start(*path_.source);
    const bool is_closed = after && path_.channels > 1 &&
                           follow(path_.source->outputs[0], *after) && !path_.readers.empty();
    return is_closed ? std::optional(std::move(path_)) : std::nullopt;
  }

 private:
  // Throughout, `after` and the results count a tensor's axes after its channels.
  std::optional<int64_t> start(const Node& node) {
    if (const auto layer = find_scalable_weights(node, index_)) {
      path_.channels = layer->weight.dim(*layer->channel_axis());
      take_constant(node, 1, layer->weight.rank() - 1 - *layer->channel_axis());
      if (!take_constant(node, 2, 0)) return std::nullopt;
      return axes_after_channels(node, layer->weight);
    }
    if (node.op == "Mul") return start_at_product(node);

    const bool is_last = node.op == "LayerNormalization" || node.op == "RMSNormalization";
    const bool is_second = node.op == "BatchNormalization" || node.op == "InstanceNormalization";
    const Tensor* scale = index_.constant(node.input(1));
    const int64_t after = is_second ? rank(node.outputs[0]) - 2 : 0;
    if ((!is_last && !is_second) || after < 0 || scale == nullptr || scale->rank() != 1 ||
        !take_constant(node, 1, 0) || !take_constant(node, 2, 0)) {
      return std::nullopt;
    }
    path_.channels = scale->size();
    return after;
  }

  std::optional<int64_t> start_at_product(const Node& mul) {
    const size_t input = index_.constant(mul.inputs[0]) != nullptr ? 0 : 1;
    const Tensor* scale = index_.constant(mul.inputs[input]);
    if (scale == nullptr || scale->dtype() != DType::kFloat32) return std::nullopt;
    const Shape& shape = scale->shape();
    const auto axis = std::ranges::find(shape, scale->size());
    if (axis == shape.end()) return std::nullopt;
    const int64_t after = shape.end() - axis - 1;
    path_.channels = scale->size();
    take_constant(mul, input, after);
    return after;
  }

  // False if the node has that input, and it is not a constant.
  bool take_constant(const Node& node, size_t input, int64_t after) {
    if (node.input(input).empty()) return true;
    path_.constants.push_back({&node, input, after});
    return index_.constant(node.input(input)) != nullptr;
  }

  int64_t rank(const std::string& tensor) const {
    return std::ssize(known_shape(model_, tensor).value_or(Shape()));
  }

  bool follow(const std::string& tensor, int64_t after) {
    // Two routes to one tensor would scale it twice.
    if (index_.is_output(tensor) || std::ranges::count(path_.tensors, tensor) > 0) return false;
    path_.tensors.push_back(tensor);
    return std::ranges::all_of(index_.uses(tensor), [&](const GraphIndex::Use& use) {
      const Node& node = *use.node;
      if (node.op == "Shape" || node.op == "Size") return true;
      if (const auto layer = find_scalable_weights(node, index_)) {
        path_.readers.push_back(&node);
        return use.input == 0 && after == axes_after_channels(node, layer->weight);
      }
      const std::optional<int64_t> next = node.domain.empty() ? pass(use, after) : std::nullopt;
      return next && follow(node.outputs[0], *next);
    });
  }

  std::optional<int64_t> pass(const GraphIndex::Use& use, int64_t after) {
    static const std::set<std::string> kElementWise{"Div", "Identity", "LeakyRelu", "PRelu",
                                                    "Relu"};
    static const std::set<std::string> kPools{"AveragePool", "GlobalAveragePool", "GlobalMaxPool",
                                              "MaxPool"};
    const Node& node = *use.node;
    const auto when = [](bool passes, int64_t axes) {
      return passes ? std::optional(axes) : std::nullopt;
    };
    if (node.op == "Mul") return after;
    if (node.op == "Add") return when(take_constant(node, 1 - use.input, after), after);
    if (use.input != 0) return std::nullopt;
    if (kElementWise.contains(node.op)) return after;
    if (kPools.contains(node.op)) return when(rank(node.inputs[0]) == after + 2, after);
    if (node.op == "Clip") return when(take_clip(node), after);
    if (node.op == "Flatten" || node.op == "Reshape" || node.op == "Squeeze") {
      return when(leaves_channels_last(node, after), 0);
    }
    const std::vector<int64_t> order = node.integers("perm");
    const auto place = std::ranges::find(order, std::ssize(order) - 1 - after);
    return when(node.op == "Transpose" && place != order.end(), order.end() - place - 1);
  }

  bool take_clip(const Node& clip) {
    const std::optional<Interval> bounds = clamp_bounds(clip, index_);
    const Interval all = Interval::everything();
    if (!bounds || (bounds->low != 0 && bounds->low != all.low)) return false;
    if (bounds->high == all.high) return true;
    path_.ceiling = static_cast<float>(bounds->high);
    return bounds->high > 0 && index_.sole_consumer(path_.source->outputs[0]) == &clip;
  }

  bool leaves_channels_last(const Node& node, int64_t after) const {
    const Shape from = known_shape(model_, node.inputs[0]).value_or(Shape());
    const Shape to = known_shape(model_, node.outputs[0]).value_or(Shape());
    const bool is_innermost =
        after == 0 ||
        (std::ssize(from) > after && std::count(from.end() - after, from.end(), 1) == after);
    return is_innermost && !to.empty() && to.back() == path_.channels;
  }

  const Model& model_;
  const GraphIndex& index_;
  ChannelPath path_;
};

bool is_pinned(const ChannelPath& path, const std::set<std::string>& tensors) {
  const auto pinned = [&](const std::string& tensor) { return tensors.contains(tensor); };
  return std::ranges::any_of(path.tensors, pinned) || pinned(path.source->input(1)) ||
         std::ranges::any_of(path.readers,
                             [&](const Node* node) { return pinned(node->inputs[1]); });
}

}  // namespace

std::vector<ChannelPath> find_channel_paths(const Model& model, const GraphIndex& index,
                                            const std::set<std::string>& pinned) {
  std::vector<ChannelPath> paths;
  for_each_node(model.graph, [&](const Node& node) {
    std::optional<ChannelPath> path = PathTracer(model, index, node).trace();
    if (path && !is_pinned(*path, pinned)) paths.push_back(*std::move(path));
  });
  return paths;
}

std::optional<Layer> find_scalable_weights(const Node& node, const GraphIndex& index) {
  std::optional<Layer> layer = find_layer(node, index);
  const bool is_scalable = layer && layer->data_axis() &&
                           index.constant(node.inputs[1]) != nullptr &&
                           index.uses(node.inputs[1]).size() == 1 &&
                           layer->weight.dtype() == DType::kFloat32 && layer->weight.size() > 0;
  return is_scalable ? layer : std::nullopt;
}

std::set<std::string> pinned_tensors(const QuantizeOptions& options) {
  std::set<std::string> tensors;
  for (const GivenScale& given : options.scales) tensors.insert(given.tensor.text);
  for (const std::vector<Mention>& tie : options.ties) {
    for (const Mention& member : tie) tensors.insert(member.text);
  }
  return tensors;
}

ChannelScaler::ChannelScaler(const Model& model, const GraphIndex& index)
    : index_(index), result_(model), names_(model.graph) {
  for_each_graph(result_.graph, [&](Graph& graph) {
    for (Node& node : graph.nodes) nodes_[node.name] = &node;
    for (auto& [name, value] : graph.constants) constants_[name] = &value;
  });
}

void ChannelScaler::divide(const ChannelPath& path, const std::vector<float>& factors) {
  const Tensor vector = Tensor::of(factors);
  for (const auto& [node, input, after] : path.constants) {
    replace(*node, input, constant(*node, input) / along_channels(vector, after));
  }
  for (const Node* reader : path.readers) multiply_weights(*reader, vector);
}

Node ChannelScaler::divide_input(const std::vector<const Node*>& readers,
                                 const std::vector<float>& factors) {
  const Node& first = *readers.front();
  const std::string& input = first.inputs[0];
  const std::string output = names_.make(input + "/smoothed");
  const Node mul{
      names_.make(output + "/Mul"), "Mul", {input, names_.make(output + "/factors")}, {output}};
  const Tensor vector = Tensor::of(factors);
  (result_.graph.constants[mul.inputs[1]] = row_major(along_channels(
       map(MapOp::kReciprocal, vector), axes_after_channels(first, constant(first, 1)))))
      .freeze();
  if (result_.types.contains(input)) result_.types[output] = result_.types[input];
  for (const Node* reader : readers) {
    multiply_weights(*reader, vector);
    nodes_.at(reader->name)->inputs[0] = output;
  }
  return added_[first.name] = mul;
}

void ChannelScaler::move_bias(const ChannelPath& path, const std::vector<float>& amounts) {
  const Tensor vector = Tensor::of(amounts);
  add_to_bias(*path.source, vector * -1.0);
  for (const Node* reader : path.readers) {
    const Tensor weights = grouped_weights(*reader, constant(*reader, 1));
    const Tensor products = weights * reshape(vector, {weights.dim(0), 1, -1, 1});
    add_to_bias(*reader, reshape(reduce(ReduceOp::kSum, products, {2, 3}), {-1}));
  }
}

Model ChannelScaler::finish() && {
  for_each_graph(result_.graph, [&](Graph& graph) {
    for (Node& node : std::exchange(graph.nodes, {})) {
      if (const auto mul = added_.find(node.name); mul != added_.end()) {
        graph.nodes.push_back(mul->second);
      }
      graph.nodes.push_back(std::move(node));
    }
  });
  remove_unused(result_);
  return std::move(result_);
}

const Tensor& ChannelScaler::constant(const Node& node, size_t input) const {
  return *constants_.at(nodes_.at(node.name)->inputs[input]);
}

// Under a new name if there was none, or others read it.
void ChannelScaler::replace(const Node& node, size_t input, const Tensor& values) {
  std::vector<std::string>& inputs = nodes_.at(node.name)->inputs;
  inputs.resize(std::max(inputs.size(), input + 1));
  std::string& name = inputs[input];
  if (name.empty() || index_.uses(name).size() > 1 || index_.is_output(name)) {
    name = names_.make(node.name + "/rescaled");
    constants_[name] = &result_.graph.constants[name];
  }
  result_.types.erase(name);
  (*constants_.at(name) = row_major(values)).freeze();
}

void ChannelScaler::multiply_weights(const Node& reader, const Tensor& factors) {
  replace(reader, 1, scale_inputs(reader, constant(reader, 1), factors));
}

void ChannelScaler::add_to_bias(const Node& layer, const Tensor& addend) {
  const bool has_bias = !nodes_.at(layer.name)->input(2).empty();
  replace(layer, 2, has_bias ? constant(layer, 2) + addend : addend);
}

}  // namespace wring
