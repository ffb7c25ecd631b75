#include <algorithm>
#include <cmath>
#include <limits>

#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/layer.h"
#include "core/runtime/simplify/passes.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using PerChannel = std::vector<double>;

// Adding this or less masks a score. As a bias it would leave the layer no useful range.
constexpr double kMask = -1e4;

// y = x * scale + shift
struct Affine {
  PerChannel scale;
  PerChannel shift;
};

// A layer's output, whose channels are axis 1.
struct Output {
  int64_t rank;
  int64_t channels;
};

bool all_equal(const PerChannel& values, double expected) {
  return std::ranges::all_of(values, [&](double value) { return value == expected; });
}

bool all_finite(const PerChannel& values) {
  return std::ranges::all_of(
      values, [](double value) { return std::abs(value) <= std::numeric_limits<float>::max(); });
}

// Absent unless `constant` broadcasts to `output` and varies along its channels alone.
std::optional<PerChannel> per_channel(const Tensor* constant, const Output& output) {
  if (constant == nullptr || constant->rank() > output.rank) return std::nullopt;
  if (constant->size() == 1) return PerChannel(output.channels, constant->item<double>());
  const int64_t axis = 1 - (output.rank - constant->rank());
  if (axis < 0 || constant->dim(axis) != output.channels || constant->size() != output.channels) {
    return std::nullopt;
  }
  return constant->to_vector<double>();
}

std::optional<Affine> batch_norm_affine(const Node& node, const GraphIndex& index,
                                        int64_t channels) {
  if (node.integer("training_mode", 0) != 0 ||
      !std::all_of(node.outputs.begin() + 1, node.outputs.end(),
                   [](const std::string& output) { return output.empty(); })) {
    return std::nullopt;
  }
  std::vector<PerChannel> parts;
  for (size_t input = 1; input <= 4; ++input) {
    const Tensor* constant = index.constant(node.input(input));
    if (constant == nullptr || constant->size() != channels) return std::nullopt;
    parts.push_back(constant->to_vector<double>());
  }
  Affine affine{.scale = parts[0], .shift = parts[1]};
  const PerChannel& means = parts[2];
  const PerChannel& variances = parts[3];
  const double epsilon = node.real("epsilon", 1e-5F);
  for (int64_t channel = 0; channel < channels; ++channel) {
    affine.scale[channel] /= std::sqrt(variances[channel] + epsilon);
    affine.shift[channel] -= means[channel] * affine.scale[channel];
  }
  return affine;
}

std::optional<Affine> arithmetic_affine(const Node& node, const GraphIndex& index,
                                        const Output& output) {
  const bool constant_is_first = index.constant(node.input(0)) != nullptr;
  std::optional<PerChannel> values =
      per_channel(index.constant(node.input(constant_is_first ? 0 : 1)), output);
  if (!values) return std::nullopt;
  Affine affine{PerChannel(output.channels, 1), PerChannel(output.channels, 0)};
  const auto negate = [](PerChannel& list) {
    std::ranges::transform(list, list.begin(), std::negate{});
  };
  if (is_op(node, "Add") || is_op(node, "Sub")) {
    affine.shift = *values;
    if (node.op == "Sub") negate(constant_is_first ? affine.scale : affine.shift);
    if (std::ranges::min(affine.shift) <= kMask) return std::nullopt;
  } else if (is_op(node, "Mul")) {
    affine.scale = *values;
  } else if (is_op(node, "Div") && !constant_is_first) {
    std::ranges::transform(*values, affine.scale.begin(), [](double value) { return 1 / value; });
  } else {
    return std::nullopt;
  }
  return affine;
}

