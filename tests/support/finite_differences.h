#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::test {

// Evenly spaced values between the bounds, jittered and shuffled. They are far enough from each
// other, and from the middle, that a small step crosses no tie or kink.
inline Tensor spaced(const Shape& shape, uint64_t seed, double lowest = -1, double highest = 1) {
  const int64_t count = element_count(shape);
  const double gap = (highest - lowest) / static_cast<double>(count + count % 2);
  std::mt19937_64 engine(seed);
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    const double place = static_cast<double>(i) + 0.3 + static_cast<double>(engine() % 400) / 1000;
    values[i] = static_cast<float>(lowest + gap * place);
    std::swap(values[i], values[engine() % (i + 1)]);
  }
  return Tensor::of(shape, values);
}

inline Tensor total(const Tensor& x) { return reduce(ReduceOp::kSum, x, all_axes(x), false); }

inline Tensors gradients_of(const Tensor& loss, const Tensors& leaves) {
  Tensors gradients(leaves.size());
  backward(loss, leaves,
           [&](size_t leaf, Tensor gradient) { gradients[leaf] = std::move(gradient); });
  return gradients;
}

// May move from its inputs.
using Differentiable = std::function<Tensors(Tensors&)>;

// A fixed weighted sum of all floating outputs. The function gets copies that it may overwrite.
inline Tensor weighted_loss(const Differentiable& function, const Tensors& inputs) {
  Tensors copies;
  for (const Tensor& input : inputs) copies.push_back(map(MapOp::kCopy, input));
  Tensor loss = Tensor::scalar(0.0);
  uint64_t seed = 0;
  for (Tensor& output : function(copies)) {
    if (!is_floating(output.dtype())) continue;
    const Tensor weights = cast(random_uniform(output.shape(), ++seed) + 0.5, DType::kFloat64);
    loss = loss + total(cast(std::move(output), DType::kFloat64) * weights);
  }
  return loss;
}

inline std::vector<double> central_differences(const Differentiable& function, Tensors inputs,
                                               size_t index) {
  constexpr float kStep = 1.0F / 1024;
  const Tensor original = inputs[index];
  std::vector<double> slopes;
  for (int64_t element = 0; element < original.size(); ++element) {
    const auto loss_at = [&](float shift) {
      std::vector<float> values = original.to_vector<float>();
      values[element] += shift;
      inputs[index] = to_device(Tensor::of(original.shape(), values), original.device());
      return weighted_loss(function, inputs).item<double>();
    };
    slopes.push_back((loss_at(kStep) - loss_at(-kStep)) / (2 * kStep));
  }
  return slopes;
}

inline void expect_slopes(const Tensor& gradient, const Tensor& input,
                          const std::vector<double>& expected) {
  ASSERT_TRUE(gradient.defined());
  ASSERT_EQ(gradient.shape(), input.shape());
  EXPECT_EQ(gradient.dtype(), input.dtype());
  EXPECT_EQ(&gradient.device(), &input.device());
  EXPECT_GT(std::abs(std::ranges::max(expected, {}, [](double x) { return std::abs(x); })), 0.02)
      << "the slopes are too small to tell from the tolerance";
  const std::vector<double> actual = gradient.to_vector<double>();
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_NEAR(actual[i], expected[i], 2e-3 * (1 + std::abs(expected[i]))) << "element " << i;
  }
}

// Checks the gradient of each float32 input, tracked alone and together with the others.
inline void expect_finite_differences(const Differentiable& function, const Tensors& inputs) {
  Tensors leaves;
  for (const Tensor& input : inputs) leaves.push_back(track(input));
  const Tensors together = gradients_of(weighted_loss(function, leaves), leaves);
  for (size_t index = 0; index < inputs.size(); ++index) {
    SCOPED_TRACE("input " + std::to_string(index));
    const std::vector<double> expected = central_differences(function, inputs, index);
    expect_slopes(together[index], inputs[index], expected);
    Tensors mixed = inputs;
    mixed[index] = leaves[index];
    expect_slopes(gradients_of(weighted_loss(function, mixed), {leaves[index]})[0], inputs[index],
                  expected);
  }
}

}  // namespace wring::test
