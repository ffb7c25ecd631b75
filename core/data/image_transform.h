#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/data/image.h"
#include "core/data/jitter.h"

namespace wring {

// Where an image lands in the model's input: it is resized, and its corner is put at (left, top).
// What falls outside is cropped, and what is left uncovered is border.
struct ImagePlacement {
  ImageSize original;
  ImageSize resized;
  ImageSize output;
  int64_t left = 0;
  int64_t top = 0;
  bool mirrored = false;  // the output, left to right, after all that
};

// Writes a mask's classes, placed by nearest neighbour, to the rows of `output`.
void paint_classes(const ClassMap& mask, const ImagePlacement& placement,
                   std::span<int64_t> output);

// A Preprocess, completed from the model's input and checked against it. Threads may share it.
class ImageTransform {
 public:
  // `gray_source` says that no image has colour. Throws InputError, naming `origin`.
  ImageTransform(Preprocess options, InputSpec input, bool gray_source, const std::string& origin);

  int64_t channels() const { return channels_ == Channels::kGray ? 1 : 3; }
  // The size of every output, if it does not depend on the image.
  std::optional<ImageSize> fixed_size() const;

  // Throws InputError, with the cause and the remedy, if the result would not fit the model.
  ImagePlacement place(ImageSize original, const Jitter& jitter = {}) const;

  // Writes normalized values to `output`, which is [height, width, channels].
  void paint(Image image, const ImagePlacement& placement, std::span<float> output) const;

  // Painted images [N, height, width, channels] in the model's shape and type, still channels-last
  // in memory.
  Tensor to_input(const Tensor& painted) const;

 private:
  static constexpr int kLevels = 256;

  void choose_layout_and_channels(bool gray_source, const std::string& origin);
  void choose_size();
  void make_table(const std::string& origin);
  Shape input_shape(int64_t rows, ImageSize size) const;
  void check_output(ImageSize size) const;

  Preprocess options_;
  InputSpec input_;
  int64_t rank_;
  Channels channels_ = Channels::kRgb;
  ImageLayout layout_ = ImageLayout::kNchw;
  std::optional<ImageSize> box_;  // the size to stretch or letterbox to
  // For each channel, the value of each pixel level, and then that of the border.
  std::vector<std::array<float, kLevels + 1>> table_;
};

}  // namespace wring
