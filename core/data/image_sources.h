#pragma once

#include <memory>

#include "core/data/image_files.h"
#include "core/data/source.h"

namespace wring {

// The key in Batch::labels of each image's placement; see dataset.h.
inline constexpr const char* kImageGeometry = "image_geometry";

// Image files, preprocessed for the model's one fed input.
std::unique_ptr<SampleSource> open_image_source(std::unique_ptr<const ImageFiles> files,
                                                const InputBinding& binding,
                                                const DatasetOptions& options);

// Whether an array is uint8 [N, H, W], or [N, H, W, C] with one or three channels.
bool holds_pixels(const Array& array);

// The images of such an array, preprocessed likewise.
std::unique_ptr<SampleSource> open_pixel_source(Array pixels, const InputBinding& binding,
                                                const DatasetOptions& options);

}  // namespace wring
