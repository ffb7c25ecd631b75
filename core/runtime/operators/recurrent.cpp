// RNN, GRU and LSTM: one product for all the inputs, then a loop over time.

#include "core/runtime/operators/recurrent.h"

#include "core/base/error.h"
#include "core/runtime/operators/quantization.h"
#include "core/runtime/registry.h"
#include "core/runtime/value.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Function = std::function<Tensor(Tensor)>;

// The activations that take an alpha or a beta use up the attribute's values in order.
class Parameters {
 public:
  Parameters(NodeReader& node, const char* attribute)
      : values_(node.get<std::vector<float>>(attribute, {})) {}

  double next(double fallback) { return used_ < values_.size() ? values_[used_++] : fallback; }

 private:
  std::vector<float> values_;
  size_t used_ = 0;
};

Function mapping(MapOp op, MapScalars scalars = {}) {
  return [=](Tensor x) { return map(op, std::move(x), scalars); };
}

Function activation_named(const std::string& name, Parameters& alphas, Parameters& betas) {
  if (name == "Sigmoid") return mapping(MapOp::kSigmoid);
  if (name == "Tanh") return mapping(MapOp::kTanh);
  if (name == "Relu") return mapping(MapOp::kRelu);
  if (name == "Softplus") return mapping(MapOp::kSoftplus);
  if (name == "Affine") return mapping(MapOp::kAffine, {alphas.next(1), betas.next(0)});
  if (name == "LeakyRelu") return mapping(MapOp::kLeakyRelu, {alphas.next(0.01)});
  if (name == "Elu") return mapping(MapOp::kElu, {alphas.next(1)});
  if (name == "HardSigmoid") {
    return mapping(MapOp::kHardSigmoid, {alphas.next(0.2), betas.next(0.5)});
  }
  if (name == "Softsign") return [](const Tensor& x) { return x / (map(MapOp::kAbs, x) + 1); };
  if (name == "ScaledTanh") {
    return [alpha = alphas.next(1), beta = betas.next(1)](Tensor x) {
      return map(MapOp::kTanh, std::move(x) * beta) * alpha;
    };
  }
  if (name == "ThresholdedRelu") {
    return [alpha = alphas.next(1)](const Tensor& x) {
      return x * cast(map(MapOp::kLess, full({}, alpha, x.dtype()), x), x.dtype());
    };
  }
  throw InputError("attribute 'activations' names '{}', which ONNX does not define", name);
}

// One direction's share of a node. A state is the hidden values, then for LSTM the cell's.
struct Cell {
  int64_t size;
  Tensor recurrence;      // [size, gates * size]
  Tensor recurrent_bias;  // optional
  Tensor peepholes;       // optional
  const Function* activations;
  std::optional<float> clip;
  bool variant;  // GRU's linear_before_reset, or LSTM's input_forget
  bool rounds_state;

  // Undefined if `x` is.
  Tensor gates(const Tensor& x, int64_t first, int64_t count = 1) const {
    return x.defined() ? slice(x, -1, first * size, count * size) : x;
  }

  // The hidden values' contribution to some gates, plus `input`'s if that is defined.
  Tensor recur(const Tensor& hidden, const Tensor& input, int64_t first, int64_t count) const {
    return matmul(rounds_state ? round_dynamically(hidden) : hidden,
                  gates(recurrence, first, count),
                  {gates(recurrent_bias, first, count), gates(input, first, count)});
  }

  Tensor activate(size_t function, Tensor x) const {
    if (clip) x = map(MapOp::kClamp, std::move(x), {-*clip, *clip});
    return activations[function](std::move(x));
  }
};

Tensors rnn_step(const Cell& cell, const Tensor& input, const Tensors& state) {
  return single(cell.activate(0, cell.recur(state[0], input, 0, 1)));
}

// The gates are update, reset and candidate.
Tensors gru_step(const Cell& cell, const Tensor& input, const Tensors& state) {
  const Tensor& hidden = state[0];
  const Tensor openings = cell.activate(0, cell.recur(hidden, input, 0, 2));
  const Tensor reset = cell.gates(openings, 1);
  const Tensor candidate = cell.activate(
      1, cell.variant
             ? map(MapOp::kMultiplyAdd, cell.recur(hidden, {}, 2, 1), reset, cell.gates(input, 2))
             : cell.recur(reset * hidden, input, 2, 1));
  return single(map(MapOp::kMultiplyAdd, hidden - candidate, cell.gates(openings, 0), candidate));
}

