// Resize: one axis at a time, each output a weighted sum of a few inputs that a table names.
#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/allowance.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

struct ResizedAxis {
  int64_t axis = 0;
  int64_t input_size = 0;
  int64_t output_size = 0;
  float scale = 1;
  // The part of the input that tf_crop_and_resize reads, as fractions of it.
  float crop_start = 0;
  float crop_end = 1;

  bool is_unchanged() const {
    return scale == 1 && input_size == output_size && crop_start == 0 && crop_end == 1;
  }
  float exact_output_size() const { return scale * static_cast<float>(input_size); }
};

std::vector<float> floats_or_none(const Tensor& x) {
  return x.defined() ? x.to_vector<float>() : std::vector<float>();
}

int64_t checked_size(float size, int64_t axis) {
  if (!(size >= 0 && size < 0x1p31F)) throw InputError("axis {} cannot have size {}", axis, size);
  return static_cast<int64_t>(size);
}

// Converts an interpolated result, which for integers is rounded and saturated.
Tensor round_to(Tensor y, DType dtype) {
  if (is_floating(dtype)) return cast(std::move(y), dtype);
  y = map(MapOp::kRound, std::move(y));
  if (size_of(dtype) < sizeof(int64_t)) {
    y = map(MapOp::kClamp, std::move(y), bounds_of(range_of(dtype)));
  }
  return cast(std::move(y), dtype);
}

