#include "worker/train/shares.h"

#include <algorithm>
#include <bit>

#include "core/base/arithmetic.h"

namespace wring {
namespace {

// About how often a sample meets each weight: once for a token, or for an image's patch of 16
// by 16.
double count_uses_of_weights(const Batch& batch) {
  constexpr double kValuesOfPatch = 768;
  double most = 1;
  for (const auto& [name, input] : batch.inputs) {
    const double values = static_cast<double>(input.size()) / static_cast<double>(batch.rows);
    most = std::max(most, input.dtype() == DType::kInt64 || input.dtype() == DType::kInt32
                              ? values
                              : values / kValuesOfPatch);
  }
  return most;
}

}  // namespace

int64_t choose_micro_batch(const TrainingData& data, std::optional<int64_t> wanted,
                           Device& device) {
  constexpr double kMostMicroBatches = 64;
  if (!data.why_indivisible().empty()) return data.batch_size();
  if (const auto rows = data.fixed_rows()) return std::min(*rows, wanted.value_or(*rows));
  if (wanted) return *wanted;
  const double enough_uses = &device == &host() ? 1024 : 8192;
  const double uses = count_uses_of_weights(data.read(0, data.batch(0, 0).first, 1)) *
                      static_cast<double>(data.batch_size());
  // A power of two is shared evenly by the usual counts of ranks and threads.
  const auto count =
      std::bit_floor(static_cast<uint64_t>(std::clamp(uses / enough_uses, 2.0, kMostMicroBatches)));
  return divide_up(data.batch_size(), static_cast<int64_t>(count));
}

ShareReader::ShareReader(const TrainingData& data, int64_t batches, int64_t micro_batch,
                         const Seating& seating, int rank)
    : data_(data), batches_(batches), micro_batch_(micro_batch), seating_(seating), rank_(rank) {}

Share ShareReader::next() {
  Share share = ahead_.valid() ? ahead_.get() : read(batches_read_);
  if (++batches_read_ < batches_) {
    ahead_ = std::async(std::launch::async, &ShareReader::read, this, batches_read_);
  }
  return share;
}

Share ShareReader::read(int64_t number) const {
  const int64_t epoch = number / data_.batch_count();
  const Positions whole = data_.batch(epoch, number % data_.batch_count());
  Share share{epoch, whole.count, divide_up(whole.count, micro_batch_)};
  const Stretch own = seating_.share(rank_, share.micro_batches);
  for (int64_t first = own.first * micro_batch_; first < own.end * micro_batch_;
       first += micro_batch_) {
    share.own.push_back(
        data_.read(epoch, whole.first + first, std::min(micro_batch_, whole.count - first)));
  }
  return share;
}

Share first_samples(const TrainingData& data) {
  constexpr int64_t kFew = 4;
  const Positions whole = data.batch(0, 0);
  const int64_t count = data.why_indivisible().empty()
                            ? std::min(whole.count, data.fixed_rows().value_or(kFew))
                            : whole.count;
  return {0, count, 1, {data.read(0, whole.first, count)}};
}

}  // namespace wring
