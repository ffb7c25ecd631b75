#include "core/runtime/limits.h"

namespace wring {

MemoryAllowance allowance_for_constants(int64_t weight_bytes) {
  return {(int64_t{256} << 20U) + 64 * weight_bytes,
          "on what a model computes from its constants alone (256 MiB, and 64 times its weights); "
          "check the sizes that the node is given, and export the model again"};
}

MemoryAllowance allowance_for_run(int64_t weight_bytes, const NamedTensors& inputs) {
  int64_t bytes = weight_bytes;
  for (const auto& [name, input] : inputs) bytes += input.byte_count();
  return {(int64_t{1} << 30U) + 4096 * bytes,
          "on the tensors of one batch (1 GiB, and 4,096 times the weights and inputs); check the "
          "sizes that the node is given, or use a smaller `batch_size`"};
}

int64_t most_iterations(const NamedTensors& inputs) {
  int64_t iterations = 1'000'000;
  for (const auto& [name, input] : inputs) iterations += input.size();
  return iterations;
}

}  // namespace wring
