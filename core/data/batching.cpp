#include <algorithm>
#include <bit>
#include <queue>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/random.h"
#include "core/data/source.h"

namespace wring {
namespace {

// A default batch holds up to this many elements of its largest input.
constexpr int64_t kDefaultBatchElements = 1 << 20;
constexpr int64_t kMaxDefaultBatchSize = 64;
// A model turns each token into a vector of about this length.
constexpr int64_t kElementsPerToken = 1024;

int64_t default_batch_size(const SampleSource& source, const InputBinding& binding) {
  int64_t size = kMaxDefaultBatchSize;
  for (const auto& [name, elements] : source.sample_sizes()) {
    if (!elements) return 1;
    const DType dtype = binding.input(name).dtype;
    const bool tokens = dtype == DType::kInt64 || dtype == DType::kInt32;
    const int64_t budget = kDefaultBatchElements / (tokens ? kElementsPerToken : 1);
    size = std::clamp<int64_t>(budget / std::max<int64_t>(*elements, 1), 1, size);
  }
  return std::bit_floor(static_cast<uint64_t>(size));
}

std::optional<int64_t> fixed_batch_size(const SampleSource& source, const InputBinding& binding,
                                        const DatasetOptions& options) {
  const InputSpec* fixed = nullptr;
  for (const auto& [name, elements] : source.sample_sizes()) {
    const InputSpec& input = binding.input(name);
    if (!input.shape || input.shape->at(0) <= 0) continue;
    if (fixed != nullptr && fixed->shape->at(0) != input.shape->at(0)) {
      throw InputError(
          "{}: the model's inputs '{}' {} and '{}' {} differ on axis 0, so it cannot count samples "
          "in both; give a folder of .npz files, one batch each",
          options.path.string(), fixed->name, to_string(*fixed->shape), name,
          to_string(*input.shape));
    }
    fixed = &input;
  }
  if (fixed == nullptr) return std::nullopt;
  const int64_t size = fixed->shape->at(0);
  if (options.batch_size.value_or(size) != size) {
    log_info(fmt::format("{}: the model's batch size is fixed at {}, which replaces batch_size {}",
                         options.path.string(), size, *options.batch_size));
  }
  return size;
}

class BatchedDataset final : public Dataset {
 public:
  BatchedDataset(std::unique_ptr<const SampleSource> source, InputBinding binding,
                 const DatasetOptions& options)
      : source_(std::move(source)),
        binding_(std::move(binding)),
        fixed_rows_(fixed_batch_size(*source_, binding_, options)),
        count_(std::min(source_->count(), options.limit.value_or(source_->count()))) {
    if (count_ == 0) {
      throw InputError("{}: there are no samples; give data with at least one",
                       options.path.string());
    }
    if (count_ < source_->count()) {
      chosen_ = draw(source_->count(), count_, options.seed);
      std::ranges::sort(chosen_);
    }
    const int64_t wanted = options.batch_size.value_or(default_batch_size(*source_, binding_));
    batch_size_ = fixed_rows_.value_or(std::min(wanted, count_));
    for (int64_t batch = 0; batch < batch_count(); ++batch) source_->check(samples_of(batch));
  }

  int64_t sample_count() const override { return count_; }
  int64_t batch_count() const override { return (count_ - 1) / batch_size_ + 1; }
  int64_t batch_size() const override { return batch_size_; }
  bool has_labels(const std::string& array) const override { return source_->has_labels(array); }

  Batch read(int64_t batch) const override {
    std::vector<int64_t> samples = samples_of(batch);
    Batch result{.index = batch,
                 .first_sample = batch * batch_size_,
                 .samples = std::ssize(samples),
                 .rows = fixed_rows_.value_or(std::ssize(samples)),
                 .labels = source_->read_labels(samples)};
    samples.resize(result.rows, samples.back());
    result.inputs = source_->read_inputs(samples);
    result.mask = source_->read_mask(samples);
    binding_.add_constants(result.rows, result.inputs);
    return result;
  }

  NamedTensors read_labels(int64_t batch) const override {
    return source_->read_labels(samples_of(batch));
  }

  std::string locate_label(int64_t sample) const override {
    return source_->locate_label(in_source(sample));
  }

 private:
  int64_t in_source(int64_t sample) const { return chosen_.empty() ? sample : chosen_.at(sample); }

  std::vector<int64_t> samples_of(int64_t batch) const {
    if (batch < 0 || batch >= batch_count()) {
      throw Error("batch {} is not among the data set's {}", batch, batch_count());
    }
    const int64_t first = batch * batch_size_;
    std::vector<int64_t> samples(std::min(batch_size_, count_ - first));
    for (int64_t row = 0; row < std::ssize(samples); ++row) samples[row] = in_source(first + row);
    return samples;
  }

  std::unique_ptr<const SampleSource> source_;
  InputBinding binding_;
  std::optional<int64_t> fixed_rows_;
  int64_t count_;
  int64_t batch_size_ = 1;
  std::vector<int64_t> chosen_;  // empty if every sample is used
};

}  // namespace

std::unique_ptr<Dataset> make_batches(std::unique_ptr<const SampleSource> source,
                                      InputBinding binding, const DatasetOptions& options) {
  return std::make_unique<BatchedDataset>(std::move(source), std::move(binding), options);
}

std::vector<int64_t> draw(int64_t count, int64_t wanted, uint64_t seed) {
  // Keeps the numbers with the least random keys, in memory that does not grow with `count`.
  std::priority_queue<std::pair<uint64_t, int64_t>> least;
  for (int64_t number = 0; number < count; ++number) {
    const std::pair entry(random_bits(seed, number), number);
    if (std::ssize(least) < wanted || entry < least.top()) least.push(entry);
    if (std::ssize(least) > wanted) least.pop();
  }
  std::vector<int64_t> numbers(least.size());
  for (; !least.empty(); least.pop()) numbers[least.size() - 1] = least.top().second;
  return numbers;
}

}  // namespace wring
