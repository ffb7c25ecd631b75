#include "quant/tables/embedding_codes.h"

#include <algorithm>
#include <cmath>

#include "core/graph/number_formats/logarithmic.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kValuesInPiece = int64_t{1} << 20;
constexpr int64_t kRowsThatFillPages = 4096;
constexpr int64_t kValuesInBlock = int64_t{1} << 16;  // they stay in a core's cache
constexpr size_t kDictionaryEntries = 128;

int64_t rows_holding(int64_t values, const Tensor& table) {
  return std::max<int64_t>(values / std::max<int64_t>(table.size() / table.dim(0), 1), 1);
}

std::vector<RowRange> divide(RowRange rows, int64_t most) {
  std::vector<RowRange> parts;
  for (int64_t done = 0; done < rows.count; done += most) {
    parts.push_back({rows.first + done, std::min(most, rows.count - done)});
  }
  return parts;
}

std::vector<RowRange> blocks_of(const Tensor& table, RowRange rows) {
  return divide(rows, rows_holding(kValuesInBlock, table));
}

Tensor float_rows(const Tensor& table, RowRange rows) {
  return row_major(cast(slice(table, 0, rows.first, rows.count), DType::kFloat32));
}

int64_t find_non_finite_row(const Tensor& block) {
  const std::span<const float> values = block.values<float>();
  const auto found = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
  return (found - values.begin()) / (block.size() / block.dim(0));
}

}  // namespace

std::vector<RowRange> pieces_of(const Tensor& table) {
  const int64_t pages =
      std::max<int64_t>(rows_holding(kValuesInPiece, table) / kRowsThatFillPages, 1);
  return divide({0, table.dim(0)}, pages * kRowsThatFillPages);
}

Tensors TableSurvey::of_rows(const Tensor& table, RowRange rows, bool for_dictionary) {
  float greatest = 0;
  int64_t non_finite_row = -1;
  std::vector<uint8_t> has_level(for_dictionary ? kLevelCount : 0);
  for (const RowRange part : blocks_of(table, rows)) {
    const Tensor block = float_rows(table, part);
    const auto magnitude = reduce(ReduceOp::kAbsMax, block, all_axes(block)).item<float>();
    if (!std::isfinite(magnitude)) {
      non_finite_row = part.first + find_non_finite_row(block);
      break;
    }
    greatest = std::max(greatest, magnitude);
    if (!for_dictionary) continue;
    const Tensor levels = nearest_levels(block);
    for (const int64_t level : levels.values<int64_t>()) has_level[level] = 1;
  }
  return {Tensor::scalar(greatest), Tensor::scalar(non_finite_row), Tensor::of(has_level)};
}

void TableSurvey::add(const Tensors& more) {
  greatest_ = std::max(greatest_, more[0].item<float>());
  if (const auto row = more[1].item<int64_t>(); row >= 0 && !non_finite_row_) non_finite_row_ = row;
  has_level_ = has_level_.defined() ? map(MapOp::kMax, has_level_, more[2]) : more[2];
}

std::vector<float> TableSurvey::dictionary(float threshold) const {
  const auto top = nearest_levels(Tensor::scalar(std::min(threshold, greatest_))).item<int64_t>();
  std::vector<float> entries;
  for (int64_t level = top; level > 0 && entries.size() + 1 < kDictionaryEntries; --level) {
    if (level == top || has_level_.values<uint8_t>()[level] != 0) {
      entries.push_back(magnitude_of_level(level));
    }
  }
  entries.push_back(0);
  std::ranges::reverse(entries);
  return entries;
}

void encode_rows(const Tensor& table, const TableQuantizer& rounding, RowRange rows,
                 const std::function<void(int64_t, const Tensor&, const Tensor&)>& store) {
  const NumberFormat& format = rounding.format;
  for (const RowRange part : blocks_of(table, rows)) {
    const Tensor values = float_rows(table, part);
    const Grids grids = rounding.grids(values);
    store(part.first, row_major(format.pack(format.encode(values, grids))),
          rounding.has_row_scales() ? row_major(grids.scale) : Tensor());
  }
}

}  // namespace wring
