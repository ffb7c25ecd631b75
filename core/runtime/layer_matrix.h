#pragma once

#include <optional>

#include "core/graph/layer.h"

namespace wring {

// A layer seen as one product for each group of channels, for methods that solve for its weights:
// output_rows(y)[g] = input_rows(x)[g] * matrix(weight)[g]^T, bias and Gemm's alpha aside.
class LayerMatrix : public WeightMatrix {
 public:
  // Absent unless `node` is a Conv, a Gemm, or a MatMul whose second input is a matrix.
  // `weight_shape` is that of its second input.
  static std::optional<LayerMatrix> of(const Node& node, const Shape& weight_shape);

  // [groups, rows, columns] and [groups, rows, outputs]: a row for each place in each sample.
  Tensor input_rows(const Tensor& x) const;
  Tensor output_rows(const Tensor& y) const;
  // The shape of the layer's output for an input of this shape.
  Shape output_shape(const Shape& input) const;
  // The marks of the output (see padding.h), given those of an input of shape `input`.
  Tensor output_marks(const Tensor& marks, const Shape& input) const;
  // Float32 [1, rows, 1], 0 at padding and 1 elsewhere. `valid` is bool, and broadcasts to the
  // output's shape.
  Tensor valid_rows(const Tensor& valid, const Shape& input) const;

 private:
  LayerMatrix(Node node, WeightMatrix matrix);
  bool is_convolution() const { return node_.op == "Conv"; }

  Node node_;
};

}  // namespace wring
