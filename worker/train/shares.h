#pragma once

#include <future>
#include <optional>
#include <vector>

#include "core/data/training_data.h"
#include "worker/pass/seating.h"

namespace wring {

// One rank's part of one global batch.
struct Share {
  int64_t epoch = 0;
  int64_t global_samples = 0;
  int64_t micro_batches = 1;  // of all ranks
  std::vector<Batch> own;     // those that the seating gives this rank
};

// The most samples in a micro-batch: `wanted` as far as the data allows, or else enough to repay
// reading the weights for them. It depends on no count of ranks or threads.
int64_t choose_micro_batch(const TrainingData& data, std::optional<int64_t> wanted, Device& device);

// Cuts each global batch into micro-batches, epoch after epoch, and reads a rank's share of them
// while the one before it is in use.
class ShareReader {
 public:
  // It gives `batches` shares in all. The references must outlive the reader.
  ShareReader(const TrainingData& data, int64_t batches, int64_t micro_batch,
              const Seating& seating, int rank);

  int64_t batches_read() const { return batches_read_; }
  Share next();
  // Before the first share: starts as if it had given `batches`.
  void skip(int64_t batches) { batches_read_ = batches; }

 private:
  Share read(int64_t number) const;

  const TrainingData& data_;
  int64_t batches_;
  int64_t micro_batch_;
  const Seating& seating_;
  int rank_;
  int64_t batches_read_ = 0;
  std::future<Share> ahead_;  // last, so that it is waited for first
};

// A few samples from the start of training, as a whole batch.
Share first_samples(const TrainingData& data);

}  // namespace wring
