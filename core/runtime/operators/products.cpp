// Convolutions and matrix products.
#include "core/runtime/operators/products.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

ProductKernel build_conv(NodeReader& node) {
  return [attributes = WindowAttributes(node), groups = read_count(node, "group")](
             Tensors& inputs, Epilogue epilogue) {
    const Window window =
        attributes.window_over(inputs[0].shape(), attributes.kernel_of(inputs[1]));
    epilogue.bias = optional_input(inputs, 2);
    return conv(inputs[0], inputs[1], window, groups, std::move(epilogue));
  };
}

Tensor scaled(const Tensor& x, float factor) {
  if (factor == 1) return x;
  if (!is_floating(x.dtype())) throw InputError("for integers, alpha and beta must be 1");
  return x * factor;
}

ProductKernel build_gemm(NodeReader& node) {
  return [alpha = node.get("alpha", 1.0F), beta = node.get("beta", 1.0F),
          transpose_a = node.flag("transA", false),
          transpose_b = node.flag("transB", false)](Tensors& inputs, Epilogue epilogue) {
    if (inputs[0].rank() != 2 || inputs[1].rank() != 2) {
      throw InputError("the first two inputs must be matrices");
    }
    const Tensor a = transpose_a ? swap_axes(inputs[0], 0, 1) : inputs[0];
    const Tensor b = transpose_b ? swap_axes(inputs[1], 0, 1) : inputs[1];
    if (const Tensor c = optional_input(inputs, 2); c.defined() && beta != 0) {
      const Tensor term = scaled(c, beta);
      if (c.rank() < 2 || c.dim(0) == 1) {
        epilogue.bias = squeeze(broadcast_to(term, {1, b.dim(1)}), 0);
      } else {
        epilogue.residual = epilogue.residual.defined() ? epilogue.residual + term : term;
      }
    }
    return matmul(scaled(a, alpha), b, std::move(epilogue));
  };
}

Kernel build_without_epilogue(NodeReader& node) {
  return [product = build_product(node)](Tensors& inputs) { return single(product(inputs, {})); };
}

class ConvTranspose {
 public:
  explicit ConvTranspose(NodeReader& node)
      : attributes_(node),
        groups_(read_count(node, "group")),
        output_padding_(read_sizes(node, "output_padding", 0)),
        output_sizes_(read_sizes(node, "output_shape", 1)) {}

  Tensors operator()(Tensors& inputs) const {
    const Tensor& x = inputs[0];
    const Tensor& weight = inputs[1];
    const Shape kernel = attributes_.kernel_of(weight);
    check_ranks(x, kernel.size());
    Window window = attributes_.explicit_window(kernel.size());
    Shape shape = {x.dim(0), weight.dim(1) * groups_};
    Shape zeros_after(x.rank());
    for (size_t axis = 0; axis < kernel.size(); ++axis) {
      const int64_t reach = (x.shape()[axis + 2] - 1) * window.strides[axis] +
                            (kernel[axis] - 1) * window.dilations[axis] + 1;
      resolve_padding(window, axis, x.shape()[axis + 2], reach);
      // Negative padding asks for more than the kernel reaches. Less than a stride more is
      // still the input of the same convolution; the rest has to be padded on.
      int64_t& after = window.pads_after[axis];
      zeros_after[axis + 2] = std::max<int64_t>(-after - window.strides[axis] + 1, 0);
      shape.push_back(reach - window.pads_before[axis] - after - zeros_after[axis + 2]);
      after = std::max<int64_t>(after, 0);
      if (shape.back() < 1) throw InputError("the padding leaves no output on axis {}", axis + 2);
    }
    Tensor y = conv_grad_input(x, weight, window, groups_, shape);
    if (zeros_after != Shape(x.rank())) {
      y = pad(y, Shape(x.rank()), zeros_after, full({}, 0, x.dtype()));
    }
    const Tensor bias = optional_input(inputs, 2);
    if (!bias.defined()) return single(std::move(y));
    return single(std::move(y) + along_axis(reshape(bias, {shape[1]}), 1, x.rank()));
  }

 private:
  void check_ranks(const Tensor& x, size_t axes) const {
    if (x.shape().size() != axes + 2) {
      throw InputError("the input and the weight must have the same rank");
    }
    if (!output_padding_.empty() && output_padding_.size() != axes) {
      throw InputError("attribute 'output_padding' needs {} values", axes);
    }
    // Some exporters write N and C as well.
    if (!output_sizes_.empty() && output_sizes_.size() != axes &&
        output_sizes_.size() != axes + 2) {
      throw InputError("attribute 'output_shape' needs {} values", axes);
    }
  }

  // Leaves in `window` how much of the kernel's `reach` is cut from each end of the output.
  void resolve_padding(Window& window, size_t axis, int64_t input_size, int64_t reach) const {
    const int64_t extra = output_padding_.empty() ? 0 : output_padding_[axis];
    if (!output_sizes_.empty() || attributes_.pads_to_same_size()) {
      const int64_t size = output_sizes_.empty()
                               ? input_size * window.strides[axis]
                               : output_sizes_[output_sizes_.size() - window.strides.size() + axis];
      const int64_t total = reach + extra - size;
      attributes_.split_padding(window, axis, std::max<int64_t>(total, 0));
      window.pads_after[axis] += std::min<int64_t>(total, 0);
    }
    window.pads_after[axis] -= extra;
  }

  WindowAttributes attributes_;
  int64_t groups_;
  Shape output_padding_;
  Shape output_sizes_;
};

}  // namespace

ProductKernel build_product(NodeReader& node) {
  if (node.node().op == "Conv") return build_conv(node);
  if (node.node().op == "Gemm") return build_gemm(node);
  return [](Tensors& inputs, Epilogue epilogue) {
    return matmul(inputs[0], inputs[1], std::move(epilogue));
  };
}

OperatorTable product_operators() {
  return {
      {"Conv", build_without_epilogue},
      {"ConvTranspose", [](NodeReader& node) { return ConvTranspose(node); }},
      {"Gemm", build_without_epilogue},
      {"MatMul", build_without_epilogue},
  };
}

}  // namespace wring
