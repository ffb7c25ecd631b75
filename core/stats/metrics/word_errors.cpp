// wer: the word error rate of a CTC model's likeliest path.
#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/stats/metrics/classes.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

using Words = std::vector<std::u32string>;

constexpr const char* kWordErrors = "errors";
constexpr const char* kSpokenWords = "words";

// In one letter case and one normal form, without invisible characters.
std::u32string folded(const std::string& text) {
  constexpr auto kFolding = static_cast<utf8proc_option_t>(
      UTF8PROC_STABLE | UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD | UTF8PROC_IGNORE);
  utf8proc_uint8_t* bytes = nullptr;
  const utf8proc_ssize_t length = utf8proc_map(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &bytes, kFolding);
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(bytes, std::free);
  if (length < 0) throw InputError("a transcript or a token is not UTF-8; save it as UTF-8");
  std::u32string letters;
  for (utf8proc_ssize_t at = 0; at < length;) {
    utf8proc_int32_t letter = 0;
    at += utf8proc_iterate(bytes + at, length - at, &letter);
    letters += static_cast<char32_t>(letter);
  }
  return letters;
}

bool parts_words(char32_t letter) {
  const char group = *utf8proc_category_string(static_cast<utf8proc_int32_t>(letter));
  return group == 'P' || group == 'Z' || letter < ' ';
}

// Punctuation parts words as a space does, but for an apostrophe within a word.
Words words_of_text(const std::string& text) {
  std::u32string letters = folded(text) + U' ';
  std::ranges::replace(letters, U'\u2019', U'\'');
  std::ranges::replace(letters, U'\u02BC', U'\'');
  Words words;
  std::u32string word;
  for (size_t at = 0; at < letters.size(); ++at) {
    const bool is_within = letters[at] == U'\'' && !word.empty() && !parts_words(letters[at + 1]);
    if (is_within || !parts_words(letters[at])) {
      word += letters[at];
    } else if (!word.empty()) {
      words.push_back(std::exchange(word, {}));
    }
  }
  return words;
}

int64_t edit_distance(const Words& from, const Words& to) {
  std::vector<int64_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const std::u32string& word : from) {
    int64_t diagonal = row[0]++;
    for (size_t at = 0; at < to.size(); ++at) {
      const int64_t replacing = diagonal + (word == to[at] ? 0 : 1);
      diagonal = row[at + 1];
      row[at + 1] = std::min({replacing, row[at] + 1, diagonal + 1});
    }
  }
  return row.back();
}

std::string text_in_row(const Tensor& texts, int64_t row) {
  const std::vector<uint8_t> bytes = slice(texts, 0, row, 1).to_vector<uint8_t>();
  return {bytes.begin(), std::ranges::find(bytes, 0)};
}

class WordErrorRate final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    require_ctc_batch(batch);
    const Tensor& output = batch.output().value;
    const int64_t frames = output.dim(1);
    const Tensor scores = reshape(dense_floats(output), {batch.samples * frames, output.dim(2)});
    const Counted counted(batch, {batch.samples, frames});
    const Tensor spellings = squeeze(slice(batch.vocabulary, 0, 0, 1), 0);
    for (int64_t sample = 0; sample < batch.samples; ++sample) {
      std::string heard;
      int64_t previous = kNoClass;
      for (int64_t frame = sample * frames; frame < (sample + 1) * frames; ++frame) {
        if (!counted[frame]) continue;
        const std::span<const float> row = row_of(scores, frame);
        const int64_t best = std::ranges::max_element(row) - row.begin();
        if (best != previous && best < spellings.dim(0)) heard += text_in_row(spellings, best);
        previous = best;
      }
      const Words spoken = words_of_text(text_in_row(batch.labels, sample));
      state.counts[kWordErrors] += edit_distance(spoken, words_of_text(heard));
      state.counts[kSpokenWords] += std::ssize(spoken);
    }
  }

  double result(const MetricState& state) const override {
    return average(static_cast<double>(state.count(kWordErrors)), state.count(kSpokenWords));
  }
  double resolution(const MetricState& state) const override {
    return average(1, state.count(kSpokenWords));
  }

  void check_labels(const MetricInput& /*example*/, const MetricInput& batch,
                    MetricState& seen) const override {
    for (int64_t sample = 0; sample < batch.samples; ++sample) {
      seen.counts[kSpokenWords] += std::ssize(words_of_text(text_in_row(batch.labels, sample)));
    }
  }
  void check_all_labels(const MetricState& seen) const override {
    if (seen.count(kSpokenWords) > 0) return;
    throw InputError("metric wer: the transcripts hold no words; check their column");
  }

 private:
  static void require_ctc_batch(const MetricInput& batch) {
    if (!batch.vocabulary.defined()) {
      throw InputError(
          "needs sound files with transcripts, and a CTC model's vocab.json or tokens.txt; put "
          "that "
          "beside the model, or name it in `preprocess: {vocabulary: FILE}`");
    }
    const auto& output = batch.output();
    if (scores_vocabulary(output.value, batch.vocabulary) && output.value.dim(0) == batch.samples) {
      return;
    }
    throw InputError(
        "needs a CTC model's scores [batch, frames, {}], one for each token of its vocabulary, but "
        "output '{}' is {}; name the right one with the metric's `output`",
        batch.vocabulary.dim(1), output.name, to_string(output.value.shape()));
  }
};

}  // namespace

bool scores_vocabulary(const Tensor& output, const Tensor& vocabulary) {
  // A blank may follow the vocabulary, or the marks of a sentence's start and end.
  constexpr int64_t kMostUnlisted = 2;
  return is_floating(output.dtype()) && output.rank() == 3 && output.dim(2) >= vocabulary.dim(1) &&
         output.dim(2) <= vocabulary.dim(1) + kMostUnlisted;
}

std::unique_ptr<Metric> make_wer(const MetricOptions& options) {
  return std::make_unique<WordErrorRate>(options);
}

}  // namespace wring
