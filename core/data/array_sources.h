#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "core/data/array_file.h"
#include "core/data/source.h"

namespace wring {

// Samples along axis 0 of one file's arrays.
std::unique_ptr<SampleSource> open_array_source(const ArrayFile& file, const InputBinding& binding,
                                                const DatasetOptions& options);

// Each .npz file is one batch, passed whole.
std::unique_ptr<Dataset> open_batch_files(const std::vector<std::filesystem::path>& files,
                                          InputBinding binding, const DatasetOptions& options);

}  // namespace wring
