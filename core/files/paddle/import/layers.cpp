// Products, normalizations, embeddings and recurrent layers.
#include "core/base/error.h"
#include "core/files/paddle/import/operator_reader.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::paddle {
namespace {

std::string matrices(OperatorReader& op, const char* slot, const Keys& transposes) {
  const int64_t rank = op.rank(slot);
  if (!op.flag(transposes) || rank < 2) return op.input(slot);
  Integers order = range(0, rank);
  std::swap(order[rank - 2], order[rank - 1]);
  return op.node("Transpose", {op.input(slot)}, {{"perm", order}});
}

void matmul(OperatorReader& op) {
  if (op.integer("head_number", 1) != 1) op.refuse("a product of several heads");
  std::string y = op.node(
      "MatMul", {matrices(op, "X", {"transpose_X", "trans_x", "transpose_x"}),
                 matrices(op, "Y", {"transpose_Y", "trans_y", "transpose_y", "transpose_weight"})});
  if (const double alpha = op.real("alpha", 1); alpha != 1)
    y = op.node("Mul", {y, op.number(alpha)});
  if (op.has("Bias")) y = op.node("Add", {y, op.input("Bias")});
  if (op.rank("X") == 1 && op.rank("Y") == 1) return op.output_reduced(y);
  op.output(y);
}

// The axes of X from `x_num_col_dims` on are taken for one.
void flattening_product(OperatorReader& op) {
  op.ignore({"scale_x", "scale_y", "scale_out"});
  const int64_t kept = normalize_axis(op.integer("x_num_col_dims", 1), op.rank());
  if (op.integer("y_num_col_dims", 1) != 1 || op.rank("Y") != 2) op.refuse("a Y that is no matrix");
  Integers shape(kept, 0);
  shape.push_back(-1);
  const std::string x = kept == op.rank() - 1 ? op.input() : op.reshape(op.input(), shape);
  op.output(op.node("MatMul", {x, op.input("Y")}));
}

void softmax(OperatorReader& op) {
  op.output(op.node("Softmax", {op.input()}, {{"axis", op.integer("axis", -1)}}));
}

void log_softmax(OperatorReader& op) {
  op.output(op.node("LogSoftmax", {op.input()}, {{"axis", op.integer("axis", -1)}}));
}

Attributes epsilon_of(OperatorReader& op) { return {{"epsilon", op.single("epsilon", 1e-5)}}; }

// The slot's tensor, or else `value` for each index of the axes of `x` from `first` up to `last`.
std::string affine(OperatorReader& op, const char* slot, double value, const std::string& x,
                   int64_t first, int64_t last) {
  if (!op.has(slot)) return op.filled(op.sizes(x, first, last), value, op.result().dtype);
  return last - first == 1 ? op.input(slot)
                           : op.node("Reshape", {op.input(slot), op.sizes(x, first, last)});
}

void batch_norm(OperatorReader& op) {
  const std::string x = op.channels_first(op.input(), op.rank());
  const std::string y = op.node("BatchNormalization",
                                {x, affine(op, "Scale", 1, x, 1, 2), affine(op, "Bias", 0, x, 1, 2),
                                 op.input("Mean"), op.input("Variance")},
                                epsilon_of(op));
  op.output(op.channels_back(y, op.rank()));
}

void instance_norm(OperatorReader& op) {
  const std::string x = op.input();
  op.output(op.node("InstanceNormalization",
                    {x, affine(op, "Scale", 1, x, 1, 2), affine(op, "Bias", 0, x, 1, 2)},
                    epsilon_of(op)));
}

void layer_norm(OperatorReader& op) {
  const int64_t axis = normalize_axis(op.integer("begin_norm_axis", 1), op.rank());
  const std::string x = op.input();
  Names inputs{x, affine(op, "Scale", 1, x, axis, op.rank())};
  if (op.has("Bias")) inputs.push_back(affine(op, "Bias", 0, x, axis, op.rank()));
  Attributes attributes = epsilon_of(op);
  attributes["axis"] = axis - op.rank();
  op.output(op.node("LayerNormalization", inputs, attributes));
}

void group_norm(OperatorReader& op) {
  const std::string x = op.channels_first(op.input(), op.rank());
  const int64_t groups = op.integer("groups", 1);
  const auto each_group = [&](double value) {
    return op.filled(op.constant(Integers{groups}), value, op.result().dtype);
  };
  std::string y =
      op.node("InstanceNormalization",
              {op.reshape(x, {0, groups, -1}), each_group(1), each_group(0)}, epsilon_of(op));
  y = op.node("Reshape", {y, op.node("Shape", {x})});
  const Integers spatial = range(1, op.rank() - 1);
  if (op.has("Scale")) y = op.node("Mul", {y, op.unsqueeze(op.input("Scale"), spatial)});
  if (op.has("Bias")) y = op.node("Add", {y, op.unsqueeze(op.input("Bias"), spatial)});
  op.output(op.channels_back(y, op.rank()));
}

// The padding's row is zero, whatever the table holds.
void look_up(OperatorReader& op, const std::string& ids) {
  op.ignore(
      {"is_sparse", "sparse", "remote_prefetch", "entry", "entry_config", "table_class", "slot"});
  const std::string rows = op.node("Gather", {op.input("W"), ids});
  const DType dtype = op.value("W").dtype;
  const int64_t padding = op.integer("padding_idx", -1);
  std::string y = rows;
  if (padding >= 0) {
    const std::string id = op.number(static_cast<double>(padding), op.value("Ids").dtype);
    y = op.node("Where",
                {op.unsqueeze(op.node("Equal", {ids, id}), {-1}), op.number(0, dtype), rows});
  }
  if (dtype == DType::kInt8) return op.output_codes(y);
  op.output(y);
}

void embedding(OperatorReader& op) { look_up(op, op.input("Ids")); }
void embedding_of_column(OperatorReader& op) { look_up(op, op.squeeze(op.input("Ids"), {-1})); }

struct Cell {
  const char* op;
  Integers gates;  // Paddle's, in ONNX's order
  const char* activation = nullptr;
};

// One layer's W, R and B. Paddle lists two weights for each layer and direction, then their biases.
Names recurrent_weights(OperatorReader& op, const Cell& cell, int64_t layer, int64_t directions) {
  const std::vector<Value> listed = op.values("WeightList");
  const auto stacked = [&](int64_t first) {
    Tensors parts;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const Tensor* known = op.translation().constant(listed[first + 2 * direction].tensor);
      if (known == nullptr || known->rank() == 0) op.refuse("a computed weight");
      const Tensor by_gate = reshape(*known, {std::ssize(cell.gates), -1});
      parts.push_back(
          unsqueeze(reshape(take(by_gate, Tensor::of(cell.gates), 0), known->shape()), 0));
    }
    return concatenate(parts, 0);
  };
  const int64_t weights = 2 * directions * layer;
  const int64_t biases = weights + std::ssize(listed) / 2;
  const auto named = [&](int64_t index, const Tensor& value) {
    return op.translation().add_constant(listed[index].tensor + "/stacked", value);
  };
  return {named(weights, stacked(weights)), named(weights + 1, stacked(weights + 1)),
          named(biases, concatenate({stacked(biases), stacked(biases + 1)}, 1))};
}

