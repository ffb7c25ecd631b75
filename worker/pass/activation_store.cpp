#include "worker/pass/activation_store.h"

#include <atomic>

#include "core/base/scratch_file.h"
#include "core/tensor/device.h"
#include "core/tensor/encoding.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

constexpr const char* kOriginKey = "";  // no tensor has this name

std::atomic<int64_t>& stored_bytes_in_memory() {
  static std::atomic<int64_t> bytes = 0;
  return bytes;
}

Tensor as_tensor(const std::string& bytes) {
  return Tensor::copy_of(bytes.data(), {std::ssize(bytes)}, DType::kUInt8);
}

}  // namespace

// A run of bytes, of which a dense tensor is a view.
class ActivationStore::Record {
 public:
  // `notes` stay in memory.
  Record(const Tensor& dense, std::string notes, ActivationStore& store)
      : notes_(std::move(notes)),
        dtype_(dense.dtype()),
        shape_(dense.shape()),
        strides_(dense.strides()) {
    if (Device& device = dense.device();
        &device != &host() && device.has_room_for(dense.byte_count())) {
      on_device_ = dense;
      if (dense.storage()->bytes() == static_cast<size_t>(dense.byte_count())) return;
      // As an upload would leave it: kernels are chosen by alignment too.
      on_device_ = {std::make_shared<Storage>(device, dense.byte_count()), dtype_, shape_, strides_,
                    0};
      assign(on_device_, dense);
      return;
    }
    const Tensor on_host = to_device(dense, host());
    const std::string_view bytes(static_cast<const char*>(on_host.address()), on_host.byte_count());
    const auto held = static_cast<int64_t>(on_host.storage()->bytes());
    if (stored_bytes_in_memory().fetch_add(held) + held <= store.limit_ || bytes.empty()) {
      held_bytes_ = held;
      in_memory_ = {on_host.storage(), static_cast<const char*>(on_host.address())};
      return;
    }
    stored_bytes_in_memory() -= held;
    file_ = store.open_file();
    start_ = file_->append(bytes);
  }
  ~Record() { stored_bytes_in_memory() -= held_bytes_; }
  Record(const Record&) = delete;
  Record& operator=(const Record&) = delete;

  const std::string& notes() const { return notes_; }

  Tensor tensor() const {
    if (on_device_.defined()) return on_device_;
    const int64_t count = element_count(shape_);
    const auto bytes = file_ ? file_->map(start_, count * size_of(dtype_)) : in_memory_;
    const Tensor run = Tensor::borrow(bytes, bytes.get(), {count}, dtype_);
    run.freeze();
    return {run.storage(), dtype_, shape_, strides_, 0};
  }

  template <typename... Fields>
  void read(Fields&... fields) const {
    const Tensor bytes = tensor();
    decode({static_cast<const char*>(bytes.address()), static_cast<size_t>(bytes.size())},
           fields...);
  }

 private:
  std::string notes_;
  DType dtype_;
  Shape shape_;
  Shape strides_;
  Tensor on_device_;
  int64_t held_bytes_ = 0;
  std::shared_ptr<const char> in_memory_;
  std::shared_ptr<ScratchFile> file_;
  size_t start_ = 0;
};

// Most values are a dense tensor and no more, and are neither encoded nor copied.
void ActivationStore::put(const std::string& tensor, int64_t batch, const Value& value) {
  if (!value.sequence && value.tensor.defined() && is_dense(value.tensor)) {
    return keep(tensor, batch, value.tensor, encode(value.marks));
  }
  const auto sequence = value.sequence ? std::optional(*value.sequence) : std::nullopt;
  keep(tensor, batch, as_tensor(encode(value.marks, sequence, value.tensor)), "");
}

Value ActivationStore::get(const std::string& tensor, int64_t batch) const {
  const std::shared_ptr<const Record> record = find(tensor, batch);
  if (!record->notes().empty()) {
    return {.tensor = record->tensor(), .marks = decoded<Tensor>(record->notes())};
  }
  Value value;
  std::optional<Tensors> sequence;
  record->read(value.marks, sequence, value.tensor);
  if (sequence) value.sequence = std::make_shared<Tensors>(*std::move(sequence));
  return value;
}

void ActivationStore::put_origin(int64_t batch, const BatchOrigin& origin) {
  const auto& [inputs, mask, is_loose, doubts] = origin.padding;
  keep(kOriginKey, batch,
       as_tensor(encode(inputs, mask, is_loose, origin.bytes, origin.iteration_limit)), "");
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

void ActivationStore::keep(const std::string& tensor, int64_t batch, const Tensor& dense,
                           std::string notes) {
  auto record = std::make_shared<const Record>(dense, std::move(notes), *this);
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
