#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/graph/row_rounding.h"

// Goes through a table's rows a few at a time, so that no copy of it is ever held.
namespace wring {

struct RowRange {
  int64_t first;
  int64_t count;
};

// Divides a table into pieces of work of a few megabytes, whose codes and scales fill whole pages.
std::vector<RowRange> pieces_of(const Tensor& table);

// What must be known of all of a table before any row can be rounded.
class TableSurvey {
 public:
  // What `rows` add to the survey, in a form that ranks can exchange.
  static Tensors of_rows(const Tensor& table, RowRange rows, bool for_dictionary);
  // In the order of the rows.
  void add(const Tensors& more);

  std::optional<int64_t> first_non_finite_row() const { return non_finite_row_; }
  float greatest_magnitude() const { return greatest_; }
  // Zero, and the 127 greatest levels that values take once they are clipped to `threshold`.
  std::vector<float> dictionary(float threshold) const;

 private:
  std::optional<int64_t> non_finite_row_;
  float greatest_ = 0;
  Tensor has_level_;
};

// Gives `store` the row-major, packed codes of `rows`, in order and in parts, with float32 scales
// if each row has its own.
void encode_rows(
    const Tensor& table, const TableQuantizer& rounding, RowRange rows,
    const std::function<void(int64_t first_row, const Tensor& codes, const Tensor& scales)>& store);

}  // namespace wring
