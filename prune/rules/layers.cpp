// Convolutions, products, and the normalizations and windows that keep channels apart.
#include <algorithm>

#include "core/graph/layer.h"
#include "core/graph/quantizer.h"
#include "prune/rules/rules.h"

namespace wring {
namespace {

using enum MemberRole;

constexpr std::string_view kSlides = "slides a window along them";

// Sums over two axes. That leaves out a masked unit only if one side of it is zero.
Axis contract(Flow& flow, Axis a, Axis b) {
  flow.use(a, kInput);
  flow.use(b, kInput);
  Axis result = flow.tie(a, b);
  if (!a.is_zeroed && !b.is_zeroed) flow.pin(result, "sums over them, and zeroing cannot stop it");
  return result;
}

// `channels` after adding the vector at `input`, if the node has one.
Axis add_bias(Flow& flow, const Axis& channels, size_t input) {
  if (flow.node().input(input).empty()) return computed({channels})[0];
  Axis bias = flow.take(input, 1)[0];
  flow.use(bias, kBias);
  return flow.tie(channels, bias);
}

// The places that a window of `kernel` taps takes along the spatial axis x[axis].
Axis slide(Flow& flow, const Axes& x, size_t axis, int64_t kernel) {
  const Node& node = flow.node();
  const Size& size = x[axis].size;
  flow.pin(x[axis], kSlides);
  const auto setting = [&](const char* name, int64_t fallback, size_t offset = 0) {
    const std::vector<int64_t> values = node.integers(name);
    return offset + axis - 2 < values.size() ? values[offset + axis - 2] : fallback;
  };
  const int64_t stride = setting("strides", 1);
  const int64_t padding = setting("pads", 0) + setting("pads", 0, x.size() - 2);
  const int64_t overhang = setting("dilations", 1) * (kernel - 1) - padding;
  const bool is_same = node.text("auto_pad", "").starts_with("SAME");
  if (stride == 1 && (is_same || overhang == 0) && node.op != "ConvTranspose")
    return flow.plain(size);
  // The rarer settings are left to the model's types.
  if (!size.is_fixed() || stride < 1 || is_same || node.integer("ceil_mode", 0) != 0 ||
      node.attributes.contains("output_shape")) {
    return flow.unknown();
  }
  if (node.op != "ConvTranspose") return flow.plain({(size.factor - 1 - overhang) / stride + 1});
  return flow.plain({(size.factor - 1) * stride + 1 + overhang + setting("output_padding", 0)});
}

// Whether the node alone reads its weight, through nothing that depends on the second axis.
bool owns_weight(const Flow& flow) {
  const GraphIndex& index = flow.index();
  for (std::string tensor = flow.node().input(1); index.sole_consumer(tensor) != nullptr;) {
    if (index.constant(tensor) != nullptr) return true;
    const Node* producer = index.producer(tensor);
    if (producer == nullptr || !is_quantizer(*producer) || producer->integer("axis", 0) != 0) break;
    tensor = producer->input(0);
  }
  return false;
}

// The second axis of a grouped weight serves a different block of `channels` in each group.
void spread_over_blocks(Flow& flow, Axis& channels, const Axis& shared, MemberRole role) {
  const int64_t blocks = flow.node().integer("group", 1);
  if (shared.source == kNoLane || shared.source != shared.lane ||
      flow.trace().constants.at(shared.source).axis != 1 || !flow.is_indexable(channels)) {
    for (const Axis& axis : {channels, shared}) flow.pin(axis, "holds them in fixed groups");
    return;
  }
  Trace::ConstantAxis& stored = flow.trace().constants.at(shared.source);
  const Trace::ConstantAxis spread{stored.constant, 1, channels.lane, blocks};
  if (owns_weight(flow)) {
    stored = spread;
    flow.trace().balances.push_back({channels.lane, blocks});
  } else {
    flow.tie(channels, {channels.size, flow.repeat(shared.lane, 1, blocks)});
  }
  flow.trace().uses.push_back({spread, flow.node().name, role, channels.lane});
  channels.is_zeroed = true;
}

void balance(Flow& flow, Axis channels) {
  if (!flow.is_indexable(channels)) return;
  flow.trace().balances.push_back({channels.lane, flow.node().integer("group", 1)});
}

// Each input channel makes `multiplier` output channels. `filters` is the weight's first axis.
Axis depthwise_channels(Flow& flow, Axis input, Axis filters, int64_t multiplier) {
  const bool is_transposed = flow.node().op == "ConvTranspose";
  const int64_t blocks = flow.node().integer("group", 1);
  flow.is_indexable(input);
  flow.use(filters, kDepthwise);
  Axis output = input;
  output.size = {blocks * multiplier};
  output.lane = flow.repeat(input.lane, multiplier, 1);
  output.source = kNoLane;
  output.is_zeroed = filters.is_zeroed;
  flow.tie(filters, is_transposed ? input : output);
  flow.rewrite({.attribute = "group",
                .present = {Size{blocks}},
                .wanted = {Size{blocks}.following(input.lane)}});
  flow.count_products({output});
  return output;
}

Axis conv_channels(Flow& flow, Axis input, Axes weight) {
  const int64_t blocks = flow.node().integer("group", 1);
  if (blocks > 1 && weight[1].size.is(1)) {
    return depthwise_channels(flow, input, weight[0], weight[0].size.factor / blocks);
  }
  flow.use(weight[0], kFilter);
  if (blocks == 1) {
    input = contract(flow, input, weight[1]);
  } else {
    spread_over_blocks(flow, input, weight[1], kInput);
    balance(flow, weight[0]);
  }
  flow.count_products({input, weight[0]});
  return weight[0];
}

Axis transposed_channels(Flow& flow, const Axis& input, Axes weight) {
  const int64_t blocks = flow.node().integer("group", 1);
  const int64_t per_block = weight[1].size.factor;
  if (blocks > 1 && weight[0].size.is(blocks)) {
    flow.pin(weight[1]);
    return depthwise_channels(flow, input, weight[0], per_block);
  }
  const Axis summed = contract(flow, input, weight[0]);
  if (blocks == 1) {
    flow.use(weight[1], kFilter);
    flow.count_products({summed, weight[1]});
    return weight[1];
  }
  balance(flow, summed);
  Axis output{{blocks * per_block}, flow.new_lane(blocks * per_block)};
  spread_over_blocks(flow, output, weight[1], kFilter);
  flow.count_products({summed, output});
  return output;
}

bool convolution(Flow& flow) {
  const Node& node = flow.node();
  const std::optional<Axes> weight = flow.take(1);
  if (!weight || weight->size() < 3) return false;
  const Size& rows = (*weight)[0].size;
  const int64_t blocks = node.integer("group", 1);
  const auto is_fixed = [](const Axis& axis) { return axis.size.is_fixed(); };
  if (!std::ranges::all_of(*weight, is_fixed) || blocks < 1 || rows.factor % blocks != 0)
    return false;
  const Axes x = flow.take(0, weight->size());
  const Axis channels = node.op == "Conv" ? conv_channels(flow, x[1], *weight)
                                          : transposed_channels(flow, x[1], *weight);
  Axes y = computed({x[0]}, false);
  flow.count_products(y);
  y.push_back(add_bias(flow, channels, 2));
  for (size_t axis = 2; axis < x.size(); ++axis) {
    flow.pin((*weight)[axis], kSlides);
    y.push_back(slide(flow, x, axis, (*weight)[axis].size.factor));
  }
  flow.give(std::move(y));
  return true;
}

// An Einsum of two operands, with a letter for each axis and none twice in a term.
struct Equation {
  std::string a;
  std::string b;
  std::string result;
};

const Axis* axis_named(char letter, const std::string& term, const Axes& axes) {
  const size_t position = term.find(letter);
  return position == std::string::npos ? nullptr : &axes[position];
}

Axis product_axis(Flow& flow, const Axis* a, const Axis* b) {
  if (a == nullptr || b == nullptr) {
    Axis own = a != nullptr ? *a : *b;
    flow.use(own, kFilter);
    return computed({own})[0];
  }
  Axis shared = flow.broadcast(*a, *b);
  if (a->has_lane() && b->has_lane()) {
    shared.is_zeroed = a->is_zeroed || b->is_zeroed;
    if (a->source == kNoLane && b->source == kNoLane) flow.trace().heads.push_back(shared.lane);
  }
  return shared;
}

Axes product(Flow& flow, const Axes& a, const Axes& b, const Equation& equation) {
  Axes y;
  for (const char letter : equation.result) {
    y.push_back(
        product_axis(flow, axis_named(letter, equation.a, a), axis_named(letter, equation.b, b)));
  }
  flow.count_products(y);
  for (const char letter : std::set<char>(equation.a.begin(), equation.a.end())) {
    if (equation.result.find(letter) != std::string::npos) continue;
    flow.count_products(
        {contract(flow, *axis_named(letter, equation.a, a), *axis_named(letter, equation.b, b))});
  }
  return y;
}

// `count` letters for leading axes, which line up from the right. None is an Einsum's own.
std::string batch_letters(size_t count) {
  std::string letters;
  for (size_t i = count; i > 0; --i) letters.push_back(static_cast<char>(i));
  return letters;
}

bool matmul(Flow& flow) {
  const std::optional<Axes> a = flow.take(0);
  const std::optional<Axes> b = flow.take(1);
  if (!a || !b || a->empty() || b->empty()) return false;
  const std::string rows = a->size() > 1 ? "m" : "";
  const std::string columns = b->size() > 1 ? "n" : "";
  const size_t a_batch = a->size() - 1 - rows.size();
  const size_t b_batch = b->size() - 1 - columns.size();
  flow.give(product(flow, *a, *b,
                    {batch_letters(a_batch) + rows + "k", batch_letters(b_batch) + "k" + columns,
                     batch_letters(std::max(a_batch, b_batch)) + rows + columns}));
  return true;
}

bool gemm(Flow& flow) {
  const Node& node = flow.node();
  const Axes a = flow.take(0, 2);
  Axes y = product(
      flow, a, flow.take(1, 2),
      {transposes_operand(node, 0) ? "km" : "mk", transposes_operand(node, 1) ? "nk" : "kn", "mn"});
  if (!node.input(2).empty()) {
    std::optional<Axes> bias = flow.take(2);
    if (!bias || bias->size() > 2) return false;
    bias->insert(bias->begin(), 2 - bias->size(), Axis());
    for (const size_t axis : {0, 1}) {
      flow.use((*bias)[axis], kBias);
      y[axis] = flow.broadcast(y[axis], (*bias)[axis]);
      y[axis].is_zeroed &= (*bias)[axis].is_zeroed;
    }
  }
  flow.give(std::move(y));
  return true;
}

// Spells out a term's ellipsis, given its operand's rank. Returns how many axes that was.
size_t expand_ellipsis(std::string& term, size_t rank) {
  const size_t position = term.find("...");
  if (position == std::string::npos || term.size() > rank + 3) return 0;
  const size_t count = rank + 3 - term.size();
  term.replace(position, 3, batch_letters(count));
  return count;
}

// Whether every letter is in at least two terms, and in none twice.
bool is_plain_product(const Equation& equation) {
  return std::ranges::all_of(equation.a + equation.b + equation.result, [&](char letter) {
    const auto counts = {std::ranges::count(equation.a, letter),
                         std::ranges::count(equation.b, letter),
                         std::ranges::count(equation.result, letter)};
    return std::ranges::max(counts) == 1 && std::ranges::count(counts, 1) >= 2;
  });
}

bool einsum(Flow& flow) {
  std::string text = flow.node().text("equation", "");
  std::erase(text, ' ');
  const size_t comma = text.find(',');
  const size_t arrow = text.find("->");
  const std::optional<Axes> a = flow.take(0);
  const std::optional<Axes> b = flow.take(1);
  if (flow.node().inputs.size() != 2 || !a || !b) return false;
  if (arrow == std::string::npos || comma > arrow) return false;
  Equation equation{text.substr(0, comma), text.substr(comma + 1, arrow - comma - 1),
                    text.substr(arrow + 2)};
  const size_t batch =
      std::max(expand_ellipsis(equation.a, a->size()), expand_ellipsis(equation.b, b->size()));
  expand_ellipsis(equation.result, equation.result.size() + batch - 3);
  if (equation.a.size() != a->size() || equation.b.size() != b->size()) return false;
  if (!is_plain_product(equation)) return false;
  flow.give(product(flow, *a, *b, equation));
  return true;
}

// `channels` after a normalization's gain, bias and statistics.
Axis apply_norm_weights(Flow& flow, const Axis& channels) {
  Axis gain = flow.take(1, 1)[0];
  flow.use(gain, kNormGain);
  Axis result = flow.tie(channels, gain);
  result.is_zeroed = gain.is_zeroed;
  for (size_t input = 3; input < flow.node().inputs.size(); ++input) {
    flow.tie(result, flow.take(input, 1)[0]);
  }
  return add_bias(flow, result, 2);
}

// The input of a normalization, whose statistics may span every axis but the channels.
std::optional<Axes> normalized_input(Flow& flow) {
  const std::optional<Axes> x = flow.take(0);
  if (!x || x->size() < 2 || !flow.has_one_result()) return std::nullopt;
  const bool has_statistics =
      flow.node().op == "BatchNormalization" && flow.node().integer("training_mode", 0) == 0;
  for (size_t axis = 0; !has_statistics && axis < x->size(); ++axis) {
    const bool is_apart = axis == 1 || (axis == 0 && flow.node().op != "BatchNormalization");
    if (!is_apart) flow.pin((*x)[axis], "normalizes across them");
  }
  return computed(*x, false);
}

bool channel_norm(Flow& flow) {
  std::optional<Axes> x = normalized_input(flow);
  if (!x) return false;
  (*x)[1] = apply_norm_weights(flow, (*x)[1]);
  flow.give(*std::move(x));
  return true;
}

// A unit is a whole normalization group. Before opset 21 the weights have one value for each.
bool group_norm(Flow& flow) {
  std::optional<Axes> x = normalized_input(flow);
  const int64_t count = flow.node().integer("num_groups", 1);
  if (!x || !(*x)[1].size.is_fixed() || count < 1 || (*x)[1].size.factor % count != 0) return false;
  Axis& channels = (*x)[1];
  if (std::max(count, channels.size.factor) > kLongestLane) return false;
  const Axis groups{{count}, flow.new_lane(count)};
  const Lane spread = flow.repeat(groups.lane, channels.size.factor / count, 1);
  channels = flow.tie(channels, {channels.size, spread});
  const bool is_per_group = flow.take(1, 1)[0].size.is(count);
  channels.is_zeroed = apply_norm_weights(flow, is_per_group ? groups : channels).is_zeroed;
  flow.rewrite({.attribute = "num_groups",
                .present = {groups.size},
                .wanted = {groups.size.following(groups.lane)}});
  flow.give(*std::move(x));
  return true;
}

template <bool is_global>
bool pool(Flow& flow) {
  std::optional<Axes> x = flow.take(0);
  if (!x || !flow.has_one_result()) return false;
  const std::vector<int64_t> kernel = flow.node().integers("kernel_shape");
  if (!is_global && kernel.size() + 2 != x->size()) return false;
  for (size_t axis = 2; axis < x->size(); ++axis) {
    if (is_global) flow.pin((*x)[axis], "reduces across them");
    (*x)[axis] = is_global ? flow.plain({}) : slide(flow, *x, axis, kernel[axis - 2]);
  }
  flow.give(computed(*std::move(x)));
  return true;
}

}  // namespace

Rules layer_rules() {
  return {
      {"Conv", convolution},
      {"ConvTranspose", convolution},
      {"MatMul", matmul},
      {"Gemm", gemm},
      {"Einsum", einsum},
      {"BatchNormalization", channel_norm},
      {"InstanceNormalization", channel_norm},
      {"GroupNormalization", group_norm},
      {"AveragePool", pool<false>},
      {"LpPool", pool<false>},
      {"MaxPool", pool<false>},
      {"GlobalAveragePool", pool<true>},
      {"GlobalLpPool", pool<true>},
      {"GlobalMaxPool", pool<true>},
  };
}

}  // namespace wring