Attributes recurrent_attributes(OperatorReader& op, const Cell& cell, int64_t directions) {
  Attributes attributes{{"hidden_size", op.integer("hidden_size", 0)},
                        {"direction", std::string(directions == 2 ? "bidirectional" : "forward")}};
  if (cell.activation != nullptr) attributes["activations"] = Names(directions, cell.activation);
  if (cell.gates.size() == 3) attributes["linear_before_reset"] = int64_t{1};
  return attributes;
}

void recurrent(OperatorReader& op) {
  const Cell cells[] = {
      {"LSTM", {0, 3, 1, 2}}, {"GRU", {1, 0, 2}}, {"RNN", {0}, "Tanh"}, {"RNN", {0}, "Relu"}};
  const Cell& cell = cells[op.choice("mode", {"LSTM", "GRU", "RNN_TANH", "RNN_RELU"})];
  op.ignore({"input_size", "dropout_prob", "DropoutState"});
  const int64_t directions = op.flag("is_bidirec") ? 2 : 1;
  const int64_t layers = op.integer("num_layers", 1);
  const std::vector<Value> states = op.values("PreState");
  const int64_t weights = std::ssize(op.values("WeightList"));
  if (weights % (4 * directions) != 0 || weights / (4 * directions) != layers ||
      states.size() != (&cell == cells ? 2 : 1)) {
    throw InputError("its weights and states do not suit its layers; export the model again");
  }
  const std::string lengths =
      op.has("SequenceLength") ? op.input_as(DType::kInt32, "SequenceLength") : "";
  std::string x = op.input("Input");
  std::vector<Names> last_states(states.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    Names inputs = recurrent_weights(op, cell, layer, directions);
    inputs.insert(inputs.begin(), x);
    inputs.push_back(lengths);
    for (const Value& state : states) {
      inputs.push_back(op.node("Slice", {state.tensor, op.constant(Integers{layer * directions}),
                                         op.constant(Integers{(layer + 1) * directions})}));
    }
    const Names made =
        op.node(cell.op, inputs, recurrent_attributes(op, cell, directions), 1 + states.size());
    x = op.reshape(op.node("Transpose", {made[0]}, {{"perm", Integers{0, 2, 1, 3}}}), {0, 0, -1});
    for (size_t i = 0; i < states.size(); ++i) last_states[i].push_back(made[i + 1]);
  }
  op.output(x);
  Names joined;
  for (const Names& parts : last_states)
    joined.push_back(op.node("Concat", parts, {{"axis", int64_t{0}}}));
  op.outputs(joined, "State");
}

constexpr Rule kLayerRules[] = {
    {"batch_norm", "batch_norm X Mean Variance Scale Bias", batch_norm, "Y"},
    {"bmm", "bmm X Y", matmul},
    {"group_norm", "group_norm X Scale Bias", group_norm, "Y"},
    {"instance_norm", "instance_norm X Scale Bias", instance_norm, "Y"},
    {"layer_norm", "layer_norm X Scale Bias", layer_norm, "Y"},
    {"", "linear_v2 X Y Bias", matmul},
    {"log_softmax", "log_softmax", log_softmax},
    {"lookup_table", "", embedding_of_column},
    {"lookup_table_v2", "embedding Ids W", embedding},
    {"matmul", "", matmul},
    {"matmul_v2", "matmul X Y", matmul},
    {"mul", "", flattening_product},
    {"rnn", "rnn Input PreState WeightList SequenceLength DropoutState", recurrent,
     "Out DropoutState State"},
    {"softmax", "softmax", softmax},
};

}  // namespace

Rules layer_rules() { return kLayerRules; }

}  // namespace wring::paddle
