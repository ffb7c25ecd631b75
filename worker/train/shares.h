#pragma once

#include <cstdint>
#include <future>
#include <vector>

#include "core/data/training_data.h"

namespace wring {

// One rank's part of one global batch.
struct Share {
  struct Piece {
    Batch batch;
    bool stands_in = false;  // it only keeps this rank in step with the others, and must not count
  };

  int64_t epoch = 0;
  int64_t global_samples = 0;
  // As many on every rank: one, unless the model's batch size is fixed and less than a share.
  std::vector<Piece> pieces;
};

// Gives a rank a run of consecutive positions from each global batch, epoch after epoch, and reads
// each share while the one before it is in use.
class ShareReader {
 public:
  // It gives `batches` shares in all. `data` must outlive the reader.
  ShareReader(const TrainingData& data, int64_t batches, int rank, int ranks);

  int64_t batches_read() const { return batches_read_; }
  Share next();
  // Before the first share: starts as if it had given `batches`.
  void skip(int64_t batches) { batches_read_ = batches; }

 private:
  Share read(int64_t number) const;

  const TrainingData& data_;
  int64_t batches_;
  int64_t rank_;
  int64_t ranks_;
  int64_t batches_read_ = 0;
  std::future<Share> ahead_;  // last, so that it is waited for first
};

// A few samples from the start of training.
Share first_samples(const TrainingData& data);

}  // namespace wring
