#include "core/data/text/sequences.h"

#include <algorithm>
#include <cstring>
#include <queue>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/random.h"
#include "core/base/scratch_file.h"
#include "core/base/text.h"
#include "core/data/text/corpus.h"
#include "core/text/token_stream.h"

namespace wring {
namespace {

// Stores a sequence only if it is among the `limit` that draw() would choose from those so far, so
// the file grows with the logarithm of the corpus.
class SequenceFile {
 public:
  explicit SequenceFile(const DatasetOptions& options)
      : file_(options.path.string() + ": cannot write the tokens into", "give a smaller `limit`"),
        limit_(options.limit),
        seed_(options.seed) {}

  void offer(const Tokens& sequence) {
    const std::pair entry(random_bits(seed_, offered_++), stored_);
    if (limit_) {
      if (std::ssize(least_) == *limit_ && least_.top() < entry) return;
      least_.push(entry);
      if (std::ssize(least_) > *limit_) least_.pop();
    }
    file_.append({reinterpret_cast<const char*>(sequence.data()), sequence.size() * sizeof(Token)});
    ++stored_;
  }

  int64_t offered() const { return offered_; }
  std::shared_ptr<const char> map() const { return file_.map(0, file_.size()); }

  // In order. Empty if there is no limit.
  std::vector<int64_t> take_chosen() {
    std::vector<int64_t> rows;
    for (; !least_.empty(); least_.pop()) rows.push_back(least_.top().second);
    std::ranges::sort(rows);
    return rows;
  }

 private:
  ScratchFile file_;
  std::optional<int64_t> limit_;
  uint64_t seed_;
  int64_t offered_ = 0;
  int64_t stored_ = 0;
  std::priority_queue<std::pair<uint64_t, int64_t>> least_;  // keys, and rows of the file
};

class SequenceCutter {
 public:
  SequenceCutter(const Tokenizer& tokenizer, int64_t length, SequenceFile& file)
      : opening_(tokenizer.opening()),
        closing_(tokenizer.closing()),
        length_(length),
        file_(file),
        sequence_(opening_) {}

  void add(const Tokens& tokens) {
    for (const Token token : tokens) {
      // Text that went through a chat template has the first token already.
      if (is_empty() && !opening_.empty() && token == opening_.back()) continue;
      sequence_.push_back(token);
      if (filled() == length_) end_sequence();
    }
  }

  bool is_empty() const { return sequence_.size() == opening_.size(); }
  int64_t filled() const { return std::ssize(sequence_) + std::ssize(closing_); }

  void end_sequence() {
    sequence_.insert(sequence_.end(), closing_.begin(), closing_.end());
    file_.offer(sequence_);
    sequence_ = opening_;
  }

 private:
  Tokens opening_;
  Tokens closing_;
  int64_t length_;
  SequenceFile& file_;
  Tokens sequence_;
};

}  // namespace

TokenSequences::TokenSequences(const std::vector<std::filesystem::path>& files,
                               Tokenizer& tokenizer, SequenceLength length,
                               const DatasetOptions& options)
    : length_(length.tokens) {
  const std::string origin = options.path.string();
  SequenceFile file(options);
  SequenceCutter cutter(tokenizer, length_, file);
  if (cutter.filled() >= length_) {
    throw InputError(
        "{}: the tokenizer's own tokens fill a sequence of {}; give a greater `sequence_length`",
        origin, length_);
  }
  TokenStream stream(tokenizer, [&](const Tokens& tokens) { cutter.add(tokens); });
  read_corpus(files, options.text.field.value_or(kUsualTextField),
              [&](std::string_view part) { stream.add(part); });
  stream.finish();

  if (file.offered() == 0) {
    if (cutter.is_empty()) throw InputError("{}: there is no text; check the path", origin);
    if (!length.may_shrink) {
      throw InputError("{}: the text has {}, and one sequence takes {}; give more text", origin,
                       count_of(cutter.filled(), "token"), length_);
    }
    length_ = cutter.filled();
    cutter.end_sequence();
  }
  stored_ = file.map();
  chosen_ = file.take_chosen();
  count_ = chosen_.empty() ? file.offered() : std::ssize(chosen_);
  log_info(fmt::format("{}: the text makes {} of {}", origin, count_of(file.offered(), "sequence"),
                       count_of(length_, "token")));
}

Tensor TokenSequences::rows(SampleIndices samples) const {
  Tokens tokens(samples.size() * length_);
  const size_t row_bytes = length_ * sizeof(Token);
  for (size_t at = 0; at < samples.size(); ++at) {
    const int64_t row = chosen_.empty() ? samples[at] : chosen_.at(samples[at]);
    std::memcpy(&tokens[at * length_], stored_.get() + row * row_bytes, row_bytes);
  }
  return Tensor::of({std::ssize(samples), length_}, tokens);
}

}  // namespace wring
