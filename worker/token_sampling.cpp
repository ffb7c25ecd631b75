#include "worker/token_sampling.h"

#include <algorithm>
#include <numeric>

#include "core/base/random.h"
#include "core/files/language/step_graph.h"
#include "core/runtime/narrow_matrices.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

int64_t draw_token(std::span<const float> chances, uint64_t bits) {
  const double share = static_cast<double>(bits >> 11U) * 0x1p-53;
  double left = share * std::accumulate(chances.begin(), chances.end(), 0.0);
  int64_t token = 0;
  for (; token + 1 < std::ssize(chances) && left >= chances[token]; ++token) left -= chances[token];
  return token;
}

// Others would have to be copied, and a model may be larger than memory.
bool has_bfloat16_matrices(const language::LanguageModel& model) {
  return std::ranges::all_of(model.weights, [](const auto& weight) {
    return weight.second.rank() < 2 || weight.second.dtype() == DType::kBFloat16;
  });
}

language::Products products_for(const Device& device) {
  return &device == &host() ? language::Products::kInPieces : language::Products::kWhole;
}

}  // namespace

TokenStepper::TokenStepper(const language::LanguageModel& model, int64_t sequence_length,
                           Device& device, Precision wanted)
    : architecture(model.architecture),
      device(device),
      length(sequence_length),
      precision(has_bfloat16_matrices(model) ? wanted : Precision::kFloat32),
      executor(with_matrices_in(precision,
                                language::build_step_graph(model, length, products_for(device))),
               device, {}, WeightCopies::kPerUse) {}

GrowingSequences::GrowingSequences(const TokenStepper& stepper, int64_t count) : stepper_(stepper) {
  const language::Architecture& model = stepper.architecture;
  // Positions come first in the file, so that each is appended to it.
  const Shape shape{stepper.length, std::ssize(model.blocks), 2,
                    count,          model.key_heads,          model.head_width};
  if (&stepper.device == &host()) {
    file_.emplace("cannot keep the keys and values of the model's own text in", "lower `threads`");
    const std::shared_ptr<const char> bytes = file_->map(0, element_count(shape) * sizeof(float));
    cache_ = Tensor::borrow(bytes, bytes.get(), shape, DType::kFloat32);
  } else {
    cache_ = Tensor::empty(shape, DType::kFloat32, stepper.device);
  }
  cache_ = permute(cache_, {1, 2, 3, 4, 0, 5});
}

Tensor GrowingSequences::cached(int64_t block, int64_t first, int64_t count) const {
  return slice(squeeze(slice(cache_, 0, block, 1), 0), 3, first, count);
}

void GrowingSequences::keep(int64_t block, const Tensor& entry) {
  if (!file_) return assign(cached(block, position_, 1), entry);
  const Tensor dense = row_major(entry);
  file_->append(
      {static_cast<const char*>(dense.address()), static_cast<size_t>(dense.byte_count())});
}

Tensor GrowingSequences::extend(const std::vector<int64_t>& tokens) {
  const std::vector<language::Block>& blocks = stepper_.architecture.blocks;
  NamedTensors inputs{{language::kTokenIds, Tensor::of({std::ssize(tokens), 1}, tokens)},
                      {language::kPosition, Tensor::scalar(position_)}};
  for (int64_t block = 0; block < std::ssize(blocks); ++block) {
    const int64_t window = blocks[block].window;
    const int64_t seen = window > 0 ? std::min(position_, window - 1) : position_;
    inputs[language::cache_input(block)] = cached(block, position_ - seen, seen);
  }
  const PrecisionScope products(stepper_.precision);
  const Tensors outputs = stepper_.executor.run(inputs);
  for (int64_t block = 0; block < std::ssize(blocks); ++block) keep(block, outputs[block + 1]);
  ++position_;
  return squeeze(outputs.front(), 1);
}

Tensor sample_sequences(const TokenStepper& stepper, const std::vector<int64_t>& opening,
                        const std::vector<uint64_t>& seeds) {
  const int64_t count = std::ssize(seeds);
  const int64_t vocabulary = stepper.architecture.vocabulary;
  GrowingSequences sequences(stepper, count);
  std::vector<int64_t> all;
  std::vector<int64_t> tokens(count);
  Tensor chances;
  for (int64_t position = 0; position < stepper.length; ++position) {
    if (position > 0) chances = row_major(to_device(softmax(sequences.extend(tokens), 1), host()));
    for (int64_t row = 0; row < count; ++row) {
      const uint64_t bits = random_bits(seeds[row], position);
      if (position < std::ssize(opening)) {
        tokens[row] = opening[position];
      } else if (position == std::ssize(opening)) {
        tokens[row] = static_cast<int64_t>(bits % vocabulary);
      } else {
        tokens[row] =
            draw_token(chances.values<float>().subspan(row * vocabulary, vocabulary), bits);
      }
    }
    all.insert(all.end(), tokens.begin(), tokens.end());
  }
  return row_major(swap_axes(Tensor::of({stepper.length, count}, all), 0, 1));
}

}  // namespace wring
