#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "core/data/array.h"
#include "core/data/dataset.h"

namespace wring {

class Tokenizer;

struct SequenceLength {
  int64_t tokens = 0;
  bool may_shrink = false;  // to fit a text that fills no sequence
};

// A corpus, tokenized and cut into sequences of one length, each between the tokens that the
// tokenizer opens and closes a text with. They lie in a mapped file. Threads may share it.
class TokenSequences {
 public:
  // Keeps the sequences that draw() would choose for the options' limit. Throws InputError.
  TokenSequences(const std::vector<std::filesystem::path>& files, Tokenizer& tokenizer,
                 SequenceLength length, const DatasetOptions& options);

  int64_t count() const { return count_; }
  int64_t length() const { return length_; }
  Tensor rows(SampleIndices samples) const;  // int32

 private:
  int64_t count_ = 0;
  int64_t length_ = 0;
  std::shared_ptr<const char> stored_;
  std::vector<int64_t> chosen_;  // rows of `stored_`; empty if all are used
};

}  // namespace wring
