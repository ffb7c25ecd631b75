// What the backward pass promises beyond slopes: stated estimators, order, memory and layout.
#include "core/tensor/autodiff.h"

#include <gmock/gmock.h>

#include "core/base/error.h"
#include "core/tensor/counters.h"
#include "core/tensor/layers.h"
#include "tests/support/finite_differences.h"
#include "tests/support/tensors.h"

namespace wring::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;
using Floats = std::vector<float>;

class Autodiff : public DeviceTest {
 protected:
  static Tensor leaf(const Floats& values) {
    return track(to_device(Tensor::of(values), device()));
  }
  static Tensor leaf(const Shape& shape, uint64_t seed) {
    return track(to_device(spaced(shape, seed), device()));
  }
  static Floats slopes(const Tensor& y, const Tensor& x) {
    return gradients_of(total(y), {x})[0].to_vector<float>();
  }
};
WRING_TEST_ON_DEVICES(Autodiff);

// With scale 0.5 and zero point 1, these round to the codes -2, 0, 2, 3 and 5.
const Floats kAroundTheRange = {-1.4F, -0.6F, 0.4F, 1.2F, 2.0F};
constexpr MapScalars kCodes = {0, 3};

TEST_P(Autodiff, FakeQuantizationPassesStraightThroughInsideTheRange) {
  const Tensor x = leaf(kAroundTheRange);
  const Tensor y = map(MapOp::kFakeQuantize, x, Tensor::scalar(0.5F), Tensor::scalar(1.0F), kCodes);
  EXPECT_THAT(slopes(y * 3, x), ElementsAre(0, 3, 3, 3, 0));
}

TEST_P(Autodiff, FakeQuantizationLearnsItsStepAndZeroPoint) {
  const Tensors leaves = {leaf(kAroundTheRange), leaf(Floats(5, 0.5F)), leaf(Floats(5, 1))};
  const Tensors gradients =
      gradients_of(total(map_list(MapOp::kFakeQuantize, leaves, kCodes)), leaves);
  // The rounding error in steps inside the range, and the clamped number of steps outside it.
  EXPECT_THAT(gradients[1].to_vector<float>(),
              Pointwise(FloatNear(1e-6F), Floats{-1, 0.2F, 0.2F, -0.4F, 2}));
  EXPECT_THAT(gradients[2].to_vector<float>(), ElementsAre(-0.5F, 0, 0, 0, -0.5F));

  const Tensor shared = leaf(Floats{0.5F});
  const Tensor y = map(MapOp::kFakeQuantize, leaves[0], shared, Tensor::scalar(1.0F), kCodes);
  EXPECT_NEAR(slopes(y, shared)[0], 1, 1e-6);
}

TEST_P(Autodiff, QuantizeThenDequantizeHasTheGradientOfFakeQuantization) {
  const Tensors leaves = {leaf(kAroundTheRange), leaf(Floats(5, 0.5F)), leaf(Floats(5, 1))};
  const Tensor codes = map_list(MapOp::kQuantize, leaves, kCodes);
  const Tensors apart =
      gradients_of(total(map(MapOp::kDequantize, codes, leaves[1], leaves[2])), leaves);
  const Tensors fused = gradients_of(total(map_list(MapOp::kFakeQuantize, leaves, kCodes)), leaves);
  for (size_t i = 0; i < leaves.size(); ++i) {
    EXPECT_THAT(apart[i].to_vector<float>(),
                Pointwise(FloatNear(1e-6F), fused[i].to_vector<float>()));
  }
}

TEST_P(Autodiff, KinksHaveStatedSlopes) {
  const Tensor x = leaf(Floats{0, 4, 4});
  const Tensor four = Tensor::scalar(4.0F);
  EXPECT_THAT(slopes(map(MapOp::kRelu, x), x), ElementsAre(0, 1, 1));
  EXPECT_THAT(slopes(map(MapOp::kSqrt, x), x), ElementsAre(0, 0.25F, 0.25F));
  EXPECT_THAT(slopes(map(MapOp::kPow, x, Tensor::scalar(0.5F)), x), ElementsAre(0, 0.25F, 0.25F));
  EXPECT_THAT(slopes(map(MapOp::kMax, x, four), x), ElementsAre(0, 1, 1));
  EXPECT_THAT(slopes(map(MapOp::kMin, four, x), x), ElementsAre(1, 0, 0));
  EXPECT_THAT(slopes(reduce(ReduceOp::kMax, x, {0}), x), ElementsAre(0, 0.5F, 0.5F));
}

TEST_P(Autodiff, StepsTestsAndIntegersAreNotTracked) {
  const Tensor x = leaf(Floats{1, 2});
  EXPECT_FALSE(any_tracked({map(MapOp::kRound, x), map(MapOp::kLess, x, x), cast(x, DType::kInt32),
                            reduce(ReduceOp::kArgMax, x, {0}), detach(x) * 2}));
  EXPECT_THROW(assign(Tensor::empty({2}, DType::kFloat32), x), Error);
}

