#include "core/data/image_transform.h"

#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/data/array.h"
#include "core/data/input_binding.h"
#include "core/data/resample.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

ImageSize from_height_and_width(const std::array<int64_t, 2>& size) { return {size[1], size[0]}; }

bool is_possible(ImageSize size) {
  return size.width > 0 && size.height > 0 && size.width <= kMaxPixels / size.height;
}

// As torchvision's Resize, which rounds the long side down.
ImageSize with_short_side(ImageSize size, int64_t side) {
  if (size.width <= size.height) return {side, side * size.height / size.width};
  return {side * size.width / size.height, side};
}

ImageSize fit_inside(ImageSize size, ImageSize box) {
  const double scale = std::min(static_cast<double>(box.width) / size.width,
                                static_cast<double>(box.height) / size.height);
  return {std::max<int64_t>(std::llrint(size.width * scale), 1),
          std::max<int64_t>(std::llrint(size.height * scale), 1)};
}

// As torchvision's CenterCrop, which rounds a half to even when it cuts, and down when it pads.
int64_t crop_shift(int64_t size, int64_t crop) {
  return size >= crop ? -std::llrint((size - crop) / 2.0) : (crop - size) / 2;
}

// Anywhere that leaves as little border as the centre does.
int64_t random_crop_shift(double draw, int64_t size, int64_t crop) {
  return pick(draw, std::min<int64_t>(crop - size, 0), std::max<int64_t>(crop - size, 0));
}

// Reverses each row of `width` pixels of `depth` values.
template <typename T>
void mirror(std::span<T> values, int64_t width, int64_t depth) {
  for (T* row = values.data(); row != values.data() + values.size(); row += width * depth) {
    for (int64_t column = 0; column < width / 2; ++column) {
      std::swap_ranges(row + column * depth, row + (column + 1) * depth,
                       row + (width - 1 - column) * depth);
    }
  }
}

ResizeAxis visible_part(int64_t original, int64_t resized, int64_t shift, int64_t output) {
  const int64_t first = std::max<int64_t>(-shift, 0);
  return {original, resized, first, std::min(resized, output - shift) - first};
}

// The part of a placed image that shows.
struct Visible {
  explicit Visible(const ImagePlacement& at)
      : x(visible_part(at.original.width, at.resized.width, at.left, at.output.width)),
        y(visible_part(at.original.height, at.resized.height, at.top, at.output.height)),
        corner((y.first + at.top) * at.output.width + x.first + at.left) {}

  bool empty() const { return x.count <= 0 || y.count <= 0; }

  ResizeAxis x;
  ResizeAxis y;
  int64_t corner;  // its first pixel's position in the output
};

// One value for each channel.
std::vector<double> per_channel(const std::vector<double>& values, double absent, int64_t channels,
                                std::string_view key, const std::string& origin) {
  if (std::ssize(values) == channels) return values;
  if (values.size() > 1) {
    throw InputError(
        "{}: `{}` has {} values, but the images are given {} channel(s); give one value, or one a "
        "channel",
        origin, key, values.size(), channels);
  }
  std::vector<double> repeated(channels, values.empty() ? absent : values[0]);
  return repeated;
}

void check_sizes(const Preprocess& options, const std::string& origin) {
  const auto check = [&](std::string_view key, ImageSize size) {
    if (is_possible(size)) return;
    throw InputError("{}: `{}` asks for images {}; give a size of 1 to {} pixels in all", origin,
                     key, to_string(size), kMaxPixels);
  };
  if (const auto* side = std::get_if<int64_t>(&options.resize)) check("resize", {*side, *side});
  if (const auto* size = std::get_if<std::array<int64_t, 2>>(&options.resize)) {
    check("resize", from_height_and_width(*size));
  }
  if (options.crop) check("crop", from_height_and_width(*options.crop));
}

}  // namespace

void paint_classes(const ClassMap& mask, const ImagePlacement& placement,
                   std::span<int64_t> output) {
  std::ranges::fill(output, kBorderClass);
  const Visible visible(placement);
  const std::vector<int64_t> columns = nearest_pixels(visible.x);
  int64_t start = visible.corner;
  for (const int64_t row : nearest_pixels(visible.y)) {
    for (size_t column = 0; column < columns.size(); ++column) {
      output[start + column] = mask.classes[row * mask.size.width + columns[column]];
    }
    start += placement.output.width;
  }
  if (placement.mirrored) mirror(output, placement.output.width, 1);
}

