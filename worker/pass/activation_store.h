#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "core/runtime/segment.h"

namespace wring {

class ScratchFile;

// The tensors that cross a cut, by name and batch number, for the batches of one rank. They stay on
// a GPU while it has room. Otherwise they are in host memory up to a limit, and in the temporary
// folder beyond it. A tensor comes back with the old strides, and no kernel may overwrite it, so
// where it was changes no result. Threads may share it.
class ActivationStore {
 public:
  // The limit is on all the stores of the process together.
  explicit ActivationStore(int64_t most_bytes_in_memory) : limit_(most_bytes_in_memory) {}

  void put(const std::string& tensor, int64_t batch, const Value& value);
  Value get(const std::string& tensor, int64_t batch) const;
  void put_origin(int64_t batch, const BatchOrigin& origin);
  BatchOrigin origin(int64_t batch) const;

  // Forgets the `spent` tensors, and begins a new file. A file goes when its last tensor does.
  void end_segment(const std::vector<std::string>& spent);

 private:
  class Record;

  void keep(const std::string& tensor, int64_t batch, const Tensor& dense, std::string notes);
  std::shared_ptr<const Record> find(const std::string& tensor, int64_t batch) const;
  std::shared_ptr<ScratchFile> open_file();

  int64_t limit_;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::map<int64_t, std::shared_ptr<const Record>>> records_;
  std::shared_ptr<ScratchFile> file_;
};

}  // namespace wring
