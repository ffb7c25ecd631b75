#include "core/tensor/bit_fields.h"

#include "core/tensor/device.h"
#include "core/tensor/layout.h"

namespace wring {

Tensor look_up_codes(const Tensor& blocks, const std::vector<ScatteredCode>& codes,
                     const CodeValues& values) {
  Device& device = blocks.device();
  Tensor output = Tensor::empty({blocks.dim(0), std::ssize(codes)}, DType::kFloat32, device);
  if (output.size() == 0) return output;
  const Shape of_codes{std::ssize(codes), sizeof(ScatteredCode)};
  device.look_up_codes(
      row_major(blocks), to_device(Tensor::copy_of(codes.data(), of_codes, DType::kUInt8), device),
      to_device(Tensor::copy_of(values.data(), {std::ssize(values)}, DType::kFloat32), device),
      output);
  return output;
}

}  // namespace wring
