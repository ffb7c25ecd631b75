#include "distill/top_tokens.h"

#include <gtest/gtest.h>

#include "tests/support/finite_differences.h"

namespace wring {
namespace {

TEST(TopTokens, TheDivergenceHasTheGradientOfItsValues) {
  const TopTokens teacher{Tensor::of<int32_t>({1, 2, 2}, {4, 1, 0, 2}),
                          Tensor::of<float>({1, 2, 3}, {0.7F, 0.1F, 0.2F, 0.5F, 0.5F, 0})};
  test::expect_finite_differences(
      [&](Tensors& inputs) { return Tensors{divergence_from(teacher, inputs[0])}; },
      {test::spaced({1, 2, 6}, 1)});
}

TEST(TopTokens, ACertainStudentHasAFiniteDivergenceAndIsPulledBack) {
  const TopTokens teacher{Tensor::of<int32_t>({1, 1, 1}, {0}),
                          Tensor::of<float>({1, 1, 2}, {0.75F, 0.25F})};
  const Tensor logits = track(Tensor::of<float>({1, 1, 3}, {30, 0, 0}));
  const Tensor divergence = divergence_from(teacher, logits);
  EXPECT_NEAR(divergence.item<float>(), 0.75 * std::log(0.75) + 0.25 * (30 + std::log(0.125)),
              1e-4);
  const auto slopes = test::gradients_of(divergence, {logits})[0].to_vector<float>();
  EXPECT_NEAR(slopes[0], 0.25, 1e-5);
  EXPECT_NEAR(slopes[1], -0.125, 1e-5);
}

}  // namespace
}  // namespace wring
