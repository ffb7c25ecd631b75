#include "core/data/sample_set.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <queue>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/random.h"

namespace wring {
namespace {

// A default batch holds up to this many elements of its largest input.
constexpr int64_t kDefaultBatchElements = 1 << 20;
constexpr int64_t kMaxDefaultBatchSize = 64;
// A model turns each token into a vector of about this length.
constexpr int64_t kElementsPerToken = 1024;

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
  return fixed->shape->at(0);
}

class BatchedDataset final : public Dataset {
 public:
  BatchedDataset(SampleSet samples, const DatasetOptions& options) : samples_(std::move(samples)) {
    const int64_t wanted = options.batch_size.value_or(samples_.default_batch_size());
    batch_size_ = samples_.fixed_rows().value_or(std::min(wanted, samples_.count()));
    if (samples_.fixed_rows() && options.batch_size && wanted != batch_size_) {
      log_info(
          fmt::format("{}: the model's batch size is fixed at {}, which replaces batch_size {}",
                      options.path.string(), batch_size_, wanted));
    }
    for (int64_t batch = 0; batch < batch_count(); ++batch) samples_.check(samples_of(batch));
  }

  int64_t sample_count() const override { return samples_.count(); }
  int64_t batch_count() const override { return (sample_count() - 1) / batch_size_ + 1; }
  int64_t batch_size() const override { return batch_size_; }
  bool has_labels(const std::string& array) const override { return samples_.has_labels(array); }

  Batch read(int64_t batch) const override {
    Batch result = samples_.read(samples_of(batch));
    result.index = batch;
    result.first_sample = batch * batch_size_;
    return result;
  }

  NamedTensors read_labels(int64_t batch) const override {
    return samples_.read_labels(samples_of(batch));
  }

  std::string locate_label(int64_t sample) const override { return samples_.locate_label(sample); }
  void for_each_file(const FileVisitor& visit) const override { samples_.for_each_file(visit); }

 private:
  std::vector<int64_t> samples_of(int64_t batch) const {
    if (batch < 0 || batch >= batch_count()) {
      throw Error("batch {} is not among the data set's {}", batch, batch_count());
    }
    const int64_t first = batch * batch_size_;
    std::vector<int64_t> samples(std::min(batch_size_, sample_count() - first));
    std::iota(samples.begin(), samples.end(), first);
    return samples;
  }

  SampleSet samples_;
  int64_t batch_size_ = 1;
};

}  // namespace

SampleSet::SampleSet(std::unique_ptr<const SampleSource> source, InputBinding binding,
                     const DatasetOptions& options)
    : source_(std::move(source)),
      binding_(std::move(binding)),
      origin_(options.path.string()),
      layout_(options.preprocess.layout),
      fixed_rows_(fixed_batch_size(*source_, binding_, options)),
      count_(std::min(source_->count() - options.skip, options.limit.value_or(source_->count()))) {
  if (source_->count() == 0)
    throw InputError("{}: there are no samples; give data with at least one", origin_);
  require_rest(options, count_);
  if (count_ < source_->count()) {
    chosen_ = draw(source_->count(), options.skip + count_, options.seed);
    chosen_.erase(chosen_.begin(), chosen_.begin() + options.skip);
    std::ranges::sort(chosen_);
  }
}

int64_t SampleSet::default_batch_size() const {
  int64_t size = kMaxDefaultBatchSize;
  for (const auto& [name, elements] : source_->sample_sizes()) {
    if (!elements) return 1;
    const DType dtype = binding_.input(name).dtype;
    const bool tokens = dtype == DType::kInt64 || dtype == DType::kInt32;
    const int64_t budget = kDefaultBatchElements / (tokens ? kElementsPerToken : 1);
    size = std::clamp<int64_t>(budget / std::max<int64_t>(*elements, 1), 1, size);
  }
  return std::bit_floor(static_cast<uint64_t>(size));
}

void SampleSet::check(std::vector<int64_t> samples) const {
  source_->check(in_source(std::move(samples)));
}

Batch SampleSet::read(std::vector<int64_t> samples, std::vector<Jitter> jitters) const {
  samples = in_source(std::move(samples));
  Batch result{.samples = std::ssize(samples), .rows = fixed_rows_.value_or(std::ssize(samples))};
  if (result.samples > result.rows) {
    throw Error("cannot read {} samples for a model that takes {}", result.samples, result.rows);
  }
  const auto for_source = [&] { return source_->places_images() ? Jitters(jitters) : Jitters(); };
  result.labels = source_->read_labels(samples, for_source());
  samples.resize(result.rows, samples.back());
  if (!jitters.empty()) jitters.resize(result.rows, jitters.back());
  result.inputs = source_->read_inputs(samples, for_source());
  result.mask = source_->read_mask(samples);
  if (!jitters.empty() && !source_->places_images())
    jitter_arrays(result, jitters, layout_, origin_);
  binding_.complete(result);
  return result;
}

NamedTensors SampleSet::read_labels(std::vector<int64_t> samples) const {
  return source_->read_labels(in_source(std::move(samples)), {});
}

std::string SampleSet::locate_label(int64_t sample) const {
  return source_->locate_label(in_source({sample})[0]);
}

void SampleSet::for_each_file(const FileVisitor& visit) const {
  for (int64_t sample = 0; sample < count_; ++sample) {
    source_->for_each_file(chosen_.empty() ? sample : chosen_[sample], visit);
  }
}

std::vector<int64_t> SampleSet::in_source(std::vector<int64_t> samples) const {
  if (chosen_.empty()) return samples;
  for (int64_t& sample : samples) sample = chosen_.at(sample);
  return samples;
}

std::unique_ptr<Dataset> make_batches(SampleSet samples, const DatasetOptions& options) {
  return std::make_unique<BatchedDataset>(std::move(samples), options);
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

void require_rest(const DatasetOptions& options, int64_t left) {
  if (left > 0) return;
  throw InputError("{}: `skip: {}` leaves no samples; give a smaller one", options.path.string(),
                   options.skip);
}

}  // namespace wring
