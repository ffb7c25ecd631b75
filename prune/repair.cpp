#include "prune/repair.h"

#include <algorithm>
#include <cmath>

#include "core/files/onnx.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/linear_algebra.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

enum Solution : uint8_t { kChange, kShift };

constexpr int64_t kBytesPerMoment = 16;
// With fewer rows than this for each unknown, a refit learns the calibration samples by heart.
constexpr double kRowsPerUnknown = 16;
constexpr double kRounding = 1e-6;

Tensor transposed(const Tensor& x) { return swap_axes(x, -1, -2); }
Tensor part(const Tensor& x, int64_t group) { return squeeze(slice(x, 0, group, 1), 0); }

Tensor diagonal_of(const Tensor& square) {
  return {square.storage(),
          square.dtype(),
          {square.dim(0)},
          {square.strides()[0] + square.strides()[1]},
          square.offset()};
}

Tensor covariance(const Tensor& gram, const Tensor& means) {
  return map(MapOp::kMultiplyAdd, transposed(means) * -1.0, means, gram);
}

Tensor variances_of(const Tensor& covariance) { return map(MapOp::kRelu, diagonal_of(covariance)); }

// The change of weights, [unknowns, outputs]. The ridge pulls it to zero, the harder the fewer
// rows there are for each unknown, in units of `scale`; `floor` does so for inputs that hardly
// vary. Overwrites `gram`.
Tensor solve_ridge(const Tensor& gram, const Tensor& cross, int64_t rows, const Tensor& scale,
                   const Tensor& floor) {
  constexpr double kRidgePerUnknown = 0.3;
  constexpr double kLeastRidge = 1e-4;
  constexpr int kAttempts = 4;
  const Tensor diagonal = diagonal_of(gram);
  const Tensor variances = variances_of(gram);
  const double ridge = std::max(
      kRidgePerUnknown * static_cast<double>(gram.dim(0)) / static_cast<double>(rows), kLeastRidge);
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    assign(diagonal, variances + (scale * ridge + floor) * std::pow(10, attempt));
    if (const Tensor lower = cholesky(gram); lower.defined()) return cholesky_solve(lower, cross);
  }
  return full(cross.shape(), 0, cross.dtype());
}

void replace(Model& model, const std::string& constant, const Tensor& values, DType dtype) {
  const Tensor stored = row_major(cast(values, dtype));
  stored.freeze();
  model.graph.constants[constant] = stored;
}

}  // namespace

std::variant<LayerFit, std::string> LayerFit::of(const Node& node, const GraphIndex& index,
                                                 const std::vector<int64_t>& kept,
                                                 double multiply_adds, int64_t most_bytes) {
  if (find_quantizer(index, node.input(1))) return "its weights are quantized";
  const std::optional<Source> source = find_source(index, node.input(1));
  if (!source) return "its second input is not a weight of its own";
  Shape shape = index.constant(source->name)->shape();
  if (source->is_transposed) std::ranges::reverse(shape);
  const std::optional<LayerMatrix> matrix = LayerMatrix::of(node, shape);
  if (!matrix) return "only Conv, Gemm and MatMul with a matrix are refitted";
  return LayerFit(node, index, *source, *matrix, kept, multiply_adds, most_bytes);
}

LayerFit::LayerFit(Node node, const GraphIndex& index, Source source, LayerMatrix matrix,
                   std::vector<int64_t> kept, double multiply_adds, int64_t most_bytes)
    : node_(std::move(node)),
      source_(std::move(source)),
      matrix_(std::move(matrix)),
      original_(*index.constant(source_.name)),
      intercept_(find_intercept(index)),
      kept_(std::move(kept)),
      rows_(multiply_adds / static_cast<double>(original_.size())) {
  const int64_t staying = std::ssize(kept_) / matrix_.groups();
  substitutes_ = rows_ < kRowsPerUnknown * static_cast<double>(staying * matrix_.taps()) &&
                 substitution_bytes() <= most_bytes;
  int64_t count = staying;
  while (!substitutes_ && count > 1 && bytes_for(count) > most_bytes) --count;
  for (int64_t at = 0; at < count * matrix_.groups(); ++at) {
    refitted_.push_back(kept_[at * staying / count]);
  }
}

std::optional<LayerFit::Source> LayerFit::find_source(const GraphIndex& index, std::string tensor) {
  bool is_transposed = false;
  bool is_widened = false;
  while (index.sole_consumer(tensor) != nullptr) {
    if (index.constant(tensor) != nullptr) {
      if (is_transposed && index.constant(tensor)->rank() != 2) break;
      if (!is_floating(index.constant(tensor)->dtype())) break;
      return Source{tensor, is_transposed, is_widened};
    }
    const Node* producer = index.producer(tensor);
    if (producer == nullptr) break;
    const Shape order = producer->integers("perm");
    if (producer->op == "Transpose" && (order.empty() || order == Shape{1, 0})) {
      is_transposed = !is_transposed;
    } else if (producer->op == "Cast" &&
               producer->integer("to", 0) == dtype_to_onnx(DType::kFloat32)) {
      is_widened = true;
    } else if (producer->op != "Identity") {
      break;
    }
    tensor = producer->input(0);
  }
  return std::nullopt;
}

