#include "core/runtime/row_coder.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr double kLevelsInOctave = 8;
// Level 1 is then the least normal float, and the last level is the greatest that is finite.
constexpr int64_t kLevelOfOne = 1009;

Tensor nearest_entries(const std::vector<float>& dictionary) {
  std::vector<float> entries;
  size_t entry = 0;
  for (int64_t level = 0; level < kLevelCount; ++level) {
    const float magnitude = magnitude_of_level(level);
    while (entry + 1 < dictionary.size() &&
           dictionary[entry + 1] - magnitude < magnitude - dictionary[entry]) {
      ++entry;
    }
    entries.push_back(static_cast<float>(entry));
  }
  return Tensor::of(entries);
}

}  // namespace

Tensor nearest_levels(const Tensor& values) {
  Tensor levels = map(MapOp::kAffine, map(MapOp::kLog, map(MapOp::kAbs, values)),
                      {kLevelsInOctave / std::numbers::ln2, kLevelOfOne});
  levels = map(MapOp::kClamp, map(MapOp::kRound, std::move(levels)), {0, kLevelCount - 1});
  return cast(std::move(levels), DType::kInt64);
}

float magnitude_of_level(int64_t level) {
  if (level == 0) return 0;
  return static_cast<float>(std::exp2(static_cast<double>(level - kLevelOfOne) / kLevelsInOctave));
}

int64_t greatest_code(int64_t bits) { return (int64_t{1} << (bits - 1)) - 1; }

Tensor scale_for(Tensor magnitudes, int64_t bits) {
  return map(MapOp::kMax,
             std::move(magnitudes) / Tensor::scalar(static_cast<float>(greatest_code(bits))),
             Tensor::scalar(std::numeric_limits<float>::min()));
}

Tensor signed_dictionary(const RowRounding& rounding) {
  std::vector<float> values = rounding.dictionary;
  for (const float magnitude : rounding.dictionary) values.push_back(0 - magnitude);
  return Tensor::of(values);
}

RowCoder::RowCoder(RowRounding rounding) : rounding_(std::move(rounding)) {
  if (rounding_.dictionary.empty()) return;
  entry_of_level_ = nearest_entries(rounding_.dictionary);
  signed_dictionary_ = signed_dictionary(rounding_);
}

CodedRows RowCoder::encode(const Tensor& rows) const {
  const Tensor values = cast(rows, DType::kFloat32);
  const Tensor zero = Tensor::scalar(0.0F);
  if (!rounding_.dictionary.empty()) {
    // The dictionary ends at the threshold, so nothing needs clipping.
    const Tensor is_negative = cast(map(MapOp::kLess, values, zero), DType::kFloat32);
    return {take(entry_of_level_, nearest_levels(values), 0) +
            is_negative * static_cast<double>(rounding_.dictionary.size())};
  }
  Tensor scales = Tensor::scalar(rounding_.scale);
  if (rounding_.has_row_scales()) {
    std::vector<int64_t> axes = all_axes(values);
    axes.erase(axes.begin(), axes.end() - std::min(rounding_.row_rank, values.rank()));
    scales = scale_for(
        map(MapOp::kClamp, reduce(ReduceOp::kAbsMax, values, axes), {0, rounding_.threshold}),
        rounding_.bits);
  }
  const auto limit = static_cast<double>(greatest_code(rounding_.bits));
  return {map(MapOp::kQuantize, values, scales, zero, {-limit, limit}), scales};
}

Tensor RowCoder::decode(CodedRows rows) const {
  if (rows.scales.defined()) return std::move(rows.codes) * std::move(rows.scales);
  return take(signed_dictionary_, cast(std::move(rows.codes), DType::kInt64), 0);
}

}  // namespace wring
