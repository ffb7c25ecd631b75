#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/base/blob.h"

namespace wring {

struct JournalEntry {
  std::string label;
  bool is_finished = false;  // if not, the entries after it are parts of it
  Blob state;                // its result, or how far it has come
};

// Before the label of an entry whose state is only what CheckpointStore::keep_apart() gave for it.
inline constexpr char kKeptApart = '@';

// In order of urgency.
enum class CheckpointNeed : uint8_t { kNone, kDue, kInterrupted };

// The coordinator implements it.
class CheckpointStore {
 public:
  virtual ~CheckpointStore() = default;

  // As this rank sees it. The most urgent of the ranks' needs counts.
  virtual CheckpointNeed need() const = 0;
  // A collective, which calls `entries` on one rank. For kInterrupted it does not return.
  virtual void save(CheckpointNeed need,
                    const std::function<std::vector<JournalEntry>()>& entries) = 0;
  // From within `entries`: stores a result once, for every later checkpoint to refer to.
  virtual std::string keep_apart(const Blob& state) = 0;
};

// How a step goes on from a checkpoint. Its code runs again from the start, and asks for the same
// passes in the same order. Those that had finished give their results at once, and the one that
// had not continues. So a step needs no code of its own to be resumed.
//
// Every rank makes the same calls, from the team's thread. With no store, nothing is kept.
class Journal {
 public:
  using Save = std::function<Blob()>;

  // `store` must live until the next call.
  void restart(CheckpointStore* store, std::vector<JournalEntry> earlier = {});

  CheckpointNeed need() const { return store_ != nullptr ? store_->need() : CheckpointNeed::kNone; }
  // A collective.
  void save(CheckpointNeed need);

  // Work in progress, whose state checkpoints hold while this lives. Entries made meanwhile go with
  // it. If `label` is not the checkpoint's next, the rest of the checkpoint is dropped.
  class Scope {
   public:
    // `gather` is a collective that comes before each call of `state`.
    Scope(Journal& journal, std::string label, Save state = {}, std::function<void()> gather = {});
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    // The checkpoint's entry, if it has one.
    std::optional<JournalEntry> take_earlier();
    // Leaves the result in the journal, in place of the work.
    void finish(Save result);

   private:
    Journal& journal_;
    size_t place_;
    std::optional<JournalEntry> earlier_;
    bool was_finished_ = false;
  };

  bool is_active() const { return store_ != nullptr; }

 private:
  struct Entry {
    std::string label;
    bool is_finished = false;
    Save state;
    std::function<void()> gather;
    std::string kept_as;  // on the rank that saves, once the result is kept apart
  };

  CheckpointStore* store_ = nullptr;
  std::vector<Entry> entries_;
  std::deque<JournalEntry> earlier_;  // that have not been asked for yet
};

}  // namespace wring