LayerFit::Intercept LayerFit::find_intercept(const GraphIndex& index) const {
  const int64_t outputs = matrix_.groups() * matrix_.outputs();
  const auto in = [&](const std::string& tensor, double factor) {
    const std::optional<Source> source = find_source(index, tensor);
    if (!source || source->is_transposed) return Intercept{};
    const Tensor& values = *index.constant(source->name);
    const bool is_vector =
        values.size() == outputs && (values.rank() == 0 || values.dim(-1) == outputs);
    return is_vector ? Intercept{source->name, factor} : Intercept{};
  };
  const std::string& output = node_.outputs.front();
  const Node* next = index.sole_consumer(output);
  if (node_.op == "MatMul") {
    if (next == nullptr || next->op != "Add") return {};
    return in(next->input(next->input(0) == output ? 1 : 0), 1);
  }
  const double alpha = node_.real("alpha", 1);
  const double beta = node_.real("beta", 1);
  const double factor = beta == 0 ? 0 : alpha / beta;
  if (!node_.input(2).empty()) return in(node_.input(2), factor);
  if (next != nullptr && next->op == "BatchNormalization") {
    if (Intercept mean = in(next->input(3), -alpha); mean.factor != 0) return mean;
  }
  return {"", factor};
}

void LayerFit::forbid_new_bias() {
  if (intercept_.constant.empty()) intercept_.factor = 0;
}

int64_t LayerFit::bytes_for(int64_t channels_of_group) const {
  const int64_t columns = channels_of_group * matrix_.taps();
  return kBytesPerMoment * matrix_.groups() * columns * (columns + matrix_.outputs());
}

int64_t LayerFit::substitution_bytes() const {
  return kBytesPerMoment * matrix_.groups() * channels() * channels();
}

int64_t LayerFit::moment_bytes() const {
  return substitutes_ ? substitution_bytes() : bytes_for(refitted_inputs() / matrix_.groups());
}

double LayerFit::share_unrepaired() const {
  constexpr double kWithPlenty = 0.1;
  const double enough = kRowsPerUnknown * static_cast<double>(matrix_.columns());
  return std::max(kWithPlenty, std::pow(enough / (enough + rows_), 2));
}

Tensor LayerFit::marks(const std::vector<int64_t>& channels) const {
  std::vector<float> marks(matrix_.groups() * matrix_.columns());
  for (const int64_t channel : channels) {
    std::fill_n(marks.begin() + channel * matrix_.taps(), matrix_.taps(), 1);
  }
  return Tensor::of({matrix_.groups(), 1, matrix_.columns()}, marks);
}

Tensor LayerFit::refitted_columns() const {
  std::vector<int64_t> columns;
  for (const int64_t channel : refitted_) {
    for (int64_t tap = 0; tap < matrix_.taps(); ++tap) {
      columns.push_back((channel * matrix_.taps() + tap) % matrix_.columns());
    }
  }
  const Tensor row = reshape(Tensor::of(columns), {matrix_.groups(), 1, -1});
  return broadcast_to(row, {matrix_.groups(), matrix_.outputs(), row.dim(2)});
}

Tensor LayerFit::as_matrix(const Tensor& stored) const {
  return matrix_.matrix(cast(source_.is_transposed ? transposed(stored) : stored, DType::kFloat32));
}

void LayerFit::store(const Tensor& matrix, ConstantEditor& constants) const {
  const Tensor weight = matrix_.weight(matrix);
  constants.set(source_.name,
                cast(source_.is_transposed ? transposed(weight) : weight, original_.dtype()));
}

Shape LayerFit::probe_weight_shape() const {
  Shape shape = original_.shape();
  if (source_.is_transposed) std::ranges::reverse(shape);
  if (substitutes_) {
    std::ranges::fill(shape, 1);
    shape[output_axis(node_)] = matrix_.groups();
  }
  shape[input_axis(node_)] = substitutes_ ? channels() : refitted_inputs() / matrix_.groups();
  return shape;
}

LayerFit::Probe LayerFit::add_probes(Model& current, Model* original, NameMaker& names) const {
  Node probe = node_;
  probe.name = names.make(node_.name + "/probe");
  probe.outputs = {probe.name};
  probe.attributes.erase("alpha");
  current.types[probe.name] = current.types[node_.outputs.front()];
  if (substitutes_) {
    // Only the moments of its input count: a row of all the channels for each place.
    for (const char* window : {"kernel_shape", "strides", "dilations", "pads", "auto_pad"}) {
      probe.attributes.erase(window);
    }
    probe.inputs = {node_.input(0)};
    current.graph.nodes.push_back(probe);
    return {probe.name};
  }

  const std::string weight = names.make(probe.name + "/weight");
  const std::string chosen = names.make(probe.name + "/channels");
  const std::string input = names.make(probe.name + "/input");
  // Inputs that stay but are not refitted go on giving their own part.
  const Tensor counted = marks(refitted_) - marks(kept_) + 1;
  replace(*original, weight, matrix_.weight(as_matrix(original_) * counted), computed_type());
  probe.inputs = {node_.input(0), weight};
  original->graph.nodes.push_back(probe);

  int64_t axis = node_.op == "MatMul" ? -1 : 1;
  if (transposes_operand(node_, 0)) axis = 0;
  current.graph.constants[chosen] = Tensor::of(refitted_);
  current.graph.nodes.push_back(
      {input, "Gather", {node_.input(0), chosen}, {input}, {{"axis", axis}}});
  probe.inputs = {input};
  current.graph.nodes.push_back(probe);
  if (sum_.empty()) return {probe.name};

  const std::string sum = names.make(probe.name + "/sum");
  for (Model* model : {&current, original}) {
    std::vector<Node>& nodes = model->graph.nodes;
    std::vector<std::string> operands = std::ranges::find(nodes, sum_, &Node::name)->inputs;
    std::ranges::replace(operands, node_.outputs.front(), probe.name);
    nodes.push_back({sum, "Add", std::move(operands), {sum}});
  }
  return {probe.name, sum};
}

