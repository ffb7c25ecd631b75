// Operators that read a tensor's shape or give it another.
#include "core/runtime/registry.h"

namespace wring {
namespace {

Kernel build_identity(NodeReader& /*node*/) {
  return [](Tensors& inputs) { return single(std::move(inputs[0])); };
}

Kernel build_size(NodeReader& /*node*/) {
  return [](Tensors& inputs) { return single(Tensor::scalar(inputs[0].size())); };
}

}  // namespace

OperatorTable shape_operators() {
  return {
      {"Identity", build_identity},
      {"Size", build_size},
  };
}

}  // namespace wring