// The gates are input, output, forget and candidate.
Tensors lstm_step(const Cell& cell, const Tensor& input, const Tensors& state) {
  const Tensor sums = cell.recur(state[0], input, 0, 4);
  const auto opening = [&](int64_t gate, const Tensor& memory) {
    Tensor sum = cell.gates(sums, gate);
    if (cell.peepholes.defined()) {
      sum = map(MapOp::kMultiplyAdd, memory, cell.gates(cell.peepholes, gate), sum);
    }
    return cell.activate(0, std::move(sum));
  };
  const Tensor admit = opening(0, state[1]);
  Tensor retain = cell.variant ? map(MapOp::kAffine, admit, {-1, 1}) : opening(2, state[1]);
  const Tensor memory = map(MapOp::kMultiplyAdd, std::move(retain), state[1],
                            cell.activate(1, cell.gates(sums, 3)) * admit);
  return {opening(1, memory) * cell.activations[2](memory), memory};
}

struct CellKind {
  int64_t gates;
  size_t states;
  std::vector<std::string> activations;
  std::string variant_attribute;
  Tensors (*step)(const Cell&, const Tensor& input, const Tensors& state);
  bool rounds_state = false;
};

// Undefined if `x` is.
Tensor row(const Tensor& x, int64_t index) {
  return x.defined() ? squeeze(slice(x, 0, index, 1), 0) : x;
}

class Recurrent {
 public:
  Recurrent(NodeReader& node, CellKind kind)
      : kind_(std::move(kind)),
        direction_(node.choice("direction", {"forward", "reverse", "bidirectional"})),
        directions_(direction_ == "bidirectional" ? 2 : 1),
        size_(node.find<int64_t>("hidden_size")),
        clip_(node.find<float>("clip")),
        is_batch_first_(node.flag("layout", false)),
        variant_(node.flag(kind_.variant_attribute, false)) {
    if (clip_ && !(*clip_ > 0)) node.refuse("clip", "must be positive");
    std::vector<std::string> defaults = kind_.activations;
    defaults.insert(defaults.end(), kind_.activations.begin(), kind_.activations.end());
    // RNN's own default lists both directions' whatever the node's.
    const auto names = node.get("activations", defaults);
    if (names.size() != defaults.size() && names.size() != directions_ * kind_.activations.size()) {
      node.refuse("activations",
                  fmt::format("must name {} for each direction", kind_.activations.size()));
    }
    Parameters alphas(node, "activation_alpha");
    Parameters betas(node, "activation_beta");
    for (const std::string& name : names) {
      activations_.push_back(activation_named(name, alphas, betas));
    }
  }

  Tensors operator()(Tensors& inputs) const {
    inputs.resize(kPeepholes + 1);
    for (const size_t index : {kX, kFirstState, kSecondState}) {
      if (is_batch_first_ && inputs[index].defined())
        inputs[index] = swap_axes(inputs[index], 0, 1);
    }
    check_shapes(inputs);
    std::vector<Tensors> by_output(1 + kind_.states);
    for (int64_t direction = 0; direction < directions_; ++direction) {
      const Tensors results = run(inputs, direction);
      for (size_t index = 0; index < results.size(); ++index) {
        by_output[index].push_back(results[index]);
      }
    }
    Tensors outputs = single(stack(by_output[0], 1));
    if (is_batch_first_) outputs[0] = permute(outputs[0], {2, 0, 1, 3});
    for (size_t index = 1; index < by_output.size(); ++index) {
      outputs.push_back(stack(by_output[index], is_batch_first_ ? 1 : 0));
    }
    return outputs;
  }

 private:
  enum Input : uint8_t { kX, kW, kR, kBias, kLengths, kFirstState, kSecondState, kPeepholes };

  void check_shapes(const Tensors& inputs) const {
    if (inputs[kX].rank() != 3) throw InputError("X must have three axes");
    const int64_t size = size_.value_or(inputs[kR].dim(-1));
    const int64_t batch = inputs[kX].dim(1);
    const auto check = [&](Input index, const char* name, const Shape& expected) {
      if (inputs[index].defined() && inputs[index].shape() != expected) {
        throw InputError("{} must have shape {}", name, to_string(expected));
      }
    };
    check(kW, "W", {directions_, kind_.gates * size, inputs[kX].dim(2)});
    check(kR, "R", {directions_, kind_.gates * size, size});
    check(kBias, "B", {directions_, 2 * kind_.gates * size});
    check(kLengths, "sequence_lens", {batch});
    check(kFirstState, "initial_h", {directions_, batch, size});
    check(kSecondState, "initial_c", {directions_, batch, size});
    check(kPeepholes, "P", {directions_, 3 * size});
    if (!inputs[kLengths].defined()) return;
    for (const int64_t length : inputs[kLengths].to_vector<int64_t>()) {
      if (length < 0 || length > inputs[kX].dim(0)) {
        throw InputError("sequence_lens has {}, but X has {} steps", length, inputs[kX].dim(0));
      }
    }
  }

