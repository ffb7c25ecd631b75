// Operators that run sub-graphs.
#include <algorithm>
#include <limits>

#include "core/base/error.h"
#include "core/runtime/padding/marks.h"
#include "core/runtime/value.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

const Body& find_body(const NodeReader& node, const Bodies& bodies, const std::string& role,
                      size_t inputs, size_t outputs) {
  const auto found = bodies.find(role);
  if (found == bodies.end()) node.refuse(role, "is missing");
  const Body& body = found->second;
  if (body.input_count != inputs || body.output_types.size() != outputs) {
    node.refuse(role, fmt::format("has {} inputs and {} outputs, but the node needs {} and {}",
                                  body.input_count, body.output_types.size(), inputs, outputs));
  }
  return body;
}

Values take_range(Values& values, size_t first, size_t last) {
  return {std::make_move_iterator(values.begin() + first),
          std::make_move_iterator(values.begin() + last)};
}

// One output of every iteration, joined along a new axis.
Value stack_iterations(Values steps, int64_t axis, const std::optional<TensorType>& type,
                       const PaddingTrace& trace) {
  if (!steps.empty()) {
    Tensors parts;
    for (Value& step : steps) parts.push_back(take_tensor(step));
    Value whole{stack(std::move(parts), axis)};
    axis = normalize_axis(axis, whole.tensor.rank());
    if (const Tensor& marks = steps.back().marks; marks.defined()) {
      whole.marks = marks_of_steps(unsqueeze(marks, axis), whole.tensor.shape(), axis, trace);
    }
    return whole;
  }
  Shape shape;
  if (type && type->shape) {
    for (const Dimension& size : *type->shape) shape.push_back(std::max<int64_t>(size.size, 0));
  }
  shape.insert(shape.begin() + normalize_axis(axis, std::ssize(shape) + 1), 0);
  return {Tensor::empty(shape, type ? type->dtype : DType::kFloat32)};
}

// Gives each list its value from the end of `results`, and leaves the rest there.
void collect(Values& results, std::vector<Values>& lists) {
  const size_t first = results.size() - lists.size();
  for (size_t i = 0; i < lists.size(); ++i) lists[i].push_back(std::move(results[first + i]));
  results.resize(first);
}

ValueKernel build_if(NodeReader& node, const Bodies& bodies) {
  const size_t outputs = node.node().outputs.size();
  return [then_branch = find_body(node, bodies, "then_branch", 0, outputs),
          else_branch = find_body(node, bodies, "else_branch", 0, outputs)](Values& inputs,
                                                                            RunContext& context) {
    const Body& branch = take_tensor(inputs[0]).item<bool>() ? then_branch : else_branch;
    inputs.erase(inputs.begin());
    return branch.run(inputs, context);
  };
}

// The node takes a trip count, a condition and the carried values. The body takes the iteration's
// number in place of the trip count, and gives the condition, the carried values and those to
// stack.
struct Loop {
  Body body;
  size_t stacked_count;

  Values operator()(Values& inputs, RunContext& context) const {
    const Tensor limit = take_tensor(inputs[0]);
    const int64_t trips =
        limit.defined() ? limit.item<int64_t>() : std::numeric_limits<int64_t>::max();
    const bool has_condition = inputs[1].tensor.defined();
    if (!has_condition) inputs[1].tensor = Tensor::scalar(true);

    Values state = take_range(inputs, 1, body.input_count);
    std::vector<Values> lists(stacked_count);
    for (int64_t trip = 0; trip < trips; ++trip) {
      if (has_condition && !state[0].tensor.item<bool>()) break;
      context.require_iterations(body.never_stops || !has_condition ? trips - trip : 1);
      ++context.iterations;
      state.insert(state.begin(), {Tensor::scalar(trip)});
      state.insert(state.end(), inputs.begin() + body.input_count, inputs.end());
      state = body.run(state, context);
      collect(state, lists);
    }
    for (Values& list : lists) {
      state.push_back(
          stack_iterations(std::move(list), 0, body.output_types[state.size()], context.trace));
    }
    state.erase(state.begin());
    return state;
  }
};

