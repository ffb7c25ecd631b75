#include "prune/flow.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/runtime/preparation.h"
#include "prune/rules/rules.h"

namespace wring {
namespace {

// Shapes, pads and the sizes of a Split are no longer than this.
constexpr int64_t kMostSizes = 64;
// Enough for a Reshape into four factors, and a limit that keeps the work linear.
constexpr int kMostPasses = 4;

Rule find_rule(const Node& node) {
  static const Rules kRules = [] {
    Rules all;
    for (Rules table : {elementwise_rules(), indexing_rules(), layer_rules(), reshaping_rules()}) {
      all.merge(table);
    }
    return all;
  }();
  const auto found = kRules.find(node.domain.empty() ? node.op : node.domain + "." + node.op);
  return found == kRules.end() ? nullptr : found->second;
}

std::string describe(const Node& node) { return fmt::format("'{}' ({})", node.name, node.op); }

bool is_index_type(DType dtype) { return dtype == DType::kInt64 || dtype == DType::kInt32; }

bool holds_indices(const Model& model, const std::string& tensor) {
  const auto type = model.types.find(tensor);
  return type != model.types.end() && is_index_type(type->second.dtype);
}

// Exporters spell out even constant pads and shapes in many nodes.
Model with_indices_folded(Model model) {
  const auto is_on_indices = [&](const Node& node) {
    const auto holds = [&](const auto& name) { return name.empty() || holds_indices(model, name); };
    return std::ranges::all_of(node.inputs, holds) && std::ranges::all_of(node.outputs, holds);
  };
  evaluate_constants(model, {.may_fold = is_on_indices, .compact = true});
  return model;
}

}  // namespace

std::optional<size_t> axis_within(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) return std::nullopt;
  return axis < 0 ? axis + count : axis;
}

Axes computed(Axes axes, bool keeps_zeros) {
  for (Axis& axis : axes) {
    axis.source = kNoLane;
    axis.is_zeroed &= keeps_zeros;
  }
  return axes;
}

Trace trace_channels(const Model& model) {
  const Model folded = with_indices_folded(model);
  Refutations refutations;
  for (int pass = 1;; ++pass) {
    Flow flow(folded, refutations);
    Trace trace = flow.run();
    if (flow.refuted().empty() || pass == kMostPasses) return trace;
    for (const std::string& reshape : flow.refuted()) ++refutations[reshape];
  }
}

Flow::Flow(const Model& model, const Refutations& refutations)
    : model_(model), refutations_(refutations), index_(model.graph) {}

Trace Flow::run() {
  for (const std::string& input : model_.graph.inputs) {
    std::optional<Axes> axes = declared_axes(input);
    if (!axes) continue;
    for (Axis& axis : *axes) axis.input = &input;
    values_[input].axes = std::move(axes);
  }
  for (const Node& node : model_.graph.nodes) visit(node);
  for (const std::string& output : model_.graph.outputs) {
    pin_value(value(output), true, true, fmt::format("it reaches the model's output '{}'", output));
  }
  return std::move(trace_);
}

void Flow::visit(const Node& node) {
  node_ = &node;
  axes_taken_.assign(node.inputs.size(), false);
  sizes_taken_.assign(node.inputs.size(), false);
  const Rule rule = find_rule(node);
  const bool is_followed = rule != nullptr && rule(*this);
  if (!is_followed) {
    axes_taken_.assign(node.inputs.size(), false);
    for (const std::string& output : node.outputs) values_.erase(output);
  }
  complete_outputs();
  const bool is_arithmetic = evaluate_sizes();

  const char* fault = rule == nullptr ? "an operator that wring cannot cut through"
                                      : "whose shapes or settings wring cannot follow";
  const std::string reason = fmt::format("it reaches {}, {}", describe(node), fault);
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const Value& input = value(node.inputs[i]);
    pin_value(input, !axes_taken_[i], false, reason);
    if (is_arithmetic || sizes_taken_[i] || !input.sizes) continue;
    pin_value(input, false, true, fmt::format("{} computes with its size", describe(node)));
  }
  for (const std::string& captured : captured_inputs(node)) {
    pin_value(value(captured), true, true, "it reaches a sub-graph of " + describe(node));
  }
}

void Flow::complete_outputs() {
  for (const std::string& output : node_->outputs) {
    if (output.empty()) continue;
    Value& result = values_[output];
    if (!result.axes) result.axes = declared_axes(output);
  }
}

// Returns whether the first output's elements follow from those of the inputs.
bool Flow::evaluate_sizes() {
  if (node_->outputs.empty() || node_->outputs[0].empty()) return false;
  Value& result = values_[node_->outputs[0]];
  if (result.sizes || !result.axes || result.axes->size() > 1) return false;
  const Size length = result.axes->empty() ? Size() : result.axes->front().size;
  if (!length.is_fixed() || length.factor > kMostSizes) return false;

  std::optional<Sizes> sizes = evaluate_shape_arithmetic(*this);
  if (sizes && std::ssize(*sizes) == length.factor) {
    result.sizes = std::move(sizes);
    return true;
  }
  if (holds_indices(model_, node_->outputs[0])) {
    result.sizes.emplace(length.factor);
    for (Size& size : *result.sizes) size = symbols_.unknown();
  }
  return false;
}

