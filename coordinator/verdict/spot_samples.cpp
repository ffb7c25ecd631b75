#include "coordinator/verdict/spot_samples.h"

#include <fmt/format.h>

#include <algorithm>

#include "coordinator/verdict/trial.h"
#include "core/base/arithmetic.h"
#include "core/base/random.h"
#include "core/data/subset.h"
#include "core/graph/index.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kFewestSpotBatches = 2;
constexpr int64_t kMadeUpLength = 32;  // of a dynamic axis but the first
constexpr int64_t kMostMadeUpElements = int64_t{1} << 24U;

class HeldBatches final : public Dataset {
 public:
  void add(Batch batch) {
    batch.index = batch_count();
    batch.first_sample = samples_;
    batch.labels.clear();
    samples_ += batch.samples;
    batch_size_ = std::max(batch_size_, batch.samples);
    batches_.push_back(std::move(batch));
  }

  int64_t sample_count() const override { return samples_; }
  int64_t batch_count() const override { return std::ssize(batches_); }
  int64_t batch_size() const override { return batch_size_; }
  bool has_labels(const std::string& /*array*/) const override { return false; }
  Batch read(int64_t batch) const override { return batches_.at(batch); }
  NamedTensors read_labels(int64_t /*batch*/) const override { return {}; }
  std::string locate_label(int64_t sample) const override {
    return fmt::format("sample {} of those that the result is checked on", sample + 1);
  }

 private:
  std::vector<Batch> batches_;
  int64_t samples_ = 0;
  int64_t batch_size_ = 0;
};

Batch shortened(const Model& model, Batch batch, int64_t rows) {
  std::optional<NamedTensors> inputs = first_rows(model, batch, rows);
  if (!inputs) return batch;
  batch.inputs = *std::move(inputs);
  batch.rows = batch.samples = rows;
  if (batch.mask.defined()) batch.mask = slice(batch.mask, 0, 0, rows);
  for (auto& [input, mask] : batch.input_masks) {
    if (mask.defined()) mask = slice(mask, 0, 0, rows);
  }
  return batch;
}

// The rows of the smallest table that `input` indexes; 0 if there is none.
int64_t rows_indexed_by(const GraphIndex& index, const std::string& input) {
  int64_t rows = 0;
  for (const auto& [node, place] : index.uses(input)) {
    const Tensor* table = index.constant(node->input(0));
    if (node->op != "Gather" || place != 1 || table == nullptr) continue;
    const int64_t own = table->dim(node->integer("axis", 0));
    rows = rows == 0 ? own : std::min(rows, own);
  }
  return rows;
}

// Other integers are 1, which serves as a mask, a length and an index alike.
Tensor make_up(const Shape& shape, DType dtype, int64_t rows_of_table, uint64_t seed) {
  std::vector<double> values(element_count(shape), 1);
  for (size_t at = 0; at < values.size(); ++at) {
    const uint64_t bits = random_bits(seed, at);
    if (is_floating(dtype)) values[at] = 1 - static_cast<double>(bits) * 0x1p-64;
    if (rows_of_table > 0) values[at] = static_cast<double>(bits % rows_of_table);
  }
  return cast(Tensor::of(shape, values), dtype);
}

}  // namespace

std::unique_ptr<Dataset> spot_samples(const Model& model, const Dataset& data, int64_t count) {
  if (count >= std::min(kFewestSpotBatches * data.batch_size(), data.sample_count())) {
    return spread_subset(data, count);
  }
  const int64_t batches = std::min(kFewestSpotBatches, data.batch_count());
  auto held = std::make_unique<HeldBatches>();
  for (int64_t at = 0; at < batches; ++at) {
    held->add(
        shortened(model, data.read(at * data.batch_count() / batches), divide_up(count, batches)));
  }
  return held;
}

std::unique_ptr<Dataset> made_up_samples(const Model& model) {
  const GraphIndex index(model.graph);
  auto held = std::make_unique<HeldBatches>();
  for (int64_t at = 0; at < kFewestSpotBatches; ++at) {
    Batch batch{.samples = 1, .rows = 1};
    for (const std::string& input : model.graph.inputs) {
      std::optional<Shape> shape = known_shape(model, input);
      if (!shape) return nullptr;
      if (!shape->empty() && shape->front() < 0) shape->front() = 1;
      std::ranges::replace(*shape, -1, kMadeUpLength);
      double elements = 1;
      for (const int64_t size : *shape) elements *= static_cast<double>(size);
      if (elements > kMostMadeUpElements) return nullptr;
      const uint64_t seed = random_bits(at, batch.inputs.size());
      batch.inputs[input] =
          make_up(*shape, model.types.at(input).dtype, rows_indexed_by(index, input), seed);
    }
    held->add(std::move(batch));
  }
  return held;
}

}  // namespace wring