Tensors LayerFit::solve(const LayerMoments& moments) const {
  if (moments.rows == 0) return {};
  return substitutes_ ? substitute(moments) : refit(moments);
}

Tensors LayerFit::refit(const LayerMoments& moments) const {
  const Tensor weights = gather(as_matrix(original_), refitted_columns(), 2);
  // Centring on the means solves for the shift apart, and leaves it free of the ridge.
  const Tensor means = moments.inputs * (intercept_.factor == 0 ? 0 : 1);
  Tensors changes;
  for (int64_t group = 0; group < matrix_.groups(); ++group) {
    const Tensor squares = diagonal_of(part(moments.gram, group));
    const Tensor own_means = part(means, group);
    const Tensor gram = covariance(part(moments.gram, group), own_means);
    const Tensor lacking = part(moments.cross, group) - part(moments.outputs, group) * own_means -
                           matmul(part(weights, group), gram);
    const Tensor floor = (squares + mean(squares, {0})) * kRounding;
    const Tensor change =
        solve_ridge(gram, transposed(lacking), moments.rows, variances_of(gram), floor);
    changes.push_back(unsqueeze(transposed(change), 0));
  }
  const Tensor change = concatenate(changes, 0);
  return {change, moments.outputs - matmul(weights + change, transposed(moments.inputs))};
}

Tensors LayerFit::substitute(const LayerMoments& moments) const {
  const int64_t taps = matrix_.taps();
  const int64_t staying = std::ssize(kept_) / matrix_.groups();
  const Tensor lost = as_matrix(original_) * (marks(kept_) * -1.0 + 1);
  // Beside padding, no bias can stand in for a channel's mean.
  const bool is_centred = intercept_.factor != 0 && taps == 1;
  Tensors changes;
  Tensors shifts;
  for (int64_t group = 0; group < matrix_.groups(); ++group) {
    std::vector<int64_t> own(kept_.begin() + group * staying,
                             kept_.begin() + (group + 1) * staying);
    for (int64_t& channel : own) channel %= channels();
    const Tensor kept = Tensor::of(own);
    const Tensor means = part(moments.inputs, group) * (is_centred ? 1 : 0);
    const Tensor cross = row_major(take(covariance(part(moments.gram, group), means), kept, 0));
    const Tensor gram = row_major(take(cross, kept, 1));
    // One ridge for all, or a channel that these samples hardly use would get a huge weight.
    const Tensor floor = mean(diagonal_of(part(moments.gram, group)), {0}) * kRounding;
    const Tensor mixing =
        solve_ridge(gram, cross, moments.rows, mean(variances_of(gram), {0}), floor);

    const Tensor by_tap = transposed(reshape(part(lost, group), {-1, channels(), taps}));
    const Tensor weights = reshape(by_tap, {-1, channels()});
    const Tensor change = matmul(weights, transposed(mixing));
    const Tensor shift =
        matmul(weights, transposed(means)) - matmul(change, transposed(take(means, kept, 1)));
    changes.push_back(
        reshape(transposed(reshape(change, {-1, taps, staying})), {1, -1, staying * taps}));
    shifts.push_back(reduce(ReduceOp::kSum, reshape(shift, {1, -1, taps}), {2}));
  }
  return {concatenate(changes, 0), concatenate(shifts, 0)};
}

void LayerFit::apply(const Tensors& solution, ConstantEditor& constants) const {
  store(scatter(ScatterOp::kAdd, as_matrix(original_), refitted_columns(), solution[kChange], 2),
        constants);
  if (intercept_.factor == 0) return;

  const Tensor shift = reshape(solution[kShift], {-1}) * intercept_.factor;
  if (intercept_.constant.empty()) {
    constants.set_input(node_.name, 2, cast(shift, computed_type()));
  } else {
    const Tensor bias = constants.get(intercept_.constant);
    constants.set(intercept_.constant, cast(cast(bias, DType::kFloat32) + shift, bias.dtype()));
  }
}

void LayerFit::disconnect(ConstantEditor& constants) const {
  store(as_matrix(constants.get(source_.name)) * marks(kept_), constants);
}

}  // namespace wring
