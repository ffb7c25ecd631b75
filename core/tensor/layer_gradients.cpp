// The gradients of layers.h's operations.
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/operands.h"

namespace wring {
namespace {

// The operands of a product. The gradient of each needs only the other.
struct Operands {
  Operands(const Tensor& x, const Tensor& weight)
      : Operands(x, weight, detach(x), detach(weight)) {}
  // With the values that are multiplied in their place.
  Operands(const Tensor& x, const Tensor& weight, const Tensor& of_x, const Tensor& of_weight)
      : for_x(is_tracked(x) ? of_weight : Tensor()),
        for_weight(is_tracked(weight) ? of_x : Tensor()),
        x_shape(x.shape()),
        weight_shape(weight.shape()) {}

  Tensor for_x;  // each is undefined unless that gradient is wanted
  Tensor for_weight;
  Shape x_shape;
  Shape weight_shape;
};

// `rule` goes back from the bare product to `x` and `weight`. An activation stays fused unless its
// gradient needs the values before it.
Tensor record_product(const Tensor& x, const Tensor& weight, Epilogue epilogue,
                      int64_t channel_axis, const std::function<Tensor(Epilogue)>& multiply,
                      GradientRule rule) {
  const std::optional<Activation> activation = epilogue.activation;
  if (activation && saved_by(*activation) == Saved::kInput) {
    epilogue.activation.reset();
    return map(
        activation->op,
        record_product(x, weight, std::move(epilogue), channel_axis, multiply, std::move(rule)),
        activation->scalars);
  }
  const bool wants_bias = is_tracked(epilogue.bias);
  Links links = {x.gradient_node(), weight.gradient_node(),
                 std::exchange(epilogue.bias.gradient_node(), nullptr),
                 std::exchange(epilogue.residual.gradient_node(), nullptr)};
  Tensor result = multiply(std::move(epilogue));
  const Tensor saved = activation && saved_by(*activation) == Saved::kOutput ? result : Tensor();
  return record(std::move(result), std::move(links), [=, rule = std::move(rule)](Tensor gradient) {
    if (activation) gradient = activation_gradient(*activation, saved, std::move(gradient));
    Tensors gradients = rule(gradient);
    gradients.resize(4);
    if (wants_bias) {
      const auto others = axes_but(gradient, normalize_axis(channel_axis, gradient.rank()));
      gradients[2] = reduce(ReduceOp::kSum, gradient, others, false);
    }
    gradients[3] = std::move(gradient);
    return gradients;
  });
}

Tensor transposed(const Tensor& x) { return swap_axes(x, -1, -2); }

Tensor as_rows(const Tensor& x) {
  return reshape(x, {element_count({x.shape().begin(), x.shape().end() - 1}), x.dim(-1)});
}

// transposed(a) times b, laid out row-major or as a transpose.
Tensor inner_products(const Tensor& a, const Tensor& b, bool is_transposed) {
  return is_transposed ? transposed(matmul(transposed(b), a)) : matmul(transposed(a), b);
}

Tensors layer_norm_gradients(const Tensor& x, const Tensor& scale, float epsilon, Tensor gradient) {
  Tensor normalized = x - mean(x, {-1});
  const Tensor deviation = map(MapOp::kSqrt, mean(map(MapOp::kSquare, normalized), {-1}) + epsilon);
  normalized = std::move(normalized) / deviation;
  Tensors gradients(3);
  gradients[2] = sum_to(gradient, {x.dim(-1)});
  if (scale.defined()) {
    gradients[1] = sum_to(gradient * normalized, scale.shape());
    gradient = gradient * scale;
  }
  const Tensor along = mean(gradient * normalized, {-1}) * -1;
  const Tensor shift = mean(gradient, {-1});
  gradients[0] =
      (map(MapOp::kMultiplyAdd, std::move(normalized), along, std::move(gradient)) - shift) /
      deviation;
  return gradients;
}

}  // namespace

Tensor tracked_matmul(const Tensor& a, const Tensor& b, Epilogue epilogue) {
  const bool is_transposed = b.strides()[b.rank() - 2] < b.strides().back();
  const Precision precision = precision_of_product(a, b);
  const Tensor left = rounded_once(a, precision);
  const Tensor right = rounded_once(b, precision);
  const auto rule = [saved = Operands(a, b, left, right), is_transposed,
                     precision](const Tensor& exact) {
    const Tensor gradient = rounded_once(exact, precision);
    Tensors gradients(2);
    if (saved.for_x.defined()) gradients[0] = matmul(gradient, transposed(saved.for_x));
    if (saved.for_weight.defined()) {
      // One weight for a whole batch takes one product, which also sums over the batch.
      gradients[1] =
          saved.weight_shape.size() == 2
              ? inner_products(as_rows(saved.for_weight), as_rows(gradient), is_transposed)
              : inner_products(saved.for_weight, gradient, is_transposed);
    }
    return gradients;
  };
  const auto multiply = [&](Epilogue plain) { return matmul(left, right, std::move(plain)); };
  return record_product(a, b, std::move(epilogue), -1, multiply, rule);
}

Tensor tracked_conv(const Tensor& x, const Tensor& weight, const Window& window, int64_t groups,
                    Epilogue epilogue) {
  // Arranged once, for the product and for the weight's gradient.
  const Tensor image = is_tracked(weight) ? channels_last(x) : x;
  const Precision precision = precision_of_conv(product_type("conv", x, weight), weight.shape());
  const Tensor rounded = rounded_once(image, precision);
  const auto rule = [saved = Operands(image, weight, rounded, detach(weight)), window, groups,
                     precision](const Tensor& exact) {
    const Tensor gradient = rounded_once(exact, precision);
    Tensors gradients(2);
    if (saved.for_weight.defined()) {
      gradients[1] =
          conv_grad_weight(saved.for_weight, gradient, window, groups, saved.weight_shape);
    }
    if (saved.for_x.defined()) {
      gradients[0] = conv_grad_input(gradient, saved.for_x, window, groups, saved.x_shape);
    }
    return gradients;
  };
  const auto multiply = [&](Epilogue plain) {
    return conv(rounded, detach(weight), window, groups, std::move(plain));
  };
  return record_product(image, weight, std::move(epilogue), 1, multiply, rule);
}

Tensor tracked_conv_grad_input(const Tensor& x, const Tensor& weight, const Window& window,
                               int64_t groups, const Shape& shape) {
  const auto rule = [saved = Operands(x, weight), window, groups](const Tensor& gradient) {
    Tensors gradients(2);
    if (saved.for_x.defined()) gradients[0] = conv(gradient, saved.for_x, window, groups);
    if (saved.for_weight.defined()) {
      gradients[1] =
          conv_grad_weight(gradient, saved.for_weight, window, groups, saved.weight_shape);
    }
    return gradients;
  };
  return with_gradient(conv_grad_input(detach(x), detach(weight), window, groups, shape),
                       {x, weight}, rule);
}

Tensor tracked_pool(const Tensor& x, const Pooling& pooling, Tensor* indices) {
  Tensor positions;
  const bool has_positions = pooling.op == PoolOp::kMax || indices != nullptr;
  Tensor result = pool(detach(x), pooling, has_positions ? &positions : nullptr);
  if (indices != nullptr) *indices = positions;
  return with_gradient(std::move(result), {x},
                       [positions, pooling, shape = x.shape()](const Tensor& gradient) {
                         return Tensors{pool_grad(gradient, positions, pooling, shape)};
                       });
}

Tensor tracked_softmax(const Tensor& x, int64_t axis) {
  const Tensor result = softmax(detach(x), axis);
  return with_gradient(result, {x}, [result, axis](Tensor gradient) {
    Tensor weighted = std::move(gradient) * result;
    const Tensor total = reduce(ReduceOp::kSum, weighted, {axis}) * -1;
    return Tensors{map(MapOp::kMultiplyAdd, result, total, std::move(weighted))};
  });
}

Tensor tracked_layer_norm(const Tensor& x, const Tensor& scale, const Tensor& bias, float epsilon) {
  const auto rule = [saved = detach(x), factors = detach(scale), epsilon](Tensor gradient) {
    const DType working = compute_type(saved.dtype());
    return layer_norm_gradients(cast(saved, working),
                                factors.defined() ? cast(factors, working) : factors, epsilon,
                                cast(std::move(gradient), working));
  };
  return with_gradient(layer_norm(detach(x), detach(scale), detach(bias), epsilon),
                       {x, scale, bias}, rule);
}

}  // namespace wring
