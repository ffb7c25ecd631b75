#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/data/dataset.h"
#include "core/tensor/precision.h"
#include "worker/pass/progress.h"

namespace wring {

class Journal;
class Team;

// What a pass adds up. It is gathered for each checkpoint and at the end.
struct PassTotal {
  // A collective, which brings together what the ranks' threads have made since the last call.
  // Unless it is the last, only rank 0 need have the total.
  std::function<void(bool is_last)> gather;
  std::function<std::string()> save;              // on rank 0
  std::function<void(std::string_view)> restore;  // on every rank, before any batch
};

using ReadBatch = std::function<Batch(int64_t number)>;

// How one rank goes through its share of a data set.
struct Pass {
  Team& team;
  Journal& journal;
  const AnnouncePass& announce;  // may be null
  Device& device;
  int threads;
  Precision precision = Precision::kFloat32;  // of the products of training and packing

  // A collective, for long work between passes: saves a checkpoint if one is due, or the job is
  // interrupted.
  void checkpoint_if_needed() const;

  // A collective, for use inside Team::guard. Calls `process` for each batch that this rank is
  // dealt, with a number below `threads` that no concurrent call has, and never while `total` is
  // gathered. If a batch fails on any rank, all stop after the batches that they have begun.
  void run(const std::string& activity, const Dataset& data, const PassTotal& total,
           const std::function<void(int thread, const Batch& batch)>& process) const;

  // The same, for batches of which the ranks hold something from pass to pass: each goes to the
  // same rank every time, and `read` gives it. With no `total`, the pass only makes what they hold.
  // No checkpoint has that, so such a pass always goes through every batch.
  void run_held(const std::string& activity, const Dataset& data, const ReadBatch& read,
                const PassTotal* total, const std::function<void(const Batch&)>& process) const;

  // As run(), for `count` tasks. These are long, so they go on while `total` is gathered, and one
  // whose result is in a checkpoint may yet be run again.
  void run_tasks(const std::string& activity, int64_t count, const PassTotal& total,
                 const std::function<void(int64_t task)>& process) const;

  // No collective: this rank's threads go through `count` tasks that a Seating gave it.
  void run_own_tasks(const std::string& activity, int64_t count,
                     const std::function<void(int64_t task)>& process) const;
};

}  // namespace wring
