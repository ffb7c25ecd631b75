#include "core/runtime/late_weights.h"

#include <gmock/gmock.h>

#include "core/tensor/counters.h"
#include "core/tensor/layout.h"
#include "tests/core/runtime/models.h"

namespace wring::test_models {
namespace {

// Its weights are decoded at the start, as exporters write them.
Model with_coded_weights() {
  Model model = parse(R"((float[64, 256] x, float[256, 256] w_codes, float[256, 256] w_half,
                          float[256, 256] w_plain) => (float[64, 256] y) {
    scale = Constant<value = float {0.01}>()
    first = DequantizeLinear(w_codes, scale)
    wide = Cast<to = 1>(w_half)
    second = Transpose(wide)
    a = MatMul(x, first)
    b = MatMul(a, second)
    y = MatMul(b, w_plain)
  })");
  NamedTensors& constants = model.graph.constants;
  constants["w_codes"] = cast(constants["w_codes"] * 100.0, DType::kInt8);
  constants["w_half"] = cast(constants["w_half"], DType::kFloat16);
  return model;
}

TEST(LateWeights, AreDecodedJustBeforeTheirLayers) {
  Model model = with_coded_weights();
  EXPECT_THAT(evaluate_all_but_weights(model, {}),
              testing::UnorderedElementsAre("first", "wide", "second"));
  EXPECT_THAT(computed_tensors(model),
              testing::ElementsAre("first", "a", "wide", "second", "b", "y"));
}

TEST(LateWeights, LeaveNoCopiesAndChangeNoResult) {
  const Model model = with_coded_weights();
  const NamedTensors inputs = random_inputs(model);
  const auto packed_by = [&](const Executor& executor) {
    const int64_t before = layer_counters.packed_weights;
    executor.run(inputs);
    return layer_counters.packed_weights - before;
  };
  const Executor per_use(model, host(), {}, WeightCopies::kPerUse);
  const Executor kept(model, host());
  packed_by(per_use);
  const int64_t each_time = packed_by(per_use);
  EXPECT_EQ(packed_by(kept), each_time);
  EXPECT_EQ(packed_by(kept), 0);
  EXPECT_TRUE(agree(per_use.run(inputs), kept.run(inputs), 0));
}

}  // namespace
}  // namespace wring::test_models
