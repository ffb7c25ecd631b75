#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace wring {

class Device;

// A block of one device's memory, shared by the tensors that view it.
class Storage {
 public:
  // Allocates from `device`, which must outlive the storage.
  Storage(Device& device, size_t bytes);
  // Frozen host memory that `owner` keeps alive.
  Storage(std::shared_ptr<const void> owner, const void* data, size_t bytes);
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  Device& device() const { return *device_; }
  void* data() const { return data_; }
  size_t bytes() const { return bytes_; }

  bool frozen() const { return frozen_; }
  void freeze() { frozen_ = true; }

  // Something made from the contents, such as packed weights. For frozen storage it is made once a
  // key, shared by all threads, and dies with the storage; otherwise it is made on every call.
  std::shared_ptr<void> derived(const std::string& key,
                                const std::function<std::shared_ptr<void>()>& make);

 private:
  Device* device_;
  void* data_;
  size_t bytes_;
  std::shared_ptr<const void> owner_;
  bool borrowed_ = false;
  std::atomic<bool> frozen_ = false;
  std::mutex derived_mutex_;
  std::map<std::string, std::shared_ptr<void>> derived_;
};

}  // namespace wring
