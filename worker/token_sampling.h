#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/base/scratch_file.h"
#include "core/files/language/architecture.h"
#include "core/runtime/executor.h"
#include "core/tensor/precision.h"

// Lets a language model write. Private memory does not grow with the model's depth.
namespace wring {

// A model made ready to take sequences of one length a token at a time. Threads may share it.
struct TokenStepper {
  TokenStepper(const language::LanguageModel& model, int64_t sequence_length, Device& device,
               Precision wanted = Precision::kFloat32);

  language::Architecture architecture;
  Device& device;
  int64_t length;
  Precision precision;  // of its products
  Executor executor;
};

// Sequences that grow together. Their keys and values lie in a mapped file, or on the GPU.
class GrowingSequences {
 public:
  // `stepper` must outlive it.
  GrowingSequences(const TokenStepper& stepper, int64_t count);

  // Adds a token to each, up to the stepper's length. Returns the next ones' logits, [count,
  // vocabulary].
  Tensor extend(const std::vector<int64_t>& tokens);

 private:
  Tensor cached(int64_t block, int64_t first, int64_t count) const;
  void keep(int64_t block, const Tensor& entry);

  const TokenStepper& stepper_;
  std::optional<ScratchFile> file_;
  Tensor cache_;  // [blocks, 2, count, heads of keys, length, width of a head]
  int64_t position_ = 0;
};

// Int64 [seeds, length]. Each sequence is `opening`, then a token drawn evenly from the vocabulary,
// and then what the model draws at temperature 1, which goes on past any end of a text.
Tensor sample_sequences(const TokenStepper& stepper, const std::vector<int64_t>& opening,
                        const std::vector<uint64_t>& seeds);

}  // namespace wring
