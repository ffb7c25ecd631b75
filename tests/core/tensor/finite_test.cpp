#include "core/tensor/finite.h"

#include <cmath>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "tests/support/devices.h"

namespace wring {
namespace {

class Finite : public test::DeviceTest {};
WRING_TEST_ON_DEVICES(Finite);

TEST_P(Finite, OneBadValueIsFoundInAnyTypeAndView) {
  for (const DType type : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16}) {
    for (const float last : {-60000.0F, HUGE_VALF, -HUGE_VALF, NAN}) {
      const Tensor all = cast(Tensor::of({2, 3}, std::vector<float>{0, 1, -2, 3, 4, last}), type);
      const Tensor x = to_device(all, device());
      x.freeze();
      EXPECT_TRUE(is_finite(slice(x, 0, 0, 1)));
      EXPECT_TRUE(is_finite(slice(x, 1, 0, 2)));
      for (const Tensor& view : {x, swap_axes(x, 0, 1), slice(x, 0, 1, 1), slice(x, 1, 1, 2)}) {
        EXPECT_EQ(is_finite(view), std::isfinite(last)) << name_of(type) << " " << last;
      }
    }
  }
}

TEST(RememberedFiniteness, AnAnswerThatWasGivenServesATurnedView) {
  const Tensor x = full({2, 3}, 1, DType::kBFloat16);
  x.freeze();
  remember_is_finite(x, false);
  EXPECT_FALSE(is_finite(swap_axes(x, 0, 1)));
}

}  // namespace
}  // namespace wring
