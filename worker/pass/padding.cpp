#include "worker/pass/padding.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/data/padding_masks.h"
#include "core/runtime/executor.h"
#include "core/runtime/padding/marks.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// [rows]
Tensor marks_of_rows(const Batch& batch) {
  std::vector<float> levels(batch.samples, kRealMark);
  levels.resize(batch.rows, kRepeatMark);
  return Tensor::of(levels);
}

Tensor marks_of_flags(const Tensor& is_real) {
  return map(MapOp::kSelect, is_real, Tensor::scalar(kRealMark), Tensor::scalar(kMaskedMark));
}

// [rows, positions...], without axes of size 1 among those.
Tensor marks_of_mask(const Tensor& mask, const Tensor& rows) {
  const Tensor marks = marks_of_flags(without_unit_axes(mask));
  return rows.defined() ? least_marks(marks, along_axis(rows, 0, marks.rank())) : marks;
}

// Marks that change along the positions alone.
Tensor marks_to_try(const Shape& mask) {
  Shape shape = mask;
  shape[0] = 1;
  std::vector<float> levels(element_count(shape), kMaskedMark);
  std::fill_n(levels.begin(), (levels.size() + 1) / 2, kRealMark);
  return Tensor::of(shape, levels);
}

// The first axis along which whole slices are repeats, and the places of the other slices.
std::optional<std::pair<int64_t, std::vector<int64_t>>> find_samples(const Tensor& marks) {
  for (int64_t axis = 0; marks.defined() && axis < marks.rank(); ++axis) {
    const auto levels = pooled_marks(marks, axes_but(marks, axis)).to_vector<float>();
    std::vector<int64_t> kept;
    for (int64_t place = 0; place < std::ssize(levels); ++place) {
      if (levels[place] != kRepeatMark) kept.push_back(place);
    }
    if (!kept.empty() && kept.size() < levels.size()) return std::pair(axis, kept);
  }
  return std::nullopt;
}

// A result for each sample counts if its sample does, from whichever position it was read.
Tensor with_every_sample(const Tensor& marks, const Shape& shape, const Tensor& mask) {
  if (!mask.defined() || !has_masked(marks) || shape.empty() || shape[0] != mask.dim(0) ||
      marks.size() != marks.dim(0)) {
    return marks;
  }
  const Tensor levels = marks_of_mask(mask, {});
  return placed_marks(reshape(pooled_marks(levels, axes_but(levels, 0)), {-1}), 1, marks.rank());
}

Tensor valid_by_shape(const Tensor& mask, const Shape& positions) {
  if (!mask.defined() || positions.empty()) return {};
  const Tensor marks = marks_of_mask(mask, {});
  const int64_t rank = std::ssize(positions);
  if (positions[0] != marks.dim(0)) return {};
  if (const std::vector<int64_t> axes = axes_that_fit(marks.shape(), positions); !axes.empty()) {
    return valid_elements(placed_marks(marks, axes.front(), rank));
  }
  return valid_elements(
      along_axis(reshape(pooled_marks(marks, axes_but(marks, 0)), {-1}), 0, rank));
}

}  // namespace

PaddingFinder::Placings PaddingFinder::find_placings(const Batch& batch) const {
  Placings placings;
  for (const auto& [name, value] : batch.inputs) {
    const auto entry = batch.input_masks.find(name);
    const bool is_listed = entry != batch.input_masks.end();
    if (value.rank() == 0 || value.dim(0) != batch.rows) continue;
    if (!is_listed && !batch.input_masks.empty()) continue;
    Placing& placing = placings[name];
    const Tensor& mask = is_listed ? entry->second : batch.mask;
    if (!mask.defined()) continue;
    placing.mask = marks_of_mask(mask, marks_of_rows(batch));
    placing.axes = axes_that_fit(placing.mask.shape(), value.shape());
    if (placing.mask.rank() == 1) placing.axes = {1};

    const Shape declared = known_shape(model_, name).value_or(Shape(value.rank(), -1));
    const auto is_fixed = [&](int64_t axis) { return declared[axis] >= 0; };
    if (placing.axes.size() > 1 && !std::ranges::all_of(placing.axes, is_fixed)) {
      std::erase_if(placing.axes, is_fixed);
    }
  }
  return placings;
}

PaddingTrace PaddingFinder::trace(const Batch& batch) const {
  PaddingTrace trace;
  if (batch.rows == batch.samples && !batch.mask.defined()) return trace;
  const Tensor rows = marks_of_rows(batch);
  if (batch.mask.defined()) trace.mask = marks_of_mask(batch.mask, rows);
  const Placings placings = find_placings(batch);
  const auto is_masked = [](const auto& entry) { return has_masked(entry.second.mask); };
  if (batch.rows == batch.samples && !has_masked(trace.mask) &&
      std::ranges::none_of(placings, is_masked)) {
    return trace;
  }

  const Axes axes = choose_axes(placings, batch.inputs);
  for (const auto& [name, placing] : placings) {
    const int64_t rank = batch.inputs.at(name).rank();
    trace.inputs[name] = axes.contains(name) ? placed_marks(placing.mask, axes.at(name), rank)
                                             : placed_marks(rows, 1, rank);
  }
  trace.is_loose = trace.mask.defined() && axes.empty();
  return trace;
}

