#include "quant/pack/block_solver.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>

#include "core/graph/packed/packed_format.h"
#include "core/tensor/finite.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/pack/codebook_rounding.h"
#include "tests/support/devices.h"

namespace wring {
namespace {

constexpr int64_t kPackedColumns = 512;

Tensor normal_matrix(int64_t rows, int64_t columns, uint32_t seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(rows * columns);
  for (float& value : values) value = normal(engine);
  return reshape(Tensor::of(values), {rows, columns});
}

// Its inputs are correlated, and of unlike sizes.
Reconstruction problem_with(const Tensor& weights) {
  static const Tensor kGram = [] {
    const Tensor x = matmul(normal_matrix(64, 64, 1), normal_matrix(64, kPackedColumns, 2)) *
                     map(MapOp::kExp, normal_matrix(1, kPackedColumns, 3) * 0.5);
    return unsqueeze(matmul(swap_axes(x, 0, 1), x), 0);
  }();
  const Node node{.op = "Gemm", .attributes = {{"transB", int64_t{1}}}};
  const LayerMoments moments{
      .rows = 100000, .gram = kGram, .inputs = full({1, 1, kPackedColumns}, 0, DType::kFloat32)};
  return {{node, weights}, moments, 0, weights.dim(0), {}};
}

double output_error(const Reconstruction& problem, const Tensor& rounded) {
  const Tensor miss = rounded - problem.weights();
  return reduce(ReduceOp::kSum, matmul(miss, problem.curvature()) * miss, {0, 1, 2}).item<double>();
}

void expect_storable(const PackedFormat& format, const BlockCodes& coded) {
  const Tensor weights = weights_of(format.scheme, coded);
  EXPECT_TRUE(is_finite(weights));
  const BlockCodes again = format.unpack(format.pack(coded));
  EXPECT_TRUE(again.codes.to_vector<uint8_t>() == coded.codes.to_vector<uint8_t>());
  EXPECT_TRUE(again.multiples.to_vector<float>() == coded.multiples.to_vector<float>());
  EXPECT_TRUE(weights_of(format.scheme, again).to_vector<float>() == weights.to_vector<float>());
}

TEST(BlockSolver, BeatsTheNearestWithWhatCanBeStored) {
  const Tensor weights = normal_matrix(33, kPackedColumns, 4) * 0.05;
  const Reconstruction problem = problem_with(weights);
  for (const PackedFormat& format : packed_formats()) {
    SCOPED_TRACE(format.name);
    const BlockCodes nearest = round_blocks(weights, format.scheme).coded;
    const BlockCodes solved = solve_blocks(problem, format.scheme).coded;
    expect_storable(format, nearest);
    expect_storable(format, solved);
    EXPECT_LT(output_error(problem, weights_of(format.scheme, solved)),
              output_error(problem, weights_of(format.scheme, nearest)) / 2);
  }
}

class DeviceSolver : public test::DeviceTest {};
WRING_TEST_ON_DEVICES(DeviceSolver);

// Other sums round some weights the other way, so only the error is alike.
TEST_P(DeviceSolver, FactorsAndRoundsAsTheHostDoes) {
  const Tensor weights = normal_matrix(20, kPackedColumns, 4) * 0.05;
  const Reconstruction problem = problem_with(weights);
  const Tensor curvature = to_device(squeeze(problem.curvature(), 0), device());
  for (const PackedFormat& format : packed_formats()) {
    if (format.scheme.codebook != nullptr && format.name != "iq3_xxs") continue;  // they are slow
    SCOPED_TRACE(format.name);
    const BlockScheme& scheme = format.scheme;
    const auto [coded, error, energy] =
        solve_blocks(weights, factor_in_strips(curvature, scheme), {}, scheme);
    expect_storable(format, coded);
    const Tensor miss = weights_of(scheme, coded) - weights;
    EXPECT_NEAR(error / reduce(ReduceOp::kSum, miss * miss, {0, 1}).item<double>(), 1, 1e-3);
    const Tensor on_host = weights_of(scheme, solve_blocks(problem, scheme).coded);
    EXPECT_NEAR(output_error(problem, weights_of(scheme, coded)) / output_error(problem, on_host),
                1, 0.1);
    EXPECT_NEAR(
        round_blocks(weights, scheme, {}, device()).error / round_blocks(weights, scheme).error, 1,
        1e-3);
  }
}

TEST(BlockSolver, ExtremeRowsStayFiniteAndLeaveOthersAlone) {
  const Tensor sizes = Tensor::of(std::vector<float>{0.05F, 0, 1e-40F, 1e-20F, 1e-6F, 1e8F, 1e30F});
  const Tensor weights = normal_matrix(sizes.size(), kPackedColumns, 5) * unsqueeze(sizes, 1);
  for (const PackedFormat& format : packed_formats()) {
    SCOPED_TRACE(format.name);
    const auto row = [&](const BlockCodes& coded, int64_t at) {
      return slice(weights_of(format.scheme, coded), 0, at, 1).to_vector<float>();
    };
    const BlockCodes nearest = round_blocks(weights, format.scheme).coded;
    for (const BlockCodes& coded :
         {nearest, solve_blocks(problem_with(weights), format.scheme).coded}) {
      expect_storable(format, coded);
      EXPECT_TRUE(row(coded, 1) == std::vector<float>(kPackedColumns, 0));
    }
    if (format.scheme.shared && format.scheme.shared->rows > 1) continue;
    EXPECT_TRUE(row(nearest, 0) ==
                row(round_blocks(slice(weights, 0, 0, 1), format.scheme).coded, 0));
  }
}

// As codebook_rounding.h defines it.
double error_of_levels(const GroupProblem& problem, size_t lane, const std::vector<float>& levels) {
  double total = 0;
  for (size_t k = 0; k < levels.size(); ++k) {
    double miss = problem.targets[k][lane] - levels[k];
    for (size_t j = k + 1; j < levels.size(); ++j) {
      miss += problem.coupling[k * levels.size() + j] * (problem.targets[j][lane] - levels[j]);
    }
    total += problem.importance[k] * miss * miss;
  }
  return total;
}

TEST(CodebookRounding, NoEntryIsBetterWithTheSameSigns) {
  for (const Codebook* codebook : {&iq2_xxs_codebook(), &iq2_s_codebook(), &iq3_s_codebook()}) {
    const int length = codebook->length();
    GroupProblem problem{std::vector<Lanes>(length),
                         map(MapOp::kExp, normal_matrix(1, length, 6)).to_vector<float>(),
                         (normal_matrix(length, length, 7) * 0.4).to_vector<float>()};
    for (int k = 0; k < length; ++k) {
      const Tensor column = normal_matrix(1, kOutputsAtOnce, 8 + k) * codebook->magnitudes().back();
      std::ranges::copy((column * 0.5).to_vector<float>(), problem.targets[k].begin());
    }
    Lanes scales;
    Lanes bounds;
    scales.fill(1);
    bounds.fill(std::numeric_limits<float>::infinity());
    std::vector<Lanes> levels(length);
    const Lanes errors =
        round_to_codebook(problem, HalvedCodebook(*codebook), scales, bounds, levels.data());
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      double least = std::numeric_limits<double>::infinity();
      std::vector<float> tried(length);
      for (int entry = 0; entry < codebook->size(); ++entry) {
        for (int k = 0; k < length; ++k) {
          const float magnitude = codebook->magnitudes()[codebook->codes_of(entry)[k] / 2];
          tried[k] = std::copysign(magnitude, levels[k][lane]);
        }
        least = std::min(least, error_of_levels(problem, lane, tried));
      }
      EXPECT_NEAR(errors[lane], least, 1e-3 * least) << codebook->size() << " entries";
    }
  }
}

}  // namespace
}  // namespace wring