Flow::Value& Flow::value(const std::string& tensor) {
  const auto [entry, is_new] = values_.try_emplace(tensor);
  if (!is_new) return entry->second;
  if (const Tensor* constant = index_.constant(tensor)) {
    entry->second = label_constant(tensor, *constant);
  }
  return entry->second;
}

Flow::Value Flow::label_constant(const std::string& name, const Tensor& constant) {
  Axes axes;
  for (const int64_t size : constant.shape()) {
    Axis axis{{size}};
    if (size > 1 && constant.size() > 0 && is_floating(constant.dtype())) {
      axis.lane = axis.source = new_lane(size);
      trace_.constants[axis.lane] = {name, std::ssize(axes), axis.lane};
    }
    axes.push_back(axis);
  }
  if (!is_index_type(constant.dtype()) || constant.rank() > 1 || constant.size() > kMostSizes) {
    return {axes};
  }
  Sizes sizes;
  for (const int64_t number : constant.to_vector<int64_t>()) sizes.push_back({number});
  return {axes, sizes};
}

std::optional<Axes> Flow::declared_axes(const std::string& tensor) {
  const auto type = model_.types.find(tensor);
  if (type == model_.types.end()) return std::nullopt;
  const auto& shape = type->second.shape;
  if (!shape) return std::nullopt;
  Axes axes;
  for (const Dimension& axis : *shape) {
    axes.push_back(plain(axis.size >= 0 ? Size{axis.size} : symbols_.named(axis.symbol)));
  }
  return axes;
}

std::optional<Axes> Flow::take(size_t input) {
  if (node_->input(input).empty()) return std::nullopt;
  axes_taken_[input] = true;
  return value(node_->inputs[input]).axes;
}

Axes Flow::take(size_t input, size_t rank) {
  std::optional<Axes> axes = take(input);
  if (axes && axes->size() == rank) return *std::move(axes);
  if (axes) axes_taken_[input] = false;
  Axes made(rank);
  for (Axis& axis : made) {
    axis = {.size = symbols_.unknown(), .made_by = index_.producer(node_->input(input))};
  }
  return made;
}

const Sizes* Flow::sizes(size_t input) {
  const std::optional<Sizes>& sizes = value(node_->input(input)).sizes;
  return sizes ? &*sizes : nullptr;
}

std::optional<std::vector<int64_t>> Flow::numbers(size_t input) {
  const Sizes* elements = sizes(input);
  if (elements == nullptr) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const Size& size : *elements) {
    if (!size.is_fixed() || !size.lanes.empty()) return std::nullopt;
    numbers.push_back(size.factor);
  }
  return numbers;
}

std::optional<std::vector<size_t>> Flow::listed_axes(size_t input, size_t rank) {
  const auto listed = node_->input(input).empty() ? node_->integers("axes") : numbers(input);
  if (!listed) return std::nullopt;
  std::vector<size_t> axes;
  for (const int64_t number : *listed) {
    const std::optional<size_t> axis = axis_within(number, rank);
    if (!axis || std::ranges::count(axes, *axis) > 0) return std::nullopt;
    axes.push_back(*axis);
  }
  return axes;
}

std::optional<double> Flow::scalar(size_t input) const {
  const Tensor* constant = index_.constant(node_->input(input));
  if (constant == nullptr || constant->size() != 1) return std::nullopt;
  return constant->item<double>();
}

void Flow::refine(Axes& axes, size_t output) const {
  // The sizes that a file declares for an output may be stale.
  if (index_.is_output(node_->outputs[output])) return;
  const std::optional<Shape> shape = known_shape(model_, node_->outputs[output]);
  if (!shape || shape->size() != axes.size()) return;
  for (size_t i = 0; i < axes.size(); ++i) {
    if (!axes[i].size.is_fixed() && (*shape)[i] >= 0) axes[i].size = {(*shape)[i]};
  }
}

void Flow::give(Axes axes, size_t output) {
  if (node_->outputs[output].empty()) return;
  refine(axes, output);
  values_[node_->outputs[output]].axes = std::move(axes);
}

void Flow::give_sizes(Sizes sizes) {
  give({plain({std::ssize(sizes)})});
  values_[node_->outputs[0]].sizes = std::move(sizes);
}

bool Flow::has_one_result() const {
  return std::all_of(node_->outputs.begin() + 1, node_->outputs.end(), [&](const auto& output) {
    return output.empty() || (index_.uses(output).empty() && !index_.is_output(output));
  });
}

Lane Flow::add_lane(Labels labels) {
  trace_.lanes.push_back(std::move(labels));
  return static_cast<Lane>(trace_.lanes.size() - 1);
}

Lane Flow::new_lane(int64_t length) {
  Labels labels(length);
  for (Label& label : labels) label = trace_.ties.add();
  return add_lane(std::move(labels));
}