  // The hidden values at every step, [T, B, size], then the last state.
  Tensors run(const Tensors& inputs, int64_t direction) const {
    const Tensor& x = inputs[kX];
    const Tensor biases = row(inputs[kBias], direction);
    Cell cell{.size = inputs[kR].dim(2),
              .recurrence = swap_axes(row(inputs[kR], direction), 0, 1),
              .peepholes = row(inputs[kPeepholes], direction),
              .activations = &activations_[direction * kind_.activations.size()],
              .clip = clip_,
              .variant = variant_,
              .rounds_state = kind_.rounds_state};
    cell.recurrent_bias = cell.gates(biases, kind_.gates, kind_.gates);
    const Tensor projected = matmul(x, swap_axes(row(inputs[kW], direction), 0, 1),
                                    {.bias = cell.gates(biases, 0, kind_.gates)});
    const Tensor zeros = full({x.dim(1), cell.size}, 0, x.dtype(), x.device());
    Tensors state;
    for (size_t index = 0; index < kind_.states; ++index) {
      const Tensor& initial = inputs[kFirstState + index];
      state.push_back(initial.defined() ? row(initial, direction) : zeros);
    }
    // `running` for the sequences that reach `time`, and `ended` for the others.
    const auto choose = [&](int64_t time, const Tensor& running, const Tensor& ended) {
      const Tensor& lengths = inputs[kLengths];
      if (!lengths.defined()) return running;
      const Tensor now = full({}, static_cast<double>(time), lengths.dtype());
      return map(MapOp::kSelect, map(MapOp::kLess, now, unsqueeze(lengths, 1)), running, ended);
    };

    const int64_t steps = x.dim(0);
    const bool is_reversed = direction == 1 || direction_ == "reverse";
    Tensors history(steps);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t time = is_reversed ? steps - 1 - step : step;
      const Tensors next = kind_.step(cell, row(projected, time), state);
      history[time] = choose(time, next[0], zeros);
      for (size_t index = 0; index < next.size(); ++index) {
        state[index] = choose(time, next[index], state[index]);
      }
    }
    Tensors results = single(steps > 0 ? stack(std::move(history), 0) : cell.gates(projected, 0));
    // As in ONNX Runtime, an empty sequence ends in zeros, whatever its initial state.
    for (const Tensor& last : state) results.push_back(choose(0, last, zeros));
    return results;
  }

  CellKind kind_;
  std::string direction_;
  int64_t directions_;
  std::optional<int64_t> size_;
  std::optional<float> clip_;
  bool is_batch_first_;
  bool variant_;
  std::vector<Function> activations_;
};

Kernel build_rnn(NodeReader& node) { return Recurrent(node, {1, 1, {"Tanh"}, "", rnn_step}); }

Kernel build_gru(NodeReader& node) {
  return Recurrent(node, {3, 1, {"Sigmoid", "Tanh"}, "linear_before_reset", gru_step});
}

Recurrent lstm(NodeReader& node, bool rounds_state) {
  return {node, {4, 2, {"Sigmoid", "Tanh", "Tanh"}, "input_forget", lstm_step, rounds_state}};
}

Kernel build_lstm(NodeReader& node) { return lstm(node, node.flag(kRoundsState, false)); }

// From codes of [directions, inputs, gates], whose grids are by direction, or by gate too.
Tensor lstm_weights(const Tensor& codes, const Tensor& scale, const Tensor& zero_point) {
  if (codes.rank() != 3) throw InputError("W and R must have three axes");
  const auto spread = [&](const Tensor& x) {
    return reshape(cast(x, DType::kFloat32), {codes.dim(0), 1, -1});
  };
  return swap_axes((cast(codes, DType::kFloat32) - spread(zero_point)) * spread(scale), 1, 2);
}

// ONNX Runtime's. After an LSTM's eight inputs come the scales and zero points of W and of R.
Kernel build_integer_lstm(NodeReader& node) {
  constexpr size_t kGrids = 8;
  for (const size_t input :
       {size_t{0}, size_t{1}, size_t{2}, kGrids, kGrids + 1, kGrids + 2, kGrids + 3}) {
    if (!node.has_input(input)) throw InputError("input {} is missing", input);
  }
  return [floats = lstm(node, /*rounds_state=*/true)](Tensors& inputs) {
    inputs[0] = round_dynamically(inputs[0]);
    inputs[1] = lstm_weights(inputs[1], inputs[kGrids], inputs[kGrids + 1]);
    inputs[2] = lstm_weights(inputs[2], inputs[kGrids + 2], inputs[kGrids + 3]);
    return floats(inputs);
  };
}

}  // namespace

OperatorTable recurrent_operators() {
  return {{"DynamicQuantizeLSTM", build_integer_lstm},
          {"GRU", build_gru},
          {"LSTM", build_lstm},
          {"RNN", build_rnn}};
}

}  // namespace wring