TEST_P(Autodiff, RefusesOnlyAGradientThatIsNeeded) {
  const Tensor x = leaf(Floats{0, 1});
  const Tensor codes = with_refused_gradient(cast(x, DType::kInt64), "no way back");
  const Tensor mask = cast(map(MapOp::kEqual, codes, codes), DType::kFloat32);
  EXPECT_THAT(slopes(take(x, codes, 0) * mask, x), ElementsAre(1, 1));
  const Tensor again = cast(reshape(codes + codes, {2, 1}), DType::kFloat32);
  EXPECT_THAT([&] { slopes(x + again, x); }, testing::ThrowsMessage<InputError>("no way back"));
}

TEST_P(Autodiff, DeliversEachLeafOnceAndAsSoonAsItIsWhole) {
  const Tensors leaves = {leaf(Floats{2}), leaf(Floats{3}), leaf(Floats{4})};
  std::vector<std::string> events;
  const Tensor early = with_gradient(detach(leaves[0]), {leaves[0]}, [&](const Tensor& gradient) {
    events.emplace_back("rule");
    return Tensors{gradient};
  });
  const Tensor loss = early * leaves[1];
  backward(loss, leaves, [&](size_t index, const Tensor& gradient) {
    events.push_back(std::to_string(index) + ": " +
                     (gradient.defined() ? std::to_string(gradient.item<int64_t>()) : "none"));
  });
  EXPECT_THAT(events, ElementsAre("2: none", "1: 2", "rule", "0: 3"));
  EXPECT_THROW(gradients_of(loss, leaves), Error);
}

TEST_P(Autodiff, ReleasesSavedValuesOnTheWayBack) {
  const Tensors leaves = {leaf({8}, 1), leaf({8}, 2)};
  const Tensor early = map(MapOp::kTanh, leaves[0]);
  Tensor late = map(MapOp::kTanh, map(MapOp::kTanh, early) + leaves[1]);
  const std::weak_ptr<Storage> saved = late.storage();
  const Tensor loss = total(late);
  late = {};
  EXPECT_FALSE(saved.expired());
  std::vector<int64_t> early_owners;
  backward(loss, leaves, [&](size_t, const Tensor&) {
    EXPECT_TRUE(saved.expired());
    early_owners.push_back(early.storage().use_count());
  });
  EXPECT_THAT(early_owners, ElementsAre(2, 1));
}

TEST_P(Autodiff, SavesNothingThatItDoesNotNeed) {
  const Tensor constant = detach(leaf({1, 1, 1, 1}, 2));
  Tensor x = leaf({1, 1, 2, 2}, 1) * 2;
  const std::weak_ptr<Storage> storage = x.storage();
  x = map(MapOp::kAffine, std::move(x) * constant + constant, {2, 1});
  EXPECT_EQ(x.storage(), storage.lock()) << "the arithmetic should have been in place";
  x = conv(x, constant, {{1, 1}, {1, 1}, {0, 0}, {0, 0}}, 1);
  EXPECT_TRUE(is_tracked(x));
  EXPECT_TRUE(storage.expired());
}

TEST(AutodiffOnHost, LongChainsNeedNoDeepStack) {
  constexpr int kLength = 100'000;
  const Tensor x = track(Tensor::scalar(1.0F));
  const auto chain = [&] {
    Tensor y = x;
    for (int link = 0; link < kLength; ++link) {
      y = with_gradient(detach(y), {y}, [](const Tensor& gradient) { return Tensors{gradient}; });
    }
    return y;
  };
  EXPECT_TRUE(is_tracked(chain()));  // and freed unused
  EXPECT_EQ(gradients_of(chain(), {x})[0].item<float>(), 1);
}

TEST(AutodiffOnHost, ConvolutionsNeedNoLayoutCopyNewPlanOrUnwantedGradient) {
  const Window same = {{1, 1}, {1, 1}, {1, 1}, {1, 1}};
  const Tensors weights = {track(spaced({8, 3, 3, 3}, 1)), track(spaced({8, 1, 3, 3}, 2))};
  const Tensor images = channels_last(spaced({2, 3, 6, 6}, 3));
  const auto step = [&] {
    Tensor y = conv(images, weights[0], same, 1, {.activation = Activation{MapOp::kRelu}});
    y = pool(y, {PoolOp::kMax, {3, 3}, same});
    y = conv(y, weights[1], same, 8, {.residual = y}) * spaced({8, 1, 1}, 4);
    return gradients_of(total(mean(y, {2, 3})), weights);
  };
  step();
  const int64_t plans = layer_counters.plans;
  const int64_t copies = layer_counters.layout_copies;
  const int64_t packings = layer_counters.packed_weights;
  for (const Tensor& gradient : step()) EXPECT_TRUE(gradient.is_row_major());
  EXPECT_EQ(layer_counters.plans, plans);
  EXPECT_EQ(layer_counters.layout_copies, copies);
  EXPECT_EQ(layer_counters.packed_weights, packings + 3) << "the images need no gradient";
}

}  // namespace
}  // namespace wring::test
