#include "compression/language/forecast/pace.h"

#include <cmath>
#include <functional>
#include <numeric>

#include "core/base/stopwatch.h"
#include "core/graph/packed/packed_format.h"
#include "core/tensor/device.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/pack/block_solver.h"
#include "worker/comm/team.h"
#include "worker/pass/seating.h"

namespace wring {
namespace {

// A job also touches fresh memory, waits for other threads and makes kernels.
constexpr double kJobOverItsParts = 1.2;

// The first run makes kernels and touches memory, and does not count.
double seconds_each(int64_t count, const std::function<void()>& work) {
  constexpr double kSecondsOfTiming = 0.1;
  work();
  const Stopwatch clock;
  int64_t runs = 0;
  for (; runs == 0 || clock.seconds() < kSecondsOfTiming; ++runs) work();
  return clock.seconds() / static_cast<double>(runs * count);
}

Tensor varied_matrix(int64_t rows, int64_t columns) {
  const Tensor numbers = cast(iota(rows * columns), DType::kFloat32);
  return reshape(map(MapOp::kSin, numbers * 0.77), {rows, columns});
}

double seconds_of_product(Precision precision) {
  constexpr int64_t kRows = 512;
  constexpr int64_t kSide = 1024;
  const Tensor rows = cast(varied_matrix(kRows, kSide), operand_type(precision));
  const Tensor weights =
      swap_axes(cast(varied_matrix(kSide, kSide), operand_type(precision)), 0, 1);
  return seconds_each(kRows * kSide * kSide, [&] { multiply(rows, weights, precision); });
}

double seconds_of_element() {
  const Tensor values = varied_matrix(1024, 2048);
  return seconds_each(values.size(), [&] { map(MapOp::kSquare, values); });
}

double seconds_of_rounding(const PackedFormat& format) {
  const Tensor weights = varied_matrix(kOutputsAtOnce * 2, kLongestBlock);
  const Tensor curvature = matmul(swap_axes(weights, 0, 1), weights);
  assign(diagonal_of_strip(curvature), diagonal_of_strip(curvature) * 2);
  const StripFactor factor = factor_in_strips(curvature, format.scheme);
  return seconds_each(weights.size(),
                      [&] { format.pack(solve_blocks(weights, factor, {}, format.scheme).coded); });
}

}  // namespace

double seconds_for(const Forecast& work, const Pass& pass) {
  std::vector<double> by_thread(pass.threads);
  pass.team.barrier();
  side_by_side(pass.threads, pass.threads, [&](int64_t thread) {
    set_cpu_threads(1);
    double& seconds = by_thread[thread];
    seconds = work.products * seconds_of_product(pass.precision) +
              work.exact_products * seconds_of_product(Precision::kFloat32) +
              work.elements * seconds_of_element();
    for (const auto& [format, weights] : work.roundings) {
      seconds += weights * seconds_of_rounding(*format);
    }
  });
  auto milliseconds =
      static_cast<int64_t>(1000 * std::reduce(by_thread.begin(), by_thread.end()) / pass.threads);
  pass.team.max({&milliseconds, 1});
  return static_cast<double>(milliseconds) / 1000 * kJobOverItsParts;
}

}  // namespace wring
