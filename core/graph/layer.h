#pragma once

#include <optional>
#include <string>

#include "core/graph/index.h"

// The one view of a node with weights. Beside it, only Gemm's kernel reads `transA` and `transB`.
namespace wring {

// Whether it is a Conv, ConvTranspose, Gemm or MatMul.
bool is_product(const Node& node);

// Whether the product is a Gemm that transposes its input 0 or 1.
bool transposes_operand(const Node& product, size_t input = 1);
// Makes it take its second operand as that is stored. The caller transposes the operand.
void stop_transposing_weights(Node& product);

// Of the filters or the matrix that a product reads as its input 0 or 1: the axis that the
// result's channels come from, and the one that is summed over.
int64_t output_axis(const Node& product, size_t input = 1);
int64_t input_axis(const Node& product, size_t input = 1);

// The channels that a product makes with these as its second operand.
int64_t output_channels(const Node& product, const Shape& weight);

// The second operand of a Conv, Gemm or MatMul as [groups, outputs of a group, inputs of a group,
// taps].
Tensor grouped_weights(const Node& product, const Tensor& weight);

// The second operand, with the weights of each output or input channel times its entry of
// `factors`. A ConvTranspose's inputs cannot be scaled.
Tensor scale_outputs(const Node& product, const Tensor& weight, const Tensor& factors);
Tensor scale_inputs(const Node& product, const Tensor& weight, const Tensor& factors);

// A product's second operand as one matrix for each group of channels. A convolution's columns are
// in its weight's order: by input channel, then by tap.
class WeightMatrix {
 public:
  // Absent unless `node` is a Conv, a Gemm, or a MatMul whose second input is a matrix.
  static std::optional<WeightMatrix> of(const Node& node, const Shape& weight_shape);

  const Shape& weight_shape() const { return weight_shape_; }
  int64_t output_axis() const { return output_axis_; }  // of the weight
  int64_t groups() const { return groups_; }
  int64_t outputs() const;  // of one group
  int64_t columns() const;  // of one group
  int64_t taps() const;     // the columns of one input channel

  Tensor matrix(const Tensor& weight) const;  // [groups, outputs, columns]
  Tensor weight(const Tensor& matrix) const;  // the reverse; row-major

 private:
  WeightMatrix(const Node& node, Shape weight_shape);

  Shape weight_shape_;
  int64_t output_axis_;
  int64_t groups_;
};

// A product with a constant operand. It points into the graph.
struct Layer {
  const Node* node = nullptr;
  size_t data_input = 0;
  size_t weight_input = 1;
  Tensor weight;  // the float values, also if they are behind a quantizer

  const std::string& data_name() const { return node->inputs[data_input]; }
  const std::string& weight_name() const { return node->inputs[weight_input]; }
  bool is_depthwise() const;

  // The weight's axis that has one entry for each output channel, if one does.
  std::optional<int64_t> channel_axis() const;
  // The axis of the data that holds the input channels: 1 or -1. Absent for the rarer forms, such
  // as a ConvTranspose or weights that come first.
  std::optional<int64_t> data_axis() const;
  // Absent also if the weights come first.
  std::optional<WeightMatrix> matrix() const;

  // Its own bias as a vector over its output channels: zeros if it has none, and undefined if what
  // it has, or could have, is not such a constant.
  Tensor bias(const GraphIndex& index) const;
  // Whether another product reads the same weights.
  bool is_shared(const GraphIndex& index) const;
};

std::optional<Layer> find_layer(const Node& node, const GraphIndex& index);

}  // namespace wring
