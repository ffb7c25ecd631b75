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

// Each .npz file is one batch.
class BatchFolder : public Dataset {
 public:
  virtual int64_t first_sample(int64_t batch) const = 0;
  virtual int64_t samples_in(int64_t batch) const = 0;

  // Why some file can only be read whole, as a message for the user; "" if none.
  virtual std::string why_indivisible() const = 0;
  // Some rows of a batch. Throws InputError with that message unless it is empty or they are all.
  virtual Batch read_rows(int64_t batch, int64_t first, int64_t count, Jitters jitters) const = 0;
};

std::unique_ptr<BatchFolder> open_batch_files(const std::vector<std::filesystem::path>& files,
                                              InputBinding binding, const DatasetOptions& options);

}  // namespace wring