// How much a Pad adds before each axis and then after each; absent unless it adds only zeros.
std::optional<std::vector<int64_t>> zero_padding(const Node& pad, const GraphIndex& index,
                                                 int64_t rank) {
  const Tensor* amounts = index.constant(pad.input(1));
  const Tensor* value = index.constant(pad.input(2));
  const Tensor* listed_axes = index.constant(pad.input(3));
  const bool is_zero = pad.input(2).empty() ||
                       (value != nullptr && value->size() == 1 && value->item<double>() == 0);
  if (pad.text("mode", "constant") != "constant" || amounts == nullptr || !is_zero ||
      (!pad.input(3).empty() && listed_axes == nullptr)) {
    return std::nullopt;
  }
  const auto axes = (listed_axes != nullptr ? *listed_axes : iota(rank)).to_vector<int64_t>();
  const auto counts = amounts->to_vector<int64_t>();
  if (counts.size() != 2 * axes.size()) return std::nullopt;
  std::vector<int64_t> padding(2 * rank, 0);
  for (size_t i = 0; i < counts.size(); ++i) {
    const int64_t axis = normalize_axis(axes[i % axes.size()], rank);
    if (counts[i] < 0 || (axis < 2 && counts[i] != 0)) return std::nullopt;
    padding[i < axes.size() ? axis : rank + axis] = counts[i];
  }
  return padding;
}

// Edits nodes in place and only adds constants, so one index serves throughout.
class LayerFolder {
 public:
  LayerFolder(Graph& graph, Model& model, const GraphIndex& index, NameMaker& names)
      : graph_(graph), model_(model), index_(index), names_(names) {}

  void run() {
    for (Node& node : graph_.nodes) {
      if (is_op(node, "Conv")) absorb_padding(node);
      const bool absorbed = absorb_followers(node);
      if (is_op(node, "Gemm") && !absorbed) {
        absorb_factor(node, "alpha", index_.constant(node.input(1)) != nullptr ? 1 : 0);
        absorb_factor(node, "beta", 2);
      }
    }
  }

 private:
  // Other readers of the old constant keep it.
  void set_input(Node& node, size_t input, const Tensor& value, const char* suffix) {
    node.inputs.resize(std::max(node.inputs.size(), input + 1));
    std::string& name = node.inputs[input];
    if (index_.sole_consumer(name) != &node) name = names_.make(node.name + suffix);
    (graph_.constants[name] = row_major(value)).freeze();
    const auto mask = model_.masks.find({node.name, input});
    if (mask != model_.masks.end()) mask->second.backup = {};
  }

  void absorb_padding(Node& conv) const {
    const Node* pad = index_.producer(conv.input(0));
    const std::optional<Shape> weight = known_shape(model_, conv.input(1));
    const std::string auto_pad = conv.text("auto_pad", "NOTSET");
    if (pad == nullptr || !is_op(*pad, "Pad") || !weight || weight->size() < 3 ||
        (auto_pad != "NOTSET" && auto_pad != "VALID")) {
      return;
    }
    const int64_t rank = std::ssize(*weight);
    const auto padding = zero_padding(*pad, index_, rank);
    if (!padding) return;
    std::vector<int64_t> pads = conv.integers("pads");
    pads.resize(2 * (rank - 2), 0);
    for (int64_t axis = 2; axis < rank; ++axis) {
      pads[axis - 2] += (*padding)[axis];
      pads[rank - 2 + axis - 2] += (*padding)[rank + axis];
    }
    conv.attributes["pads"] = pads;
    conv.attributes.erase("auto_pad");
    conv.inputs[0] = pad->input(0);
  }

  void absorb_factor(Node& gemm, const std::string& attribute, size_t input) {
    const float factor = gemm.real(attribute, 1);
    const Tensor* constant = index_.constant(gemm.input(input));
    if (factor != 1 && !gemm.input(input).empty()) {
      if (constant == nullptr || !is_floating(constant->dtype())) return;
      set_input(gemm, input, *constant * factor, input == 2 ? "_bias" : "_weight");
    }
    gemm.attributes.erase(attribute);
  }