ImageTransform::ImageTransform(Preprocess options, InputSpec input, bool gray_source,
                               const std::string& origin)
    : options_(std::move(options)),
      input_(std::move(input)),
      rank_(input_.shape ? std::ssize(*input_.shape) : 4) {
  check_sizes(options_, origin);
  choose_layout_and_channels(gray_source, origin);
  choose_size();
  if (options_.fit == Fit::kLetterbox && !box_) {
    throw InputError("{}: `fit: letterbox` has no size to fit images into; add `resize: [H, W]`",
                     origin);
  }
  const Shape shape = input_shape(-1, fixed_size().value_or(ImageSize{-1, -1}));
  if (!fits(shape, input_)) {
    throw InputError(
        "{}: preprocessing gives the shape {}, but the model's input '{}' takes {}; change "
        "`resize`, `crop`, `channels` or `layout` to match",
        origin, to_string(shape), input_.name, to_string(*input_.shape));
  }
  make_table(origin);
}

void ImageTransform::choose_layout_and_channels(bool gray_source, const std::string& origin) {
  const Shape shape = input_.shape && rank_ == 4 ? *input_.shape : Shape(4, -1);
  layout_ = options_.layout.value_or(looks_channels_last(shape) ? ImageLayout::kNhwc
                                                                : ImageLayout::kNchw);
  const int64_t wanted = shape[layout_ == ImageLayout::kNchw ? 1 : 3];
  const bool gray = wanted == 1 || (wanted < 0 && gray_source);
  channels_ = options_.channels.value_or(gray ? Channels::kGray : Channels::kRgb);

  // With one channel, [N, H, W] and [N, H * W] can mean only one thing.
  if (rank_ == 4 || (channels() == 1 && (rank_ == 2 || rank_ == 3))) return;
  throw InputError(
      "{}: the model's input '{}' takes {}, but images are [N, C, H, W] or [N, H, W, C], or with "
      "`channels: gray` also [N, H, W] or [N, H * W]; give other data as .npy or .npz",
      origin, input_.name, to_string(*input_.shape));
}

void ImageTransform::choose_size() {
  if (const auto* size = std::get_if<std::array<int64_t, 2>>(&options_.resize)) {
    box_ = from_height_and_width(*size);
  } else if (const auto* side = std::get_if<int64_t>(&options_.resize)) {
    if (options_.fit == Fit::kLetterbox) box_ = {*side, *side};
  } else if (!options_.crop && input_.shape && rank_ > 2) {
    const int64_t height_axis = rank_ == 4 && layout_ == ImageLayout::kNchw ? 2 : 1;
    const ImageSize model{input_.shape->at(height_axis + 1), input_.shape->at(height_axis)};
    if (is_possible(model)) box_ = model;
  }
}

void ImageTransform::make_table(const std::string& origin) {
  const double scale = options_.scale.value_or(is_floating(input_.dtype) ? 1.0 / 255 : 1.0);
  const std::vector<double> mean = per_channel(options_.mean, 0, channels(), "mean", origin);
  const std::vector<double> deviation = per_channel(options_.std, 1, channels(), "std", origin);
  if (std::ranges::count(deviation, 0.0) > 0) {
    throw InputError("{}: `std` holds a zero, and pixels are divided by it; remove it", origin);
  }
  if (!options_.scale && std::ranges::max(mean) > 256 * scale) {
    log_warning(fmt::format(
        "{}: `mean` is above every scaled pixel; if it is in pixel values, add `scale: 1`",
        origin));
  }
  table_.resize(channels());
  for (int64_t channel = 0; channel < channels(); ++channel) {
    for (int level = 0; level <= kLevels; ++level) {
      const double pixel = level < kLevels ? level : options_.pad_value;
      table_[channel][level] = (pixel * scale - mean[channel]) / deviation[channel];
    }
    convert_for_input(Tensor::copy_of(table_[channel].data(), {kLevels + 1}, DType::kFloat32),
                      input_.dtype, origin + ": after `scale`, `mean` and `std`", input_.name);
  }
}

