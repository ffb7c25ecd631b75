#pragma once

#include <optional>

#include "core/base/scratch_file.h"
#include "core/tensor/tensor.h"

namespace wring {

// Moves finished layers' tensors to the temporary folder, so that private memory does not grow with
// the model.
class Spill {
 public:
  // Makes each a row-major view of a mapped file, which may outlive this. If they are small
  // together, they stay as they are.
  void move_out(const std::vector<Tensor*>& tensors);

 private:
  std::optional<ScratchFile> file_;
};

}  // namespace wring
