#include "core/graph/pieces.h"

#include <gtest/gtest.h>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/graph/quantizer.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

struct GridLayout {
  Shape shape;
  int64_t axis;
  int64_t block;
};

// Most are larger than a piece, and end in a part of a block.
TEST(Pieces, GiveWhatSpreadGridsGiveAndStaySmall) {
  for (const auto& [shape, axis, block] : std::vector<GridLayout>{{{75, 9000}, 0, 32},
                                                                  {{9000, 75}, -1, 16},
                                                                  {{700, 40, 3, 5}, 1, 16},
                                                                  {{64, 9000}, 0, 64},
                                                                  {{600, 900}, 1, 0},
                                                                  {{600, 900}, 0, 0},
                                                                  {{5, 3}, 0, 16}}) {
    Shape turned = shape;
    std::swap(turned[0], turned[1]);
    for (const Tensor& x : {random_uniform(shape, 1), swap_axes(random_uniform(turned, 1), 0, 1)}) {
      Shape grid = block == 0 ? Shape{x.dim(axis)} : shape;
      if (block > 0) grid[normalize_axis(axis, x.rank())] = divide_up(x.dim(axis), block);
      const Grids grids{random_uniform(grid, 2), random_uniform(grid, 3)};
      int64_t largest = 0;
      const Tensor result = over_grids(x, grids, axis, block, DType::kFloat16,
                                       [&](const Tensor& values, const Grids& own) {
                                         largest = std::max(largest, values.byte_count());
                                         return values * own.scale + own.zero_point;
                                       });
      const Tensor expected = x * spread_over(x, grids.scale, axis, block) +
                              spread_over(x, grids.zero_point, axis, block);
      EXPECT_TRUE(result.to_vector<float>() == cast(expected, DType::kFloat16).to_vector<float>())
          << to_string(shape);
      EXPECT_LE(largest, 1 << 20);
    }
  }
}

TEST(Pieces, RefuseGridsThatDoNotFit) {
  const auto unchanged = [](Tensor values, const Grids& /*grids*/) { return values; };
  EXPECT_THROW(over_grids(random_uniform({40, 3}, 1), {random_uniform({2, 3}, 2)}, 0, 16,
                          DType::kFloat32, unchanged),
               InputError);
}

}  // namespace
}  // namespace wring
