#include "worker/padding.h"

#include <algorithm>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

bool is_fixed(const AxisHints& hints, const Shape& shape, size_t axis) {
  return hints.axes.size() == shape.size() && hints.axes[axis].size >= 0;
}

bool share_symbol(const AxisHints& hints, const Shape& shape, size_t first, size_t second) {
  return hints.axes.size() == shape.size() && !hints.axes[first].symbol.empty() &&
         hints.axes[first].symbol == hints.axes[second].symbol;
}

bool all_true(const Tensor& flags) {
  const Tensor dense = row_major(flags);
  return std::ranges::all_of(dense.values<bool>(), std::identity());
}

// Bool [rows]: whether each is one of the first `samples`.
Tensor real_rows(int64_t rows, int64_t samples) {
  return map(MapOp::kLess, iota(rows), Tensor::scalar(samples));
}

// `matrix` [rows, length] with each row `run` times over.
Tensor repeat_rows(const Tensor& matrix, int64_t run) {
  const int64_t rows = matrix.dim(0);
  const int64_t length = matrix.dim(1);
  return reshape(broadcast_to(unsqueeze(matrix, 1), {rows, run, length}), {rows * run, length});
}

// `matrix` [rows, length], with its two axes at the given places among `rank`.
Tensor place(const Tensor& matrix, size_t rank, size_t row_axis, size_t position_axis) {
  Shape shape(rank, 1);
  shape[row_axis] = matrix.dim(0);
  shape[position_axis] = matrix.dim(1);
  return reshape(row_axis < position_axis ? matrix : swap_axes(matrix, 0, 1), shape);
}

// For a tensor whose first axis holds the rows of `mask`, and whose `candidates` are as long.
Tensor place_after_rows(const Tensor& mask, const Shape& shape,
                        const std::vector<size_t>& candidates, bool may_be_scores) {
  const size_t rank = shape.size();
  const auto is_candidate = [&](size_t axis) { return std::ranges::count(candidates, axis) > 0; };
  if (may_be_scores && is_candidate(rank - 2) && is_candidate(rank - 1)) {
    return map(MapOp::kAnd, place(mask, rank, 0, rank - 2), place(mask, rank, 0, rank - 1));
  }
  return place(mask, rank, 0, candidates.front());
}

}  // namespace

AxisHints axis_hints(const Model& model, const std::string& tensor) {
  AxisHints hints;
  if (const auto type = model.types.find(tensor); type != model.types.end() && type->second.shape) {
    hints.axes = *type->second.shape;
  }
  for (const std::string& input : model.graph.inputs) {
    const Shape shape = known_shape(model, input).value_or(Shape{});
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      (axis == 0 ? hints.batch_varies : hints.length_varies) |= shape[axis] < 0;
    }
  }
  return hints;
}

Padding::Padding(const Batch& batch) : rows_(batch.rows), samples_(batch.samples) {
  if (!batch.mask.defined() || all_true(batch.mask)) return;
  Shape shape = {rows_};
  std::copy_if(batch.mask.shape().begin() + 1, batch.mask.shape().end(), std::back_inserter(shape),
               [](int64_t size) { return size != 1; });
  mask_ = map(MapOp::kAnd, reshape(batch.mask, shape),
              along_axis(real_rows(rows_, samples_), 0, std::ssize(shape)));
}

Tensor Padding::valid(const Shape& shape, const AxisHints& hints) const {
  if (shape.empty() || element_count(shape) == 0) return {};
  if (mask_.defined() && mask_.rank() > 1) {
    Tensor found = mask_.rank() == 2 ? valid_tokens(shape, hints) : valid_region(shape);
    if (found.defined()) return found;
  }
  return valid_rows(shape, hints);
}

Tensor Padding::valid_tokens(const Shape& shape, const AxisHints& hints) const {
  const size_t rank = shape.size();
  const int64_t length = mask_.dim(1);
  const auto may_vary = [&](size_t axis) {
    return !hints.length_varies || !is_fixed(hints, shape, axis);
  };
  std::vector<size_t> later_axes;
  for (size_t axis = 1; axis < rank; ++axis) {
    if (shape[axis] == length && may_vary(axis)) later_axes.push_back(axis);
  }
  const std::optional<SampleAxis> samples = find_samples(shape, hints);
  const bool rows_first = samples && samples->axis == 0 && samples->run == 1;

  if (rows_first && !later_axes.empty()) {
    const bool may_be_scores = rank > 3 || (rank == 3 && share_symbol(hints, shape, 1, 2));
    return place_after_rows(mask_, shape, later_axes, may_be_scores);
  }
  if (samples && samples->axis > 0 && shape[0] == length && may_vary(0)) {
    return place(mask_, rank, samples->axis, 0);
  }
  if (shape[0] == rows_ * length && may_vary(0)) {
    return along_axis(reshape(mask_, {-1}), 0, std::ssize(shape));
  }
  if (later_axes.empty()) return {};
  if (shape[0] % rows_ == 0) {
    return place_after_rows(repeat_rows(mask_, shape[0] / rows_), shape, later_axes, rank > 2);
  }
  if (shape[0] != 1) return {};
  const Tensor used = cast(reduce(ReduceOp::kMax, cast(mask_, DType::kInt64), {0}), DType::kBool);
  return place_after_rows(used, shape, later_axes, rank > 3);
}

Tensor Padding::valid_region(const Shape& shape) const {
  const std::span region = std::span(mask_.shape()).subspan(1);
  const auto found = std::search(shape.begin() + 1, shape.end(), region.begin(), region.end());
  if (shape[0] != rows_ || found == shape.end()) return {};
  Shape placed(shape.size(), 1);
  placed[0] = rows_;
  std::ranges::copy(region, placed.begin() + (found - shape.begin()));
  return reshape(mask_, placed);
}

Tensor Padding::valid_rows(const Shape& shape, const AxisHints& hints) const {
  const bool masks_samples = mask_.defined() && mask_.rank() == 1;
  if (!masks_samples && rows_ == samples_) return {};
  const std::optional<SampleAxis> samples = find_samples(shape, hints);
  if (!samples) return {};
  const Tensor rows = unsqueeze(masks_samples ? mask_ : real_rows(rows_, samples_), 1);
  return along_axis(reshape(repeat_rows(rows, samples->run), {-1}),
                    static_cast<int64_t>(samples->axis), std::ssize(shape));
}

std::optional<Padding::SampleAxis> Padding::find_samples(const Shape& shape,
                                                         const AxisHints& hints) const {
  const auto may_hold_rows = [&](size_t axis) {
    return !hints.batch_varies || !is_fixed(hints, shape, axis);
  };
  // The last of several axes holds features, even if there are as many of them as rows.
  for (size_t axis = 0; axis < shape.size() && (axis == 0 || axis + 1 < shape.size()); ++axis) {
    if (shape[axis] == rows_ && may_hold_rows(axis)) return SampleAxis{axis, 1};
  }
  if (shape.empty() || shape[0] % rows_ != 0 || !may_hold_rows(0)) return std::nullopt;
  return SampleAxis{0, shape[0] / rows_};
}

Tensor Padding::without_repeats(const Tensor& x, const AxisHints& hints) const {
  const auto samples = rows_ == samples_ ? std::nullopt : find_samples(x.shape(), hints);
  if (!samples) return x;
  return slice(x, static_cast<int64_t>(samples->axis), 0, samples_ * samples->run);
}

Padding Padding::without_repeats() const {
  Padding rest = *this;
  rest.rows_ = samples_;
  if (mask_.defined()) rest.mask_ = slice(mask_, 0, 0, samples_);
  return rest;
}

}  // namespace wring
