#include "worker/train/shares.h"

#include <algorithm>

#include "core/base/arithmetic.h"

namespace wring {

ShareReader::ShareReader(const TrainingData& data, int64_t batches, int rank, int ranks)
    : data_(data), batches_(batches), rank_(rank), ranks_(ranks) {}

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
  const int64_t first = whole.first + whole.count * rank_ / ranks_;
  const int64_t end = whole.first + whole.count * (rank_ + 1) / ranks_;
  const int64_t longest_share = divide_up(whole.count, ranks_);
  const int64_t rows = data_.fixed_rows().value_or(longest_share);

  Share share{epoch, whole.count};
  for (int64_t start = first; start < first + longest_share; start += rows) {
    if (start < end) {
      share.pieces.push_back({data_.read(epoch, start, std::min(rows, end - start))});
    } else {
      share.pieces.push_back({data_.read(epoch, whole.first, 1), true});
    }
  }
  return share;
}

Share first_samples(const TrainingData& data) {
  constexpr int64_t kFew = 4;
  const Positions whole = data.batch(0, 0);
  const int64_t count = data.why_indivisible().empty()
                            ? std::min(whole.count, data.fixed_rows().value_or(kFew))
                            : whole.count;
  return {0, count, {{data.read(0, whole.first, count)}}};
}

}  // namespace wring
