#pragma once

#include <span>

#include "compression/language/solving/held_rows.h"
#include "worker/pass/ordered_sum.h"

namespace wring {

// The sum over all batches of left^T right, for some columns of each; one rank wants it.
struct Band {
  Shape shape() const { return {rows.size(), columns.size()}; }

  const HeldRows* left;
  Stretch rows;  // columns of `left`
  const HeldRows* right;
  Stretch columns;
  int owner;
};

// Sums bands over the ranks' batches. A result is the same at any count of ranks and threads.
class BandSums {
 public:
  // The references must outlive it.
  BandSums(const Pass& pass, const Seating& seating, int64_t batches)
      : pass_(pass), seating_(seating), batches_(batches) {}

  int64_t batches() const { return batches_; }

  // How many of `bands` to sum at once: some for every thread, and no more than little memory
  // takes.
  size_t count_wave(std::span<const Band> bands) const;

  // This rank's part of the work, which needs no other.
  std::vector<SumForOwner> sum_own(std::span<const Band> bands) const;
  // A collective, as sum_to_owners().
  Tensors send(std::vector<SumForOwner> own) const;
  // Both, a wave at a time.
  Tensors sum(std::span<const Band> bands) const;

  // Of the memory for a wave, unless there are many threads.
  static constexpr int64_t kBytesOfWave = int64_t{64} << 20U;

 private:
  const Pass& pass_;
  const Seating& seating_;
  int64_t batches_;
};

}  // namespace wring