class Resize {
 public:
  explicit Resize(NodeReader& node)
      : mode_(node.choice("mode", {"nearest", "linear", "cubic"})),
        transform_(node.choice("coordinate_transformation_mode",
                               {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                "align_corners", "asymmetric", "tf_crop_and_resize"})),
        rounding_(node.choice("nearest_mode",
                              {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
        aspect_(node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"})),
        axes_(node.get<Shape>("axes", {})),
        cubic_coefficient_(node.get("cubic_coeff_a", -0.75F)),
        outside_value_(node.get("extrapolation_value", 0.0F)),
        excludes_outside_(node.flag("exclude_outside", false)),
        antialias_(node.flag("antialias", false)) {
    if (antialias_ && mode_ == "nearest") node.refuse("antialias", "needs mode linear or cubic");
  }

  Tensors operator()(Tensors& inputs) const {
    std::vector<ResizedAxis> axes = resized_axes(inputs);
    std::erase_if(axes, [](const ResizedAxis& axis) { return axis.is_unchanged(); });
    // Shrinking comes first, and outer axes, whose rows are long, get the most data.
    std::ranges::sort(axes, {},
                      [](const ResizedAxis& axis) { return std::pair(axis.scale, -axis.axis); });
    const DType dtype = inputs[0].dtype();
    Tensor y = std::move(inputs[0]);
    const bool converts = mode_ != "nearest";
    const bool fits_float = size_of(dtype) < sizeof(float) || dtype == DType::kFloat32;
    if (converts) y = cast(std::move(y), fits_float ? DType::kFloat32 : DType::kFloat64);
    for (const ResizedAxis& axis : axes) {
      y = mode_ == "nearest" ? take_nearest(y, axis) : interpolate(y, axis);
    }
    for (const ResizedAxis& axis : axes) {
      if (crops()) y = fill_outside(std::move(y), axis);
    }
    return single(converts ? round_to(std::move(y), dtype) : std::move(y));
  }

 private:
  bool crops() const { return transform_ == "tf_crop_and_resize"; }

  std::vector<ResizedAxis> resized_axes(const Tensors& inputs) const {
    const Tensor& x = inputs[0];
    std::vector<ResizedAxis> axes;
    for (const int64_t axis : axes_.empty() ? all_axes(x) : axes_) {
      const int64_t index = normalize_axis(axis, x.rank());
      if (std::ranges::count(axes, index, &ResizedAxis::axis) > 0) {
        throw InputError("attribute 'axes' names axis {} twice", index);
      }
      axes.push_back({index, x.dim(axis)});
    }
    const std::vector<float> scales = floats_or_none(optional_input(inputs, 2));
    const Tensor sizes = optional_input(inputs, 3);
    const size_t size_count = sizes.defined() ? sizes.size() : 0;
    if (std::min(scales.size(), size_count) != 0 || scales.size() + size_count != axes.size()) {
      throw InputError("give either scales or sizes, with {} values", axes.size());
    }
    if (size_count == 0) {
      apply_scales(scales, axes);
    } else {
      apply_sizes(sizes.to_vector<int64_t>(), axes);
    }
    if (crops()) apply_crop(floats_or_none(optional_input(inputs, 1)), axes);
    return axes;
  }

  void apply_scales(const std::vector<float>& scales, std::vector<ResizedAxis>& axes) const {
    for (size_t index = 0; index < axes.size(); ++index) {
      ResizedAxis& axis = axes[index];
      axis.scale = scales[index];
      if (!(axis.scale > 0)) throw InputError("scales must be positive, not {}", axis.scale);
      axis.output_size = checked_size(axis.exact_output_size(), axis.axis);
      const float fraction = axis.exact_output_size() - static_cast<float>(axis.output_size);
      if ((crops() || transform_ == "align_corners") && fraction > 1e-3F) {
        throw InputError(
            "scale {} gives axis {} the size {}, and with {} ONNX and its runtimes disagree on "
            "what a fraction means; give sizes instead of scales",
            axis.scale, axis.axis, axis.exact_output_size(), transform_);
      }
    }
  }

  void apply_sizes(const Shape& sizes, std::vector<ResizedAxis>& axes) const {
    for (size_t index = 0; index < axes.size(); ++index) {
      ResizedAxis& axis = axes[index];
      axis.output_size = sizes[index];
      if (checked_size(static_cast<float>(axis.output_size), axis.axis) == axis.input_size)
        continue;
      if (axis.input_size == 0) throw InputError("cannot enlarge the empty axis {}", axis.axis);
      axis.scale = static_cast<float>(axis.output_size) / static_cast<float>(axis.input_size);
    }
    if (aspect_ == "stretch") return;
    const auto [least, greatest] = std::ranges::minmax(axes, {}, &ResizedAxis::scale);
    for (ResizedAxis& axis : axes) {
      axis.scale = aspect_ == "not_larger" ? least.scale : greatest.scale;
      axis.output_size = checked_size(std::round(axis.exact_output_size()), axis.axis);
    }
  }

  static void apply_crop(const std::vector<float>& region, std::vector<ResizedAxis>& axes) {
    if (region.size() != 2 * axes.size() ||
        !std::ranges::all_of(region, [](float bound) { return std::isfinite(bound); })) {
      throw InputError("tf_crop_and_resize needs a roi of {} finite values", 2 * axes.size());
    }
    for (size_t index = 0; index < axes.size(); ++index) {
      axes[index].crop_start = region[index];
      axes[index].crop_end = region[index + axes.size()];
    }
  }

  // Where an output lies in the input. In float32, so that ties fall as in ONNX Runtime.
  float source_of(int64_t output, const ResizedAxis& axis) const {
    const auto place = static_cast<float>(output);
    const auto last_input = static_cast<float>(axis.input_size - 1);
    const auto last_output = static_cast<float>(axis.output_size - 1);
    if (transform_ == "asymmetric") return place / axis.scale;
    if (transform_ == "align_corners") return place * last_input / std::max(last_output, 1.0F);
    if (crops()) {
      if (axis.output_size == 1) return (axis.crop_start + axis.crop_end) / 2 * last_input;
      return axis.crop_start * last_input +
             place * (axis.crop_end - axis.crop_start) * last_input / last_output;
    }
    if (transform_ == "pytorch_half_pixel" && axis.output_size == 1) return 0;
    const float centred = (place + 0.5F) / axis.scale - 0.5F;
    if (transform_ != "half_pixel_symmetric") return centred;
    return centred + (last_input + 1) / 2 * (1 - (last_output + 1) / axis.exact_output_size());
  }

  float round(float source) const {
    if (rounding_ == "floor") return std::floor(source);
    if (rounding_ == "ceil") return std::ceil(source);
    return rounding_ == "round_prefer_ceil" ? std::floor(source + 0.5F) : std::ceil(source - 0.5F);
  }

  static int64_t clamped_index(double index, const ResizedAxis& axis) {
    return static_cast<int64_t>(std::clamp(index, 0.0, static_cast<double>(axis.input_size - 1)));
  }

  Tensor take_nearest(const Tensor& x, const ResizedAxis& axis) const {
    MemoryAllowance::require_room(axis.output_size, 2 * sizeof(int64_t));
    std::vector<int64_t> indices(axis.output_size);
    for (int64_t output = 0; output < axis.output_size; ++output) {
      indices[output] = clamped_index(round(source_of(output, axis)), axis);
    }
    return take(x, Tensor::of(indices), axis.axis);
  }

  double filter(double distance) const {
    const double x = std::abs(distance);
    if (mode_ == "linear") return std::max(1 - x, 0.0);
    const double a = cubic_coefficient_;
    if (x <= 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? a * (((x - 5) * x + 8) * x - 4) : 0;
  }

  Tensor interpolate(const Tensor& x, const ResizedAxis& axis) const {
    if (axis.output_size == 0) return slice(x, axis.axis, 0, 0);
    // Antialiasing widens the filter by as much as the axis shrinks.
    const double narrowing = antialias_ ? std::min(axis.scale, 1.0F) : 1;
    const auto reach = static_cast<int64_t>(std::ceil((mode_ == "linear" ? 1 : 2) / narrowing));
    const Shape table_shape = {2 * reach, axis.output_size};
    MemoryAllowance::require_room(element_count(table_shape), 4 * sizeof(double));
    std::vector<int64_t> indices(element_count(table_shape));
    std::vector<double> weights(indices.size());
    for (int64_t output = 0; output < axis.output_size; ++output) {
      const double source = source_of(output, axis);
      for (int64_t tap = 0; tap < 2 * reach; ++tap) {
        const double index = std::floor(source) + static_cast<double>(tap + 1 - reach);
        const int64_t entry = tap * axis.output_size + output;
        indices[entry] = clamped_index(index, axis);
        const bool is_excluded = excludes_outside_ && static_cast<double>(indices[entry]) != index;
        weights[entry] = is_excluded ? 0 : filter((index - source) * narrowing);
      }
    }
    const Tensor index_table = Tensor::of(table_shape, indices);
    Tensor weight_table = Tensor::of(table_shape, weights);
    weight_table = cast(weight_table / reduce(ReduceOp::kSum, weight_table, {0}), x.dtype());

    Tensor sum;
    for (int64_t tap = 0; tap < 2 * reach; ++tap) {
      const auto row = [&](const Tensor& table) { return squeeze(slice(table, 0, tap, 1), 0); };
      Tensor values = take(x, row(index_table), axis.axis);
      const Tensor weight = along_axis(row(weight_table), axis.axis, x.rank());
      sum = tap == 0 ? std::move(values) * weight
                     : map(MapOp::kMultiplyAdd, std::move(values), weight, std::move(sum));
    }
    return sum;
  }

  Tensor fill_outside(Tensor y, const ResizedAxis& axis) const {
    std::vector<uint8_t> is_inside(axis.output_size);
    for (int64_t output = 0; output < axis.output_size; ++output) {
      const float source = source_of(output, axis);
      is_inside[output] = source >= 0 && source <= static_cast<float>(axis.input_size - 1) ? 1 : 0;
    }
    const Tensor mask = along_axis(cast(Tensor::of(is_inside), DType::kBool), axis.axis, y.rank());
    const Tensor outside = full({}, outside_value_, y.dtype());
    return map(MapOp::kSelect, mask, std::move(y), outside);
  }

  std::string mode_;
  std::string transform_;
  std::string rounding_;
  std::string aspect_;
  Shape axes_;
  float cubic_coefficient_;
  float outside_value_;
  bool excludes_outside_;
  bool antialias_;
};

}  // namespace

OperatorTable resize_operators() {
  return {{"Resize", [](NodeReader& node) { return Resize(node); }}};
}

}  // namespace wring
