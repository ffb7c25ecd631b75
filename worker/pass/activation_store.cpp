#include "worker/pass/activation_store.h"

#include <atomic>

#include "core/base/scratch_file.h"
#include "core/tensor/encoding.h"

namespace wring {
namespace {

constexpr const char* kOriginKey = "";  // no tensor has this name

std::atomic<int64_t>& stored_bytes_in_memory() {
  static std::atomic<int64_t> bytes = 0;
  return bytes;
}

}  // namespace

// Encoded values.
class ActivationStore::Record {
 public:
  Record(std::string bytes, ActivationStore& store) : size_(std::ssize(bytes)) {
    if (stored_bytes_in_memory().fetch_add(size_) + size_ <= store.limit_) {
      bytes_ = std::move(bytes);
      bytes_.shrink_to_fit();
      return;
    }
    stored_bytes_in_memory() -= size_;
    file_ = store.open_file();
    start_ = file_->append(bytes);
  }
  ~Record() { stored_bytes_in_memory() -= std::ssize(bytes_); }
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;

  template <typename... Fields>
  void read(Fields&... fields) const {
    if (!file_) return decode(bytes_, fields...);
    decode(std::string_view(file_->map(start_, size_).get(), size_), fields...);
  }

 private:
  int64_t size_;
  std::string bytes_;
  std::shared_ptr<ScratchFile> file_;
  size_t start_ = 0;
};

void ActivationStore::put(const std::string& tensor, int64_t batch, const Value& value) {
  const auto sequence = value.sequence ? std::optional(*value.sequence) : std::nullopt;
  // The large one goes last, so that the buffer need not grow again after it.
  keep(tensor, batch, encode(value.marks, sequence, value.tensor));
}

Value ActivationStore::get(const std::string& tensor, int64_t batch) const {
  Value value;
  std::optional<Tensors> sequence;
  find(tensor, batch)->read(value.marks, sequence, value.tensor);
  if (sequence) value.sequence = std::make_shared<Tensors>(*std::move(sequence));
  return value;
}

void ActivationStore::put_origin(int64_t batch, const BatchOrigin& origin) {
  const auto& [inputs, mask, is_loose, doubts] = origin.padding;
  keep(kOriginKey, batch, encode(inputs, mask, is_loose, origin.bytes, origin.iteration_limit));
}

BatchOrigin ActivationStore::origin(int64_t batch) const {
  BatchOrigin origin;
  auto& [inputs, mask, is_loose, doubts] = origin.padding;
  find(kOriginKey, batch)->read(inputs, mask, is_loose, origin.bytes, origin.iteration_limit);
  return origin;
}

void ActivationStore::end_segment(const std::vector<std::string>& spent) {
  const std::scoped_lock lock(mutex_);
  for (const std::string& tensor : spent) records_.erase(tensor);
  file_.reset();
}

void ActivationStore::keep(const std::string& tensor, int64_t batch, std::string bytes) {
  auto record = std::make_shared<const Record>(std::move(bytes), *this);
  const std::scoped_lock lock(mutex_);
  records_[tensor][batch] = std::move(record);
}

std::shared_ptr<const ActivationStore::Record> ActivationStore::find(const std::string& tensor,
                                                                     int64_t batch) const {
  const std::scoped_lock lock(mutex_);
  return records_.at(tensor).at(batch);
}

std::shared_ptr<ScratchFile> ActivationStore::open_file() {
  const std::scoped_lock lock(mutex_);
  if (!file_) {
    file_ = std::make_shared<ScratchFile>("cannot keep the calibration data's activations in",
                                          "give `data.calibration` a lower `limit`");
  }
  return file_;
}

}  // namespace wring
