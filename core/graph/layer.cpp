#include "core/graph/layer.h"

#include <algorithm>
#include <utility>

#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

const char* transposition_of(size_t input) { return input == 0 ? "transA" : "transB"; }

const Tensor* constant_behind_quantizer(const std::string& tensor, const GraphIndex& index) {
  const Node* producer = index.producer(tensor);
  return index.constant(producer != nullptr && is_quantizer(*producer) ? producer->inputs[0]
                                                                       : tensor);
}

// Filters hold every channel along their first axis, and only one group's along their second.
Tensor scale_along(int64_t axis, const Node& product, const Tensor& weight, const Tensor& factors) {
  if (axis == 0 || weight.rank() == 2) return weight * along_axis(factors, axis, weight.rank());
  const int64_t groups = product.integer("group", 1);
  const Tensor grouped = reshape(weight, {groups, weight.dim(0) / groups, weight.dim(1), -1});
  return reshape(grouped * reshape(factors, {groups, 1, -1, 1}), weight.shape());
}

}  // namespace

bool is_product(const Node& node) {
  return node.domain.empty() && (node.op == "Conv" || node.op == "ConvTranspose" ||
                                 node.op == "Gemm" || node.op == "MatMul");
}

bool transposes_operand(const Node& product, size_t input) {
  return product.integer(transposition_of(input), 0) != 0;
}

void stop_transposing_weights(Node& product) { product.attributes.erase(transposition_of(1)); }

int64_t output_axis(const Node& product, size_t input) {
  const bool is_first = product.op == "Conv" || (input == 0) != transposes_operand(product, input);
  return is_first ? 0 : 1;
}

int64_t input_axis(const Node& product, size_t input) { return 1 - output_axis(product, input); }

int64_t output_channels(const Node& product, const Shape& weight) {
  const int64_t count = weight.at(output_axis(product));
  return product.op == "ConvTranspose" ? count * product.integer("group", 1) : count;
}

Tensor grouped_weights(const Node& product, const Tensor& weight) {
  if (product.op != "Conv") {
    return unsqueeze(unsqueeze(swap_axes(weight, 0, output_axis(product)), 2), 0);
  }
  const int64_t groups = product.integer("group", 1);
  return reshape(weight, {groups, weight.dim(0) / groups, weight.dim(1), -1});
}

Tensor scale_outputs(const Node& product, const Tensor& weight, const Tensor& factors) {
  return scale_along(output_axis(product), product, weight, factors);
}

Tensor scale_inputs(const Node& product, const Tensor& weight, const Tensor& factors) {
  return scale_along(input_axis(product), product, weight, factors);
}

std::optional<WeightMatrix> WeightMatrix::of(const Node& node, const Shape& weight_shape) {
  const bool is_dense = (node.op == "Gemm" || node.op == "MatMul") && weight_shape.size() == 2;
  const bool fits = is_dense || (node.op == "Conv" && weight_shape.size() > 2);
  if (!node.domain.empty() || !fits || element_count(weight_shape) == 0) return std::nullopt;
  return WeightMatrix(node, weight_shape);
}

WeightMatrix::WeightMatrix(const Node& node, Shape weight_shape)
    : weight_shape_(std::move(weight_shape)),
      output_axis_(wring::output_axis(node)),
      groups_(node.integer("group", 1)) {}

int64_t WeightMatrix::outputs() const { return weight_shape_[output_axis_] / groups_; }

int64_t WeightMatrix::columns() const {
  return element_count(weight_shape_) / (outputs() * groups_);
}

int64_t WeightMatrix::taps() const { return columns() / weight_shape_[1 - output_axis_]; }

Tensor WeightMatrix::matrix(const Tensor& weight) const {
  return reshape(output_axis_ == 0 ? weight : swap_axes(weight, 0, 1),
                 {groups_, outputs(), columns()});
}

Tensor WeightMatrix::weight(const Tensor& matrix) const {
  return row_major(reshape(output_axis_ == 0 ? matrix : swap_axes(matrix, 1, 2), weight_shape_));
}

bool Layer::is_depthwise() const {
  return node->op == "Conv" && node->integer("group", 1) > 1 && weight.dim(1) == 1;
}

std::optional<int64_t> Layer::channel_axis() const {
  // In a ConvTranspose with groups, the axis holds only one group's channels.
  const bool has_one = node->op == "ConvTranspose" ? node->integer("group", 1) == 1
                                                   : node->op == "Conv" || weight.rank() == 2;
  return has_one ? std::optional(output_axis(*node, weight_input)) : std::nullopt;
}

std::optional<int64_t> Layer::data_axis() const {
  if (node->op == "ConvTranspose" || weight_input != 1 || !channel_axis() ||
      transposes_operand(*node, 0)) {
    return std::nullopt;
  }
  return node->op == "Conv" ? 1 : -1;
}

std::optional<WeightMatrix> Layer::matrix() const {
  return weight_input == 1 ? WeightMatrix::of(*node, weight.shape()) : std::nullopt;
}

Tensor Layer::bias(const GraphIndex& index) const {
  if (node->op == "MatMul" || weight_input != 1 || node->real("alpha", 1) != 1 ||
      node->real("beta", 1) != 1) {
    return {};
  }
  const int64_t channels = output_channels(*node, weight.shape());
  if (node->input(2).empty()) return full({channels}, 0, DType::kFloat32);
  const Tensor* own = index.constant(node->input(2));
  const bool fits = own != nullptr && (own->size() == 1 || own->size() == channels) &&
                    (own->rank() == 0 || own->dim(-1) == own->size());
  return fits ? row_major(broadcast_to(reshape(*own, {-1}), {channels})) : Tensor();
}

bool Layer::is_shared(const GraphIndex& index) const {
  return std::ranges::any_of(index.uses(weight_name()), [&](const GraphIndex::Use& use) {
    return use.node->name != node->name && is_product(*use.node);
  });
}

std::optional<Layer> find_layer(const Node& node, const GraphIndex& index) {
  if (!is_product(node)) return std::nullopt;
  Layer layer{.node = &node};
  const Tensor* weight = constant_behind_quantizer(node.input(1), index);
  if (weight == nullptr && (node.op == "Gemm" || node.op == "MatMul")) {
    std::swap(layer.data_input, layer.weight_input);
    weight = constant_behind_quantizer(node.input(0), index);
  }
  if (weight == nullptr) return std::nullopt;
  layer.weight = *weight;
  return layer;
}

}  // namespace wring
