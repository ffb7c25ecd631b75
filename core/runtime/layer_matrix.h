#pragma once

#include <optional>

#include "core/graph/graph.h"

namespace wring {

// A layer seen as one product for each group of channels, for methods that solve for its weights:
// output_rows(y)[g] = input_rows(x)[g] * matrix(weight)[g]^T, bias and Gemm's alpha aside.
// A convolution's columns are in its weight's order: by input channel, then by tap.
class LayerMatrix {
 public:
  // Absent unless `node` is a Conv, a Gemm, or a MatMul whose second input is a matrix.
  // `weight_shape` is that of its second input.
  static std::optional<LayerMatrix> of(const Node& node, const Shape& weight_shape);

  int64_t groups() const { return groups_; }
  int64_t outputs() const;  // of one group
  int64_t columns() const;  // of one group
  int64_t taps() const;     // the columns of one input channel

  Tensor matrix(const Tensor& weight) const;  // [groups, outputs, columns]
  Tensor weight(const Tensor& matrix) const;  // the reverse; row-major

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
  LayerMatrix(Node node, Shape weight_shape);
  bool is_convolution() const { return node_.op == "Conv"; }
  bool stores_outputs_first() const;

  Node node_;
  Shape weight_shape_;
  int64_t groups_;
};

}  // namespace wring
