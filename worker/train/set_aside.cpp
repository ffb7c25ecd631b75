#include "worker/train/set_aside.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/base/random.h"

namespace wring {
namespace {

// The first epoch, in batches that the model can take.
class FirstEpoch final : public Dataset {
 public:
  explicit FirstEpoch(std::unique_ptr<TrainingData> data) : data_(std::move(data)) {
    for (int64_t index = 0; index < data_->batch_count(); ++index) {
      const auto [first, count] = data_->batch(0, index);
      const int64_t rows = data_->fixed_rows().value_or(count);
      for (int64_t done = 0; done < count; done += rows) {
        batches_.push_back({first + done, std::min(rows, count - done)});
      }
    }
  }

  int64_t sample_count() const override { return data_->sample_count(); }
  int64_t batch_count() const override { return std::ssize(batches_); }
  int64_t batch_size() const override {
    return std::ranges::max(batches_, {}, &Positions::count).count;
  }
  bool has_labels(const std::string& array) const override { return data_->has_labels(array); }

  Batch read(int64_t batch) const override {
    Batch result = data_->read(0, batches_.at(batch).first, batches_.at(batch).count);
    result.index = batch;
    return result;
  }
  NamedTensors read_labels(int64_t batch) const override { return read(batch).labels; }
  std::string locate_label(int64_t sample) const override { return data_->locate_label(0, sample); }

 private:
  std::unique_ptr<TrainingData> data_;
  std::vector<Positions> batches_;
};

// A tenth at most, unless that is too few to judge by; then up to a quarter.
int64_t most_to_spare(int64_t samples) {
  constexpr int64_t kEnoughToJudge = 16;
  return std::max(samples / 10, std::min(kEnoughToJudge, samples / 4));
}

}  // namespace

PartedData set_aside(const TrainingData& data, int64_t wanted, uint64_t seed) {
  const int64_t all = data.unit_count();
  if (all == 1) return {data.without({}), std::make_unique<FirstEpoch>(data.only({0})), false};
  const int64_t samples = std::min(wanted, most_to_spare(data.sample_count()));
  const int64_t count = std::max<int64_t>(1, samples / divide_up(data.sample_count(), all));
  // One from each stretch, since files are often sorted by class, or take the classes in turn.
  std::vector<int64_t> units(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = all * i / count;
    const auto length = static_cast<uint64_t>(all * (i + 1) / count - first);
    units[i] = first + static_cast<int64_t>(random_bits(seed, i) % length);
  }
  return {data.without(units), std::make_unique<FirstEpoch>(data.only(units))};
}

}  // namespace wring
