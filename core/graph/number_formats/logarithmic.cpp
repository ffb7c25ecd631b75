#include "core/graph/number_formats/logarithmic.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr double kLevelsInOctave = 8;
// Level 1 is then the least normal float, and the last level is the greatest that is finite.
constexpr int64_t kLevelOfOne = 1009;

Tensor nearest_entries(const std::vector<float>& magnitudes) {
  std::vector<float> entries;
  size_t entry = 0;
  for (int64_t level = 0; level < kLevelCount; ++level) {
    const float magnitude = magnitude_of_level(level);
    while (entry + 1 < magnitudes.size() &&
           magnitudes[entry + 1] - magnitude < magnitude - magnitudes[entry]) {
      ++entry;
    }
    entries.push_back(static_cast<float>(entry));
  }
  return Tensor::of(entries);
}

class LogarithmicCoding final : public Coding {
 public:
  LogarithmicCoding(const std::vector<float>& magnitudes, const std::vector<float>& codebook)
      : entry_of_level_(nearest_entries(magnitudes)), codebook_(Tensor::of(codebook)) {}

  Grids span(const NumberFormat& /*format*/, const Tensor& /*low*/, const Tensor& /*high*/,
             int /*clipping*/) const override {
    return {};
  }
  int clippings() const override { return 0; }

  Tensor encode(const NumberFormat& /*format*/, Tensor values, Grids /*grids*/) const override {
    const Tensor is_negative =
        cast(map(MapOp::kLess, values, Tensor::scalar(0.0F)), DType::kFloat32);
    return take(entry_of_level_, nearest_levels(values), 0) +
           is_negative * (static_cast<double>(codebook_.size()) / 2);
  }

  Tensor decode(const NumberFormat& /*format*/, Tensor codes, Grids /*grids*/) const override {
    return take(codebook_, cast(std::move(codes), DType::kInt64), 0);
  }

  DType packed_type(const NumberFormat& /*format*/) const override { return DType::kUInt8; }

 private:
  Tensor entry_of_level_;
  Tensor codebook_;
};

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

NumberFormat logarithmic_format(const std::vector<float>& magnitudes) {
  std::vector<float> codebook = magnitudes;
  for (const float magnitude : magnitudes) codebook.push_back(0 - magnitude);
  return {.coding = std::make_shared<const LogarithmicCoding>(magnitudes, codebook),
          .codes = {0, std::ssize(codebook) - 1},
          .codebook = codebook,
          .has_scales = false,
          .block = NumberFormat::kWholeTensor};
}

}  // namespace wring
