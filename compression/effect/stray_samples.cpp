#include "compression/effect/stray_samples.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// What comes more often is part of the data, and the model must serve it.
constexpr size_t kSamplesForEachStray = 64;
constexpr size_t kFewestToCompare = 8;
// The least ratio of the smallest stray's peak to the next sample's, and to the median one's.
constexpr double kStrayGap = 4;
constexpr double kStrayReach = 16;

// The batch's first sample, and then for each input, the peak of each sample, or nothing.
Tensors peaks_in(const Batch& batch) {
  Tensors peaks{Tensor::scalar(batch.first_sample)};
  for (const auto& [name, x] : batch.inputs) {
    Tensor& own = peaks.emplace_back();
    if (!is_floating(x.dtype()) || x.rank() == 0 || x.dim(0) != batch.rows || x.size() == 0)
      continue;
    const Tensor values = slice(x, 0, 0, batch.samples);
    // A sum is sure to show NaN.
    own = cast(reduce(ReduceOp::kAbsMax, values, axes_but(x, 0)), DType::kFloat64) +
          cast(reduce(ReduceOp::kSum, cast(values, compute_type(x.dtype())), axes_but(x, 0)),
               DType::kFloat64) *
              0;
  }
  return peaks;
}

using Peak = std::pair<double, int64_t>;  // and its sample

std::vector<Peak> strays_among(std::vector<Peak> peaks) {
  if (peaks.size() < kFewestToCompare) return {};
  std::ranges::sort(peaks, std::greater());
  const double median = peaks[peaks.size() / 2].first;
  const auto stands_apart = [&](size_t count) {
    const double least = peaks[count - 1].first;
    return least >= kStrayGap * peaks[count].first && least >= kStrayReach * median;
  };
  size_t count = median > 0 ? std::max<size_t>(peaks.size() / kSamplesForEachStray, 1) : 0;
  while (count > 0 && !stands_apart(count)) --count;
  peaks.resize(count);
  return peaks;
}

}  // namespace

OddSamples find_odd_samples(const Dataset& data, Worker& worker) {
  if (data.read_labels(0).contains("image_geometry"))
    return {};  // pixels are bounded, and slow to decode
  std::map<size_t, std::vector<Peak>> by_input;
  OddSamples odd;
  for (const Tensors& batch :
       worker.map("looking for stray values", data.batch_count(),
                  [&](int64_t at, Worker&) { return peaks_in(data.read(at)); })) {
    for (size_t input = 1; input < batch.size(); ++input) {
      if (!batch[input].defined()) continue;
      auto sample = batch[0].item<int64_t>();
      for (const double peak : batch[input].to_vector<double>()) {
        if (std::isfinite(peak)) {
          by_input[input].emplace_back(peak, sample);
        } else {
          odd.not_finite.insert(sample);
        }
        ++sample;
      }
    }
  }
  for (auto& [input, peaks] : by_input) {
    for (const Peak& peak : strays_among(std::move(peaks))) odd.strays.insert(peak.second);
  }
  for (std::set<int64_t>* some : {&odd.strays, &odd.not_finite}) {
    if (std::ssize(*some) * 4 > data.sample_count()) some->clear();
  }
  return odd;
}

}  // namespace wring