ValueKernel build_loop(NodeReader& node, const Bodies& bodies) {
  const size_t inputs = node.node().inputs.size();
  const size_t outputs = node.node().outputs.size();
  if (inputs < 2 || outputs + 2 < inputs) throw InputError("it has too few inputs or outputs");
  if (!node.has_input(0) && !node.has_input(1)) {
    throw InputError("it has neither a trip count nor a condition, so it never ends");
  }
  return Loop{find_body(node, bodies, "body", inputs, outputs + 1), outputs + 2 - inputs};
}

struct ScanAxis {
  int64_t axis;
  bool is_reversed;
};

// The node and its body both take the carried values and then those that are scanned, and give the
// carried values and then those to stack.
struct Scan {
  Body body;
  std::vector<ScanAxis> scanned;
  std::vector<ScanAxis> stacked;

  Values operator()(Values& inputs, RunContext& context) const {
    const size_t carried = body.input_count - scanned.size();
    Tensors sources;
    for (size_t i = carried; i < body.input_count; ++i) sources.push_back(take_tensor(inputs[i]));
    const int64_t length = common_length(sources);
    context.require_iterations(length);
    context.iterations += length;
    // As with Gather, a single step stands for its whole row.
    Tensors marks;
    for (size_t i = 0; i < sources.size(); ++i) {
      const Tensor pooled = pooled_marks(inputs[carried + i].marks, {scanned[i].axis});
      marks.push_back(pooled.defined() ? squeeze(pooled, scanned[i].axis) : pooled);
    }

    Values state = take_range(inputs, 0, carried);
    std::vector<Values> lists(stacked.size());
    for (int64_t step = 0; step < length; ++step) {
      for (size_t i = 0; i < sources.size(); ++i) {
        const auto [axis, is_reversed] = scanned[i];
        const int64_t index = is_reversed ? length - 1 - step : step;
        state.push_back(
            {.tensor = squeeze(slice(sources[i], axis, index, 1), axis), .marks = marks[i]});
      }
      state.insert(state.end(), inputs.begin() + body.input_count, inputs.end());
      state = body.run(state, context);
      collect(state, lists);
    }
    for (size_t i = 0; i < lists.size(); ++i) {
      if (stacked[i].is_reversed) std::ranges::reverse(lists[i]);
      state.push_back(stack_iterations(std::move(lists[i]), stacked[i].axis,
                                       body.output_types[carried + i], context.trace));
    }
    return state;
  }

  int64_t common_length(const Tensors& sources) const {
    const int64_t length = sources[0].dim(scanned[0].axis);
    for (size_t i = 1; i < sources.size(); ++i) {
      if (sources[i].dim(scanned[i].axis) != length) {
        throw InputError("the scanned inputs differ in length");
      }
    }
    return length;
  }
};

std::vector<ScanAxis> read_scan_axes(NodeReader& node, const std::string& prefix, size_t count) {
  const auto read = [&](const std::string& attribute) {
    auto values = node.get(attribute, std::vector<int64_t>(count, 0));
    if (values.size() != count) node.refuse(attribute, fmt::format("needs {} entries", count));
    return values;
  };
  const std::vector<int64_t> axes = read(prefix + "_axes");
  const std::vector<int64_t> directions = read(prefix + "_directions");
  std::vector<ScanAxis> result(count);
  for (size_t i = 0; i < count; ++i) result[i] = {axes[i], directions[i] != 0};
  return result;
}

ValueKernel build_scan(NodeReader& node, const Bodies& bodies) {
  const int64_t inputs = std::ssize(node.node().inputs);
  const int64_t outputs = std::ssize(node.node().outputs);
  const auto scanned = node.require<int64_t>("num_scan_inputs");
  if (scanned < 1 || scanned > inputs || inputs - scanned > outputs) {
    node.refuse("num_scan_inputs", "does not fit the node's inputs and outputs");
  }
  return Scan{find_body(node, bodies, "body", inputs, outputs),
              read_scan_axes(node, "scan_input", scanned),
              read_scan_axes(node, "scan_output", outputs - (inputs - scanned))};
}

}  // namespace

std::vector<ValueOperator> control_flow_operators() {
  return {
      {"If", build_if},
      {"Loop", build_loop},
      {"Scan", build_scan},
  };
}

}  // namespace wring
