#pragma once

#include <optional>

#include "core/base/scratch_file.h"
#include "core/tensor/tensor.h"

namespace wring {

// Moves large tensors to the temporary folder, so that private memory does not grow with the model.
class Spill {
 public:
  // Makes each a row-major view of a mapped file, which may outlive this. If they are small
  // together, they stay as they are. So do all once the folder has failed, of which a process
  // warns once.
  void move_out(const std::vector<Tensor*>& tensors);

  // By all of the process, so far.
  static int64_t bytes_moved();

 private:
  void write_and_map(const std::vector<Tensor*>& tensors);

  std::optional<ScratchFile> file_;
  bool has_failed_ = false;
};

}  // namespace wring