std::optional<ImageSize> ImageTransform::fixed_size() const {
  return options_.crop ? from_height_and_width(*options_.crop) : box_;
}

Shape ImageTransform::input_shape(int64_t rows, ImageSize size) const {
  if (rank_ == 2) return {rows, size.width < 0 ? -1 : size.height * size.width};
  if (rank_ == 3) return {rows, size.height, size.width};
  if (layout_ == ImageLayout::kNhwc) return {rows, size.height, size.width, channels()};
  return {rows, channels(), size.height, size.width};
}

void ImageTransform::check_output(ImageSize size) const {
  if (is_possible(size) && fits(input_shape(-1, size), input_)) return;
  throw InputError("preprocessing leaves the image {}, {}; add `crop`, or give `resize: [H, W]`",
                   to_string(size),
                   is_possible(size)
                       ? fmt::format("but the model's input '{}' takes {}", input_.name,
                                     to_string(*input_.shape))
                       : fmt::format("which is over the limit of {} pixels", kMaxPixels));
}

ImagePlacement ImageTransform::place(ImageSize original, const Jitter& jitter) const {
  ImagePlacement at{original, original, original};
  if (box_) {
    at.output = *box_;
    at.resized = options_.fit == Fit::kLetterbox ? fit_inside(original, *box_) : *box_;
    at.left = (at.output.width - at.resized.width) / 2;
    at.top = (at.output.height - at.resized.height) / 2;
  } else if (const auto* side = std::get_if<int64_t>(&options_.resize)) {
    at.output = at.resized = with_short_side(original, *side);
  }
  const ImageSize crop = options_.crop ? from_height_and_width(*options_.crop) : at.output;
  if (!jitter.moves) {
    at.left += crop_shift(at.output.width, crop.width);
    at.top += crop_shift(at.output.height, crop.height);
  } else if (crop == at.output) {
    at.left += pick_shift(jitter.x, crop.width);
    at.top += pick_shift(jitter.y, crop.height);
  } else {
    at.left += random_crop_shift(jitter.x, at.output.width, crop.width);
    at.top += random_crop_shift(jitter.y, at.output.height, crop.height);
  }
  at.output = crop;
  at.mirrored = jitter.mirrors;
  check_output(at.output);
  return at;
}

void ImageTransform::paint(Image image, const ImagePlacement& placement,
                           std::span<float> output) const {
  const int64_t depth = channels();
  const Visible visible(placement);
  if (ImageSize{visible.x.count, visible.y.count} != placement.output) {
    for (size_t start = 0; start < output.size(); start += depth) {
      for (int64_t channel = 0; channel < depth; ++channel) {
        output[start + channel] = table_[channel][kLevels];
      }
    }
  }
  if (visible.empty()) return;

  if (depth == 1) image = to_gray(std::move(image));
  const Image part = resample(image, visible.x, visible.y, options_.interpolation);
  for (int64_t row = 0; row < part.size.height; ++row) {
    for (int64_t channel = 0; channel < depth; ++channel) {
      const int64_t colour = channels_ == Channels::kBgr ? 2 - channel : channel;
      const uint8_t* levels =
          &part.pixels[row * part.size.width * part.channels + (part.channels == 1 ? 0 : colour)];
      float* values = &output[(visible.corner + row * placement.output.width) * depth + channel];
      const float* table = table_[channel].data();
      for (int64_t column = 0; column < part.size.width; ++column) {
        values[column * depth] = table[levels[column * part.channels]];
      }
    }
  }
  if (placement.mirrored) mirror(output, placement.output.width, depth);
}

Tensor ImageTransform::to_input(const Tensor& painted) const {
  const Tensor values = cast(painted, input_.dtype);
  if (rank_ == 4 && layout_ == ImageLayout::kNchw) return permute(values, {0, 3, 1, 2});
  return reshape(values, input_shape(painted.dim(0), {painted.dim(2), painted.dim(1)}));
}

}  // namespace wring
