#include "worker/pass/journal.h"

#include <utility>

namespace wring {

void Journal::restart(CheckpointStore* store, std::vector<JournalEntry> earlier) {
  store_ = store;
  entries_.clear();
  earlier_.assign(std::move_iterator(earlier.begin()), std::move_iterator(earlier.end()));
}

void Journal::save(CheckpointNeed need) {
  store_->save(need, [this] {
    std::vector<JournalEntry> saved;
    saved.reserve(entries_.size());
    for (const auto& [label, is_finished, state] : entries_) {
      saved.push_back({label, is_finished, state ? state() : ""});
    }
    return saved;
  });
}

Journal::Scope::Scope(Journal& journal, std::string label, Save state)
    : journal_(journal), place_(journal.entries_.size()) {
  std::deque<JournalEntry>& earlier = journal.earlier_;
  if (!earlier.empty() && earlier.front().label == label) {
    was_finished_ = earlier.front().is_finished;
    earlier_ = std::move(earlier.front());
    earlier.pop_front();
  } else {
    earlier.clear();
  }
  journal.entries_.push_back({std::move(label), false, std::move(state)});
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
