#include "core/data/training_data.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <numeric>

#include "core/base/error.h"
#include "core/base/random.h"
#include "core/data/sample_set.h"

namespace wring {
namespace {

// Every random choice about the data, as a pure function.
class Draws {
 public:
  Draws(const TrainingDataOptions& options, int64_t units)
      : seed_(options.dataset.seed),
        shuffles_(options.shuffle),
        augment_(options.augment),
        count_(units) {}

  Draws only(std::vector<int64_t> units) const {
    Draws part({}, std::ssize(units));
    part.only_ = std::move(units);
    return part;
  }

  Draws without(std::vector<int64_t> units) const {
    Draws part = *this;
    part.count_ -= std::ssize(units);
    for (size_t i = 0; i < units.size(); ++i) units[i] -= static_cast<int64_t>(i);
    part.gaps_ = std::move(units);
    return part;
  }

  int64_t count() const { return count_; }

  int64_t unit_at(int64_t epoch, int64_t position) const {
    if (!only_.empty()) return only_[position];
    const int64_t number = shuffled(epoch, position, count_);
    return number + (std::ranges::upper_bound(gaps_, number) - gaps_.begin());
  }

  // Which of `count` things is at `position`. A Feistel network permutes a power of four, and is
  // applied until the number is in range again, so that no table is kept.
  int64_t shuffled(int64_t epoch, int64_t position, int64_t count) const {
    if (!shuffles_) return position;
    constexpr uint64_t kRounds = 8;
    constexpr unsigned kFewestBits = 3;  // narrower halves mix badly
    const auto limit = static_cast<uint64_t>(count);
    const unsigned bits =
        std::max(static_cast<unsigned>(std::bit_width(limit) + 1) / 2, kFewestBits);
    const uint64_t half = (uint64_t{1} << bits) - 1;
    const uint64_t order = key(Purpose::kOrder, epoch);
    auto number = static_cast<uint64_t>(position);
    do {
      for (uint64_t round = 0; round < kRounds; ++round) {
        const uint64_t low = number & half;
        const uint64_t mixed = (number >> bits) ^ random_bits(random_bits(order, round), low);
        number = (low << bits) | (mixed & half);
      }
    } while (number >= limit);
    return static_cast<int64_t>(number);
  }

  std::vector<Jitter> jitters(int64_t epoch, SampleIndices samples) const {
    std::vector<Jitter> result;
    if (!augment_.any()) return result;
    for (const int64_t sample : samples) {
      const uint64_t own = random_bits(key(Purpose::kJitter, epoch), sample);
      const auto uniform = [&](uint64_t counter) {
        return static_cast<double>(random_bits(own, counter) >> 32U) * 0x1p-32;
      };
      result.push_back({augment_.crop, uniform(0), uniform(1), augment_.flip && uniform(2) < 0.5});
    }
    return result;
  }

 private:
  enum class Purpose : uint8_t { kOrder, kJitter };

  uint64_t key(Purpose purpose, int64_t epoch) const {
    return random_bits(random_bits(seed_, static_cast<uint64_t>(purpose)), epoch);
  }

  uint64_t seed_;
  bool shuffles_;
  Augmentation augment_;
  int64_t count_;
  std::vector<int64_t> only_;
  std::vector<int64_t> gaps_;  // for each unit that is left out, how many come before it and stay
};

void check_within(Positions read, Positions whole) {
  if (read.count < 1 || read.first < whole.first ||
      read.first + read.count > whole.first + whole.count) {
    throw Error("cannot read {} samples from position {} among the {} from {}", read.count,
                read.first, whole.count, whole.first);
  }
}

class ShuffledSamples final : public TrainingData {
 public:
  ShuffledSamples(SampleSet samples, const TrainingDataOptions& options)
      : samples_(std::move(samples)), draws_(options, samples_.count()) {
    const int64_t usual = std::max(samples_.default_batch_size(), fixed_rows().value_or(1));
    batch_size_ = std::min(options.dataset.batch_size.value_or(usual), sample_count());
    // Any two samples may meet in a read, so each is checked beside the first.
    const int64_t at_once = std::min(batch_size_, fixed_rows().value_or(batch_size_));
    for (int64_t first = 0; first < sample_count(); first += at_once) {
      std::vector<int64_t> together(std::min(at_once, sample_count() - first));
      std::iota(together.begin(), together.end(), first);
      if (at_once > 1) together.insert(together.begin(), 0);
      samples_.check(together);
    }
  }

  ShuffledSamples(const ShuffledSamples& whole, Draws part)
      : samples_(whole.samples_),
        draws_(std::move(part)),
        batch_size_(std::min(whole.batch_size_, draws_.count())) {}

  int64_t unit_count() const override { return draws_.count(); }
  std::unique_ptr<TrainingData> only(std::vector<int64_t> units) const override {
    return std::make_unique<ShuffledSamples>(*this, draws_.only(std::move(units)));
  }
  std::unique_ptr<TrainingData> without(std::vector<int64_t> units) const override {
    return std::make_unique<ShuffledSamples>(*this, draws_.without(std::move(units)));
  }

  int64_t sample_count() const override { return draws_.count(); }
  int64_t batch_size() const override { return batch_size_; }
  int64_t batch_count() const override { return (sample_count() - 1) / batch_size_ + 1; }
  Positions batch(int64_t /*epoch*/, int64_t index) const override {
    return {index * batch_size_, std::min(batch_size_, sample_count() - index * batch_size_)};
  }
  std::optional<int64_t> fixed_rows() const override { return samples_.fixed_rows(); }
  std::string why_indivisible() const override { return ""; }

