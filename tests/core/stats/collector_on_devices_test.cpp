#include "core/stats/tensor_stats.h"
#include "tests/support/tensors.h"

namespace wring {
namespace {

class Collector : public test::DeviceTest {};
WRING_TEST_ON_DEVICES(Collector);

// More batches than a GPU's collector holds back, against records of one batch each.
TEST_P(Collector, HoldingResultsBackChangesNothing) {
  const StatsRequest request{.sample_extremes = true, .channel_axis = 1};
  for (const int64_t later_channels : {3, 4}) {
    test::RandomTensors random(1, host());
    StatsCollector collector(request, device());
    TensorStats expected;
    for (int batch = 0; batch < 150; ++batch) {
      const int64_t samples = random.between(1, 3);
      const Tensor x = random.view<float>({samples, batch < 100 ? 3 : later_channels, 5});
      const Tensor valid = cast(random.view<int8_t>({samples, 1, 5}, 0, 3), DType::kBool);
      StatsCollector single(request, host());
      for (StatsCollector* each : {&collector, &single}) {
        batch % 2 == 0 ? each->add(x, samples) : each->add(x, samples, valid);
      }
      expected.merge(single.finish());
    }
    EXPECT_EQ(expected.channels_varied, later_channels != 3);
    EXPECT_TRUE(collector.finish() == expected);
  }
}

}  // namespace
}  // namespace wring