Lane Flow::repeat(Lane lane, int64_t each, int64_t times) {
  if (lane == kNoLane || each * times == 1) return lane;
  Labels repeated;
  for (int64_t time = 0; time < times; ++time) {
    for (const Label label : labels(lane)) repeated.insert(repeated.end(), each, label);
  }
  return add_lane(std::move(repeated));
}

Lane Flow::stretch(Lane lane, const Size& each) {
  if (each.is(1) && stretch_of(lane).is(1)) return lane;
  const Lane stretched = add_lane(labels(lane));
  stretches_[stretched] = each;
  return stretched;
}

Size Flow::stretch_of(Lane lane) const {
  const auto found = stretches_.find(lane);
  return found == stretches_.end() ? Size() : found->second;
}

bool Flow::is_indexable(Axis& axis) {
  if (axis.has_lane() && !axis.size.is(std::ssize(labels(axis.lane)))) {
    pin(axis, "indexes them where they are merged with a dynamic axis");
    axis = plain(axis.size);
  }
  return axis.has_lane();
}

Axis Flow::tie(const Axis& a, const Axis& b) {
  symbols_.equate(a.size, b.size);
  const Size& size = a.size.is_fixed() || !b.size.is_fixed() ? a.size : b.size;
  if (a.has_lane() && b.has_lane() && labels(a.lane).size() == labels(b.lane).size() &&
      symbols_.are_equal(stretch_of(a.lane), stretch_of(b.lane))) {
    for (size_t i = 0; a.lane != b.lane && i < labels(a.lane).size(); ++i) {
      trace_.ties.merge(labels(a.lane)[i], labels(b.lane)[i]);
    }
    return {.size = size, .lane = a.lane, .is_zeroed = a.is_zeroed && b.is_zeroed};
  }
  const Axis& fixed = a.has_lane() ? b : a;
  if (a.has_lane() || b.has_lane()) {
    std::string origin = "an axis that cannot be cut";
    if (fixed.made_by != nullptr) origin = "an axis that " + describe(*fixed.made_by) + " fixes";
    if (fixed.input != nullptr) origin = fmt::format("the model's input '{}'", *fixed.input);
    for (const Axis* axis : {&a, &b}) pin(*axis, "ties them to " + origin);
  }
  return {.size = size, .made_by = fixed.made_by, .input = fixed.input};
}

Axis Flow::broadcast(const Axis& a, const Axis& b) {
  if (b.size.is(1)) return computed({a})[0];
  return a.size.is(1) ? computed({b})[0] : tie(a, b);
}

void Flow::pin(const Axis& axis, std::string_view does) {
  if (axis.has_lane()) pin_lane(axis.lane, fmt::format("{} {}", describe(*node_), does));
}

void Flow::pin_lane(Lane lane, std::string reason) {
  if (lane != kNoLane) trace_.pins.push_back({lane, std::move(reason)});
}

void Flow::pin_value(const Value& value, bool axes, bool sizes, const std::string& reason) {
  if (axes && value.axes) {
    for (const Axis& axis : *value.axes) pin_lane(axis.lane, reason);
  }
  if (!sizes || !value.sizes) return;
  for (const Size& size : *value.sizes) {
    for (const Lane lane : size.lanes) pin_lane(lane, reason);
  }
}

void Flow::use(Axis& axis, MemberRole role) {
  if (axis.source == kNoLane) return;
  trace_.uses.push_back({trace_.constants.at(axis.source), node_->name, role, axis.lane});
  axis.is_zeroed = true;
}

void Flow::count_products(const Axes& axes) {
  for (const Axis& axis : axes) {
    if (axis.has_lane()) trace_.products[node_->name].push_back(axis.lane);
  }
}

void Flow::rewrite(size_t input, Sizes wanted) {
  rewrite({.input = input, .present = *sizes(input), .wanted = std::move(wanted)});
}

void Flow::rewrite(Trace::Rewrite rewrite) {
  bool may_change = false;
  for (size_t i = 0; i < rewrite.wanted.size(); ++i) {
    const Size& present = rewrite.present[i];
    const Size& wanted = rewrite.wanted[i];
    may_change |= !present.lanes.empty() || !wanted.lanes.empty();
    if (!present.is_irregular || wanted.is_fixed()) continue;
    // No factor would put it right.
    for (const Lane lane : present.lanes) pin({.lane = lane}, "computes with its size");
  }
  if (rewrite.input && *rewrite.input < sizes_taken_.size()) sizes_taken_[*rewrite.input] = true;
  rewrite.node = node_->name;
  if (may_change) trace_.rewrites.push_back(std::move(rewrite));
}

size_t Flow::times_refuted() const {
  const auto found = refutations_.find(node_->name);
  return found == refutations_.end() ? 0 : found->second;
}

const Flow::Choice* Flow::choice_of(Lane lane) const {
  const auto found = choices_.find(lane);
  return found == choices_.end() ? nullptr : &found->second;
}

void Flow::refute(Lane lane) {
  if (const Choice* choice = choice_of(lane)) refuted_.insert(choice->reshape->name);
}

}  // namespace wring