  std::optional<Output> output_of(const Node& node, const Tensor& weight) const {
    if (weight.size() == 0 || !is_floating(weight.dtype())) return std::nullopt;
    const bool has_filters =
        is_op(node, "Conv") || (is_op(node, "ConvTranspose") && node.integer("group", 1) > 0);
    const bool gives_matrix =
        is_op(node, "Gemm") ||
        (is_op(node, "MatMul") && known_shape(model_, node.input(0)).value_or(Shape{}).size() == 2);
    if (has_filters ? weight.rank() <= 2 : !gives_matrix || weight.rank() != 2) return std::nullopt;
    return Output{weight.rank(), output_channels(node, weight.shape())};
  }

  // What the layer does to its bare product; absent if its bias is not a constant for each channel.
  std::optional<Affine> own_affine(const Node& layer, const Output& output) const {
    Affine affine{PerChannel(output.channels, layer.real("alpha", 1)),
                  PerChannel(output.channels, 0)};
    if (layer.input(2).empty()) return affine;
    const auto bias = per_channel(index_.constant(layer.input(2)), {2, output.channels});
    if (!bias) return std::nullopt;
    const double beta = layer.real("beta", 1);
    std::ranges::transform(*bias, affine.shift.begin(), [&](double value) { return value * beta; });
    return affine;
  }

  // Adds what `follower` does to `total`, if it can.
  bool compose(const Node& follower, const Output& output, Affine& total) const {
    std::optional<Affine> next = is_op(follower, "BatchNormalization")
                                     ? batch_norm_affine(follower, index_, output.channels)
                                     : arithmetic_affine(follower, index_, output);
    if (!next) return false;
    for (int64_t channel = 0; channel < output.channels; ++channel) {
      next->shift[channel] += total.shift[channel] * next->scale[channel];
      next->scale[channel] *= total.scale[channel];
    }
    if (!all_finite(next->scale) || !all_finite(next->shift)) return false;
    total = *std::move(next);
    return true;
  }

  static Tensor scale_channels(const Node& layer, const Tensor& weight, const PerChannel& scale) {
    return scale_outputs(layer, weight, cast(Tensor::of(scale), weight.dtype()));
  }

  // Returns whether there was any to absorb; if so, Gemm's alpha and beta went with them.
  bool absorb_followers(Node& layer) {
    const Tensor* constant = index_.constant(layer.input(1));
    const std::optional<Output> output =
        constant != nullptr ? output_of(layer, *constant) : std::nullopt;
    std::optional<Affine> total = output ? own_affine(layer, *output) : std::nullopt;
    if (!total) return false;
    const std::string own_output = layer.outputs[0];
    for (const Node* follower = index_.sole_consumer(own_output);
         follower != nullptr && compose(*follower, *output, *total);
         follower = index_.sole_consumer(layer.outputs[0])) {
      Node& absorbed = graph_.nodes[follower - graph_.nodes.data()];
      layer.outputs[0] = absorbed.outputs[0];
      absorbed.outputs.clear();
    }
    if (layer.outputs[0] == own_output) return false;

    const Tensor weight = *constant;
    if (!all_equal(total->scale, 1)) {
      set_input(layer, 1, scale_channels(layer, weight, total->scale), "_weight");
    }
    if (!layer.input(2).empty() || !all_equal(total->shift, 0)) {
      set_input(layer, 2, cast(Tensor::of(total->shift), weight.dtype()), "_bias");
      if (layer.op == "MatMul") layer.op = "Gemm";
    }
    layer.attributes.erase("alpha");
    layer.attributes.erase("beta");
    return true;
  }

  Graph& graph_;
  Model& model_;
  const GraphIndex& index_;
  NameMaker& names_;
};

}  // namespace

void fold_into_layers(Model& model) {
  const GraphIndex index(model.graph);
  NameMaker names(model.graph);
  for_each_graph(model.graph, [&](Graph& graph) { LayerFolder(graph, model, index, names).run(); });
  remove_unused(model);
}

}  // namespace wring