PaddingFinder::Axes PaddingFinder::choose_axes(const Placings& placings,
                                               const NamedTensors& inputs) const {
  std::string shapes;
  for (const auto& [name, value] : inputs) shapes += to_string(value.shape());
  for (const auto& [name, placing] : placings) {
    shapes += fmt::format("{}{}", placing.mask.shape(), placing.axes);
  }
  const std::scoped_lock lock(mutex_);
  if (!chosen_.contains(shapes)) chosen_.emplace(shapes, try_axes(placings, inputs));
  return chosen_.at(shapes);
}

// Takes for each input the axis that raises the fewest doubts, and among equals the first. The runs
// are on inputs of ones, so that the choice does not depend on which batch a rank meets first.
PaddingFinder::Axes PaddingFinder::try_axes(const Placings& placings,
                                            const NamedTensors& inputs) const {
  Axes chosen;
  // A cache's many inputs differ only by the digits in their names, and are tried together.
  std::map<std::string, std::vector<std::string>> unsure;
  for (const auto& [name, placing] : placings) {
    if (placing.axes.size() == 1) chosen[name] = placing.axes[0];
    if (placing.axes.size() < 2) continue;
    std::string kind = name;
    if (inputs.at(name).rank() > 3)
      std::erase_if(kind, [](char c) { return c >= '0' && c <= '9'; });
    unsure[kind + fmt::to_string(placing.axes)].push_back(name);
  }
  if (unsure.empty()) return chosen;

  NamedTensors ones;
  for (const auto& [name, value] : inputs) ones[name] = full(value.shape(), 1, value.dtype());
  const Executor executor(model_, host(), {}, WeightCopies::kPerUse);
  const auto count_doubts = [&] {
    PaddingTrace trace;
    for (const auto& [name, placing] : placings) {
      const int64_t rank = ones.at(name).rank();
      trace.inputs[name] = chosen.contains(name) ? placed_marks(marks_to_try(placing.mask.shape()),
                                                                chosen.at(name), rank)
                                                 : full(Shape(rank, 1), kRealMark, DType::kFloat32);
    }
    try {
      executor.run(ones, trace);
    } catch (const InputError& error) {
      log_debug(fmt::format("the search for the padded axis stopped early: {}", error.what()));
    }
    return trace.doubts;
  };
  for (const auto& [kind, names] : unsure) {
    std::map<int64_t, int64_t> by_doubts;
    for (const int64_t axis : placings.at(names[0]).axes) {
      for (const std::string& name : names) chosen[name] = axis;
      by_doubts.try_emplace(count_doubts(), axis);
    }
    for (const std::string& name : names) chosen[name] = by_doubts.begin()->second;
  }
  return chosen;
}

Tensor mask_of_samples(const Batch& batch) {
  return batch.mask.defined() ? slice(batch.mask, 0, 0, batch.samples) : Tensor();
}

CountedTensor without_repeats(const MarkedTensor& x, const Batch& batch) {
  auto [value, marks] = x;
  if (const auto samples = batch.rows > batch.samples ? find_samples(marks) : std::nullopt) {
    const auto& [axis, kept] = *samples;
    const int64_t count = std::ssize(kept);
    value = kept.back() + 1 == count ? slice(value, axis, 0, count)
                                     : take(value, Tensor::of(kept), axis);
    marks = take(marks, Tensor::of(kept), axis);
  } else if (batch.rows > batch.samples && value.rank() > 0 && value.dim(0) == batch.rows) {
    // The graph took the rows apart and put them together again.
    value = slice(value, 0, 0, batch.samples);
    if (marks.defined() && marks.dim(0) > 1) marks = slice(marks, 0, 0, batch.samples);
  }
  return {value, valid_elements(with_every_sample(marks, value.shape(), mask_of_samples(batch)))};
}

Tensor valid_positions(const CountedTensor& output, const Tensor& mask, const Shape& positions) {
  const int64_t count = element_count(positions);
  if (count == 0) return {};
  if (!output.value.defined()) return valid_by_shape(mask, positions);
  const Shape& shape = output.value.shape();
  const Tensor marks = output.valid.defined() ? marks_of_flags(output.valid) : Tensor();
  const auto within = [](int64_t size, int64_t whole) { return size == whole || size == 1; };
  if (std::ranges::equal(positions, shape, within)) {
    return valid_elements(fitted_marks(marks, positions));
  }
  if (count == output.value.size()) return valid_elements(reshaped_marks(marks, shape, positions));
  // Classes are on an axis that is not padded, unless they are positions, as an answer's start is.
  for (const bool may_be_padded : {false, true}) {
    for (int64_t axis = std::ssize(shape) - 1; axis > 0; --axis) {
      if (count * shape[axis] != output.value.size()) continue;
      if (!may_be_padded && marks.defined() && marks.dim(axis) > 1) continue;
      Shape pooled = shape;
      pooled[axis] = 1;
      return valid_elements(reshaped_marks(pooled_marks(marks, {axis}), pooled, positions));
    }
  }
  return valid_by_shape(mask, positions);
}

std::string token_input(const Model& model) {
  for (const std::string& name : model.graph.inputs) {
    if (name == "position_ids") continue;
    const InputSpec input{name, model.types.at(name).dtype, known_shape(model, name)};
    if (!is_floating(input.dtype) && input.dtype != DType::kBool && !is_padding_mask(input)) {
      return name;
    }
  }
  return "";
}

}  // namespace wring
