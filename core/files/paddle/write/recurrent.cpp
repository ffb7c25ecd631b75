#include <algorithm>

#include "core/base/error.h"
#include "core/files/paddle/write/builder.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle::writing {
namespace {

using Words = std::vector<std::string>;

struct Cell {
  std::string mode;
  Shape gates;  // ONNX's, in Paddle's order
  Words activations;
};

// The one of `cells` that has the node's activations.
const Cell& find_cell(const Node& node, const std::vector<Cell>& cells) {
  const auto given = node.attributes.find("activations");
  if (given == node.attributes.end()) return cells.front();
  const auto& activations = std::get<Words>(given->second);
  for (const Cell& cell : cells) {
    bool fits = true;
    for (size_t i = 0; i < activations.size(); ++i) {
      fits = fits && activations[i] == cell.activations[i % cell.activations.size()];
    }
    if (fits) return cell;
  }
  throw InputError("has activations that Paddle's cells lack");
}

void require_plain(const Node& node) {
  if (node.integer("layout", 0) != 0 || node.integer("input_forget", 0) != 0 ||
      !node.input(7).empty() || node.text("direction", "forward") == "reverse") {
    throw InputError("has a layout, peepholes, coupled gates or only a reverse direction");
  }
  if (node.op == "GRU" && node.integer("linear_before_reset", 0) == 0) {
    throw InputError("needs linear_before_reset = 1");
  }
}

// Paddle lists both weights of each direction, and then both biases of each.
void add_weights(Builder& builder, const Cell& cell, Call& call) {
  const Tensor& input = *builder.constant(1);
  const int64_t rows = input.dim(1);
  const auto add = [&](const Tensor& all, int64_t direction) {
    const Tensor own = squeeze(slice(all, 0, direction, 1), 0);
    const Tensor by_gate = reshape(own, {std::ssize(cell.gates), -1});
    const Tensor reordered = reshape(take(by_gate, Tensor::of(cell.gates), 0), own.shape());
    call.inputs.emplace_back("WeightList", builder.parameter(reordered));
  };
  for (int64_t direction = 0; direction < input.dim(0); ++direction) {
    add(input, direction);
    add(*builder.constant(2), direction);
  }
  const Tensor biases = builder.has_input(3) ? *builder.constant(3)
                                             : full({input.dim(0), 2 * rows}, 0, input.dtype());
  for (int64_t direction = 0; direction < input.dim(0); ++direction) {
    add(slice(biases, 1, 0, rows), direction);
    add(slice(biases, 1, rows, rows), direction);
  }
}

Value zero_state(Builder& builder, const Value& x, int64_t directions, int64_t width) {
  const auto size = [&](int64_t value) {
    return builder.parameter(Tensor::of(narrow(Shape{value})));
  };
  const Value batch = sliced(builder, shape_of(builder, x), 0, 1, 2);
  const Value shape = builder.emit(
      {"concat", {{"X", size(directions)}, {"X", batch}, {"X", size(width)}}, {{"axis", 0}}},
      DType::kInt32, 1);
  return filled(builder, shape, 3, 0, x.dtype);
}

Values write_recurrent(Builder& builder, const Cell& cell) {
  require_plain(builder.node());
  for (const size_t input : {1, 2, 3}) {
    if (builder.has_input(input) && builder.constant(input) == nullptr) {
      throw InputError("needs constant weights");
    }
  }
  const Value x = builder.input(0);
  const int64_t directions = builder.constant(2)->dim(0);
  const int64_t width = builder.constant(2)->dim(2);
  Call call{.type = "rnn",
            .inputs = {{"Input", x}},
            .attributes = {{"mode", cell.mode},
                           {"input_size", narrow(builder.constant(1)->dim(2))},
                           {"hidden_size", narrow(width)},
                           {"num_layers", 1},
                           {"is_bidirec", directions == 2},
                           {"dropout_prob", 0.0F},
                           {"is_test", true}},
            .unused_results = {"DropoutState", "Reserve"}};
  add_weights(builder, cell, call);
  if (builder.has_input(4)) call.inputs.emplace_back("SequenceLength", builder.input(4));
  Values results(1);
  for (size_t input = 5; input <= (cell.mode == "LSTM" ? 6 : 5); ++input) {
    call.inputs.emplace_back("PreState", builder.has_input(input)
                                             ? builder.input(input)
                                             : zero_state(builder, x, directions, width));
    call.other_results.emplace_back("State", results.emplace_back(builder.temporary(x.dtype, 3)));
  }
  const Value y = reshaped(builder, builder.emit(call, x.dtype, 3), {0, 0, directions, width});
  results[0] = transposed(builder, y, {0, 2, 1, 3});
  return results;
}

Definition recurrent(const std::string& op, const std::vector<Cell>& cells) {
  return {
      op,
      [=](Builder& builder) { return write_recurrent(builder, find_cell(builder.node(), cells)); },
      {"activations", "direction", "hidden_size", "input_forget", "layout", "linear_before_reset"}};
}

}  // namespace

Definitions recurrent_definitions() {
  return {recurrent("GRU", {{"GRU", {1, 0, 2}, {"Sigmoid", "Tanh"}}}),
          recurrent("LSTM", {{"LSTM", {0, 2, 3, 1}, {"Sigmoid", "Tanh", "Tanh"}}}),
          recurrent("RNN", {{"RNN_TANH", {0}, {"Tanh"}}, {"RNN_RELU", {0}, {"Relu"}}})};
}

}  // namespace wring::paddle::writing
