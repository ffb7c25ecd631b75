#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

namespace wring {

// What a model's types say of one tensor's axes. It settles which axis is which when sizes
// coincide.
struct AxisHints {
  std::vector<Dimension> axes;  // empty if unknown
  bool batch_varies = false;    // then an axis of fixed size does not hold the samples
  bool length_varies = false;   // then an axis of fixed size does not hold the positions
};

AxisHints axis_hints(const Model& model, const std::string& tensor);

// Finds a batch's padding (masked positions, and rows that repeat a sample) in tensors computed
// from it, by their shapes. With B rows and a mask of T positions, it knows, in this order:
//
//   [B, H, T, T]                    attention scores, padded on both axes
//   [B, T, ...]  [T, ..., B, ...]   tokens
//   [B * T, ...]                    flattened tokens
//   [B, H, T, D]  [B, H, D, T]      heads, and [B, C, T] for speech
//   [B * H, T, ...]                 heads merged with the batch; also with T last, or twice
//   [1, T, ...]                     shared by the rows, so padding where all of them are
//
// A mask with more axes, such as an image's, is matched as a run of axes after the samples. In any
// other tensor, such as a pooled [B, C], only the repeated rows are padding.
class Padding {
 public:
  explicit Padding(const Batch& batch);

  // Bool, false at padding, which broadcasts to `shape`; undefined if there is no padding in it.
  Tensor valid(const Shape& shape, const AxisHints& hints = {}) const;

  // A view of `x` that leaves out the repeated rows.
  Tensor without_repeats(const Tensor& x, const AxisHints& hints = {}) const;
  // The padding that is left in such views.
  Padding without_repeats() const;

 private:
  // An axis that holds the rows in order, `run` entries for each.
  struct SampleAxis {
    size_t axis;
    int64_t run;
  };
  std::optional<SampleAxis> find_samples(const Shape& shape, const AxisHints& hints) const;
  Tensor valid_tokens(const Shape& shape, const AxisHints& hints) const;
  Tensor valid_region(const Shape& shape) const;
  Tensor valid_rows(const Shape& shape, const AxisHints& hints) const;

  int64_t rows_;
  int64_t samples_;
  Tensor mask_;  // [rows, positions...], false in repeated rows; undefined if nothing is masked
};

}  // namespace wring
