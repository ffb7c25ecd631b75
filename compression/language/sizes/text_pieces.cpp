#include "compression/language/sizes/text_pieces.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

constexpr int64_t kTokensOfPiece = 512;
constexpr int64_t kFewestPieces = 4;

struct BatchRows {
  int64_t batch;
  int64_t first_row;
  int64_t rows;
};

int64_t sequence_length_of(const Batch& batch) {
  int64_t length = 1;
  for (const auto& [name, input] : batch.inputs) {
    if (input.rank() == 2) length = std::max(length, input.dim(1));
  }
  return length;
}

class TextPieces final : public Dataset {
 public:
  TextPieces(const Dataset& whole, std::vector<BatchRows> pieces)
      : whole_(whole), pieces_(std::move(pieces)) {
    for (const BatchRows& piece : pieces_) samples_ += piece.rows;
  }

  int64_t sample_count() const override { return samples_; }
  int64_t batch_count() const override { return std::ssize(pieces_); }
  int64_t batch_size() const override {
    return std::ranges::max(pieces_, {}, &BatchRows::rows).rows;
  }
  bool has_labels(const std::string& /*array*/) const override { return false; }
  NamedTensors read_labels(int64_t /*batch*/) const override { return {}; }
  std::string locate_label(int64_t sample) const override { return whole_.locate_label(sample); }

  Batch read(int64_t number) const override {
    const BatchRows& piece = pieces_[number];
    Batch batch = whole_.read(piece.batch);
    const auto cut = [&](Tensor& x) {
      if (!x.defined() || x.rank() == 0 || x.dim(0) != batch.rows) return;
      x = slice(x, 0, piece.first_row, piece.rows);
    };
    cut(batch.mask);
    for (NamedTensors* tensors : {&batch.inputs, &batch.input_masks}) {
      for (auto& [name, x] : *tensors) cut(x);
    }
    batch.labels.clear();
    batch.index = number;
    batch.first_sample += piece.first_row;
    batch.samples = std::min(batch.samples, piece.rows);
    batch.rows = piece.rows;
    return batch;
  }

 private:
  const Dataset& whole_;
  std::vector<BatchRows> pieces_;
  int64_t samples_ = 0;
};

}  // namespace

std::unique_ptr<Dataset> spread_tokens(const Dataset& text, const std::vector<InputSpec>& inputs,
                                       int64_t tokens) {
  const bool may_cut = std::ranges::all_of(inputs, [](const InputSpec& input) {
    return !input.shape || input.shape->empty() || input.shape->front() < 0;
  });
  std::vector<BatchRows> all;
  int64_t total = 0;
  for (int64_t number = 0; number < text.batch_count(); ++number) {
    const Batch batch = text.read(number);
    const int64_t length = sequence_length_of(batch);
    const int64_t rows = may_cut ? std::max<int64_t>(kTokensOfPiece / length, 1) : batch.rows;
    for (int64_t first = 0; first < batch.rows; first += rows) {
      all.push_back({number, first, std::min(rows, batch.rows - first)});
    }
    total += batch.rows * length;
  }
  const int64_t wanted = std::max(divide_up(tokens * std::ssize(all), total), kFewestPieces);
  std::vector<BatchRows> chosen(std::min(wanted, std::ssize(all)));
  for (size_t at = 0; at < chosen.size(); ++at) {
    chosen[at] = all[(2 * at + 1) * all.size() / (2 * chosen.size())];
  }
  return std::make_unique<TextPieces>(text, std::move(chosen));
}

}  // namespace wring