  Batch read(int64_t epoch, int64_t first, int64_t count) const override {
    check_within({first, count}, {0, sample_count()});
    std::vector<int64_t> chosen(count);
    for (int64_t row = 0; row < count; ++row) {
      chosen[row] = draws_.unit_at(epoch, first + row);
    }
    Batch result = samples_.read(chosen, draws_.jitters(epoch, chosen));
    result.index = first / batch_size_;
    result.first_sample = first;
    return result;
  }

  std::shared_ptr<const Dataset> in_file_order() const override {
    return make_batches(samples_, {.batch_size = fixed_rows().value_or(batch_size_)});
  }

  void for_each_file(const FileVisitor& visit) const override { samples_.for_each_file(visit); }
  bool has_labels(const std::string& array) const override { return samples_.has_labels(array); }
  std::string locate_label(int64_t epoch, int64_t position) const override {
    return samples_.locate_label(draws_.unit_at(epoch, position));
  }

 private:
  SampleSet samples_;
  Draws draws_;
  int64_t batch_size_ = 1;
};

class ShuffledFiles final : public TrainingData {
 public:
  ShuffledFiles(std::shared_ptr<const BatchFolder> files, Draws draws)
      : files_(std::move(files)), draws_(std::move(draws)), sample_count_(starts_in(0).back()) {}

  int64_t unit_count() const override { return draws_.count(); }
  std::unique_ptr<TrainingData> only(std::vector<int64_t> units) const override {
    return std::make_unique<ShuffledFiles>(files_, draws_.only(std::move(units)));
  }
  std::unique_ptr<TrainingData> without(std::vector<int64_t> units) const override {
    return std::make_unique<ShuffledFiles>(files_, draws_.without(std::move(units)));
  }

  int64_t sample_count() const override { return sample_count_; }
  int64_t batch_size() const override { return files_->batch_size(); }
  int64_t batch_count() const override { return draws_.count(); }
  Positions batch(int64_t epoch, int64_t index) const override {
    const std::scoped_lock lock(mutex_);
    const std::vector<int64_t>& starts = starts_in(epoch);
    return {starts.at(index), starts.at(index + 1) - starts[index]};
  }
  std::optional<int64_t> fixed_rows() const override { return std::nullopt; }
  std::string why_indivisible() const override { return files_->why_indivisible(); }

  Batch read(int64_t epoch, int64_t first, int64_t count) const override {
    const Place place = find(epoch, first);
    check_within({first, count}, batch(epoch, place.batch));
    std::vector<int64_t> samples(count);
    std::iota(samples.begin(), samples.end(), files_->first_sample(place.file) + place.row);
    Batch result = files_->read_rows(place.file, place.row, count, draws_.jitters(epoch, samples));
    result.index = place.batch;
    result.first_sample = first;
    return result;
  }

  std::shared_ptr<const Dataset> in_file_order() const override { return files_; }

  void for_each_file(const FileVisitor& visit) const override { files_->for_each_file(visit); }
  bool has_labels(const std::string& array) const override { return files_->has_labels(array); }
  std::string locate_label(int64_t epoch, int64_t position) const override {
    const Place place = find(epoch, position);
    return files_->locate_label(files_->first_sample(place.file) + place.row);
  }

 private:
  struct Place {
    int64_t batch;
    int64_t file;
    int64_t row;
  };

  Place find(int64_t epoch, int64_t position) const {
    check_within({position, 1}, {0, sample_count()});
    const std::scoped_lock lock(mutex_);
    const std::vector<int64_t>& starts = starts_in(epoch);
    const int64_t index = std::ranges::upper_bound(starts, position) - starts.begin() - 1;
    return {index, draws_.unit_at(epoch, index), position - starts[index]};
  }

  // The first position of each batch, and then the epoch's length. The caller holds the mutex.
  const std::vector<int64_t>& starts_in(int64_t epoch) const {
    if (epoch_ == epoch) return starts_;
    epoch_ = epoch;
    starts_.assign(1, 0);
    for (int64_t index = 0; index < batch_count(); ++index) {
      starts_.push_back(starts_.back() + files_->samples_in(draws_.unit_at(epoch, index)));
    }
    return starts_;
  }

  std::shared_ptr<const BatchFolder> files_;
  Draws draws_;
  mutable std::mutex mutex_;
  mutable std::optional<int64_t> epoch_;  // that `starts_` describes
  mutable std::vector<int64_t> starts_;
  int64_t sample_count_;
};

}  // namespace

std::unique_ptr<TrainingData> open_training_data(const TrainingDataOptions& options,
                                                 const std::vector<InputSpec>& inputs) {
  OpenedData opened = open_data(options.dataset, inputs);
  std::unique_ptr<TrainingData> data;
  if (opened.samples) {
    data = std::make_unique<ShuffledSamples>(*std::move(opened.samples), options);
  } else {
    const Draws draws(options, opened.folder->batch_count());
    data = std::make_unique<ShuffledFiles>(std::move(opened.folder), draws);
  }
  // Finds arrays that augmentation cannot move.
  if (options.augment.any()) {
    data->read(0, 0, data->why_indivisible().empty() ? 1 : data->batch(0, 0).count);
  }
  return data;
}

}  // namespace wring
