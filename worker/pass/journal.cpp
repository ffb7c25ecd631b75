#include "worker/pass/journal.h"

#include <utility>

namespace wring {
namespace {

// In bytes. A smaller result costs less to write again than a file does.
constexpr size_t kLeastKeptApart = size_t{1} << 20U;

}  // namespace

void Journal::restart(CheckpointStore* store, std::vector<JournalEntry> earlier) {
  store_ = store;
  entries_.clear();
  earlier_.assign(std::move_iterator(earlier.begin()), std::move_iterator(earlier.end()));
}

void Journal::save(CheckpointNeed need) {
  for (const Entry& entry : entries_) {
    if (entry.gather && !entry.is_finished) entry.gather();
  }
  store_->save(need, [this] {
    std::vector<JournalEntry> saved;
    saved.reserve(entries_.size());
    for (auto& [label, is_finished, state, gather, kept_as] : entries_) {
      Blob bytes = state && kept_as.empty() ? state() : Blob();
      if (is_finished && bytes.size() >= kLeastKeptApart) kept_as = store_->keep_apart(bytes);
      saved.push_back(kept_as.empty() ? JournalEntry{label, is_finished, std::move(bytes)}
                                      : JournalEntry{kKeptApart + label, true, kept_as});
    }
    return saved;
  });
}

Journal::Scope::Scope(Journal& journal, std::string label, Save state, std::function<void()> gather)
    : journal_(journal), place_(journal.entries_.size()) {
  std::deque<JournalEntry>& earlier = journal.earlier_;
  if (!earlier.empty() && earlier.front().label == label) {
    was_finished_ = earlier.front().is_finished;
    earlier_ = std::move(earlier.front());
    earlier.pop_front();
  } else {
    earlier.clear();
  }
  journal.entries_.push_back({std::move(label), false, std::move(state), std::move(gather)});
}

Journal::Scope::~Scope() {
  journal_.entries_.resize(place_ + (journal_.entries_[place_].is_finished ? 1 : 0));
  if (!was_finished_) journal_.earlier_.clear();
}

std::optional<JournalEntry> Journal::Scope::take_earlier() { return std::exchange(earlier_, {}); }

void Journal::Scope::finish(Save result) {
  Entry& entry = journal_.entries_[place_];
  entry.is_finished = true;
  entry.state = std::move(result);
}

}  // namespace wring
