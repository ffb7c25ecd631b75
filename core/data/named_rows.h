#pragma once

#include <cstdint>
#include <vector>

#include "core/data/image_files.h"
#include "core/data/table.h"

namespace wring {

// For each image, the row of a label file that names it: by the end of its path, with or without
// the extension. Empty if the table names no images. Throws InputError if an image has no row, or
// if the match is in doubt.
std::vector<int64_t> find_named_rows(const Table& table, const ImageFiles& images);

}  // namespace wring
