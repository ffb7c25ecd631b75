#pragma once

#include <vector>

#include "core/graph/row_rounding.h"

// The arithmetic of a RowRounding, shared by the executor and by what writes a table.
namespace wring {

// Levels are magnitudes an eighth of an octave apart, over all of float32's range. Level 0 is zero.
inline constexpr int64_t kLevelCount = 2033;
// The nearest level to each of the float32 `values`, as int64.
Tensor nearest_levels(const Tensor& values);
float magnitude_of_level(int64_t level);

// Codes run from minus this to this.
int64_t greatest_code(int64_t bits);
// The scale that gives the greatest code to each of `magnitudes`; positive even for zero.
Tensor scale_for(Tensor magnitudes, int64_t bits);

// What each code of a dictionary stands for: the magnitudes, then their negatives.
Tensor signed_dictionary(const RowRounding& rounding);

struct CodedRows {
  Tensor codes;   // float32 holding whole numbers
  Tensor scales;  // one a row, with the row's axes kept, or a scalar; undefined with a dictionary
};

// A row's codes depend on no other row. Threads may share a coder.
class RowCoder {
 public:
  explicit RowCoder(RowRounding rounding);

  CodedRows encode(const Tensor& rows) const;
  Tensor decode(CodedRows rows) const;  // float32

 private:
  RowRounding rounding_;
  Tensor entry_of_level_;
  Tensor signed_dictionary_;
};

}  // namespace wring
