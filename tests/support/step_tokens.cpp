// Takes a language model through sequences a token at a time. Tokens are int64, in raw files.
//   step_tokens logits MODEL SEQUENCES LENGTH RESULT TOKENS
// reads [length, sequences], and writes float32 [length, sequences, vocabulary]. `gpu-logits` does
// the same on the emulated GPU.
//   step_tokens sample MODEL SEQUENCES LENGTH RESULT
// writes [sequences, length].
#include <fstream>

#include "compression/language/own_text_opening.h"
#include "core/base/random.h"
#include "core/files/file_format.h"
#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "tests/support/devices.h"
#include "worker/token_sampling.h"

int main(int count, char** words) {
  using namespace wring;
  const std::vector<std::string> arguments(words + 1, words + count);
  set_cpu_threads(1);
  const ModelFile file = locate_model(arguments.at(1));
  const int64_t sequences = std::stoll(arguments.at(2));
  const TokenStepper stepper(file.format->read_language_model(file), std::stoll(arguments.at(3)),
                             arguments[0] == "gpu-logits" ? test::emulated_gpu() : host());
  std::ofstream result(arguments.at(4), std::ios::binary);
  const auto write = [&](const Tensor& x) {
    result.write(static_cast<const char*>(row_major(x).address()), x.byte_count());
  };
  if (arguments[0] == "sample") {
    std::vector<uint64_t> seeds(sequences);
    for (int64_t row = 0; row < sequences; ++row) seeds[row] = random_bits(0, row);
    write(sample_sequences(stepper, opening_tokens(file), seeds));
    return 0;
  }
  std::ifstream given(arguments.at(5), std::ios::binary);
  GrowingSequences growing(stepper, sequences);
  std::vector<int64_t> tokens(sequences);
  while (given.read(reinterpret_cast<char*>(tokens.data()), sequences * sizeof(int64_t))) {
    write(to_device(growing.extend(tokens), host()));
  }
  return 0;
}
