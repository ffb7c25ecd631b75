#include "core/graph/spill.h"

#include <atomic>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// Less is not worth a mapping, of which a process may have only some tens of thousands.
constexpr int64_t kLeastSpilledBytes = int64_t{256} << 10U;
constexpr size_t kSpillAlignment = 64;

std::atomic<int64_t> spilled_bytes = 0;

}  // namespace

int64_t Spill::bytes_moved() { return spilled_bytes; }

void Spill::move_out(const std::vector<Tensor*>& tensors) {
  int64_t bytes = 0;
  for (const Tensor* tensor : tensors) bytes += tensor->byte_count();
  if (bytes < kLeastSpilledBytes || has_failed_) return;
  try {
    write_and_map(tensors);
    spilled_bytes += bytes;
  } catch (const Error& error) {
    has_failed_ = true;
    static std::atomic<bool> has_warned = false;
    if (!has_warned.exchange(true)) log_warning(error.what());
  }
}

void Spill::write_and_map(const std::vector<Tensor*>& tensors) {
  if (!file_) file_.emplace("large tensors stay in memory, since they cannot go to", "ignore this");
  const size_t first = file_->size();
  std::vector<size_t> starts;
  for (const Tensor* tensor : tensors) {
    const Tensor dense = row_major(to_device(*tensor, host()));
    const std::string_view values(static_cast<const char*>(dense.address()), dense.byte_count());
    starts.push_back(file_->append(values) - first);
    file_->append(std::string(kSpillAlignment - file_->size() % kSpillAlignment, '\0'));
  }
  const std::shared_ptr<const char> mapped = file_->map(first, file_->size() - first);
  for (size_t at = 0; at < tensors.size(); ++at) {
    Tensor& tensor = *tensors[at];
    tensor = Tensor::borrow(mapped, mapped.get() + starts[at], tensor.shape(), tensor.dtype());
  }
}

}  // namespace wring
