#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

#include "core/base/scratch_file.h"
#include "core/runtime/executor.h"

// A language model's distribution over its next token, as the likeliest tokens and one share for
// all the rest.
namespace wring {

struct TopTokens {
  Tensor tokens;  // integers, [rows, positions, count]
  Tensor shares;  // float32, [rows, positions, count + 1]; the last is of all other tokens
};

// [rows, positions, 1]: the Kullback-Leibler divergence from `teacher` of the softmax of `logits`,
// over those tokens and the rest. Gradients go back to `logits`.
Tensor divergence_from(const TopTokens& teacher, const Tensor& logits);

// Runs a teacher on a sequence when it first meets it, and keeps the result in the temporary
// folder. It holds no copy of the teacher's weights. Threads may share it.
class StoredTeacher {
 public:
  // `model` takes tokens and gives logits, of which those past `vocabulary` are left out.
  StoredTeacher(const Model& model, int64_t vocabulary, double temperature, Device& device);

  // For int64 [rows, positions].
  TopTokens operator()(const Tensor& sequences);

 private:
  bool recall(const std::string& sequence, const TopTokens& row);
  void store(const std::string& sequence, const TopTokens& row);

  std::string input_;
  int64_t vocabulary_;
  double temperature_;
  Executor executor_;
  ScratchFile file_;
  std::mutex mutex_;
  std::map<std::string, size_t> starts_;  // in the file, by the bytes of a sequence
};

}  // namespace wring
