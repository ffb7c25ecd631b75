#include "worker/pass/ordered_sum.h"

#include <algorithm>

#include "core/tensor/math.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

// As two ranks share terms.
std::pair<Stretch, Stretch> halves_of(Stretch branch) {
  const int64_t middle = branch.end - branch.size() / 2;
  return {{branch.first, middle}, {middle, branch.end}};
}

Stretch parent_of(Stretch branch, int64_t count) {
  for (Stretch parent{0, count};;) {
    const auto [early, late] = halves_of(parent);
    const Stretch holder = branch.first < early.end ? early : late;
    if (holder == branch) return parent;
    parent = holder;
  }
}

void find_branches(Stretch terms, Stretch within, std::vector<Stretch>& found) {
  if (std::max(terms.first, within.first) >= std::min(terms.end, within.end)) return;
  if (terms.first <= within.first && within.end <= terms.end) return found.push_back(within);
  const auto [early, late] = halves_of(within);
  find_branches(terms, early, found);
  find_branches(terms, late, found);
}

std::vector<std::pair<int, Stretch>> branches_by_rank(int ranks, const Seating& seating,
                                                      int64_t count) {
  std::vector<std::pair<int, Stretch>> all;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const Stretch branch : branches_of(seating.share(rank, count), count)) {
      all.emplace_back(rank, branch);
    }
  }
  return all;
}

}  // namespace

std::vector<Stretch> branches_of(Stretch terms, int64_t count) {
  std::vector<Stretch> found;
  find_branches(terms, {0, count}, found);
  return found;
}

void OrderedSum::add(Stretch branch, Tensor value) {
  std::unique_lock lock(mutex_);
  while (branch.size() < count_) {
    const Stretch parent = parent_of(branch, count_);
    const auto [early, late] = halves_of(parent);
    auto sibling = branches_.extract(branch == early ? late : early);
    if (!sibling) break;
    lock.unlock();
    if (Tensor& other = sibling.mapped(); other.defined()) {
      value = value.defined() ? std::move(value) + std::move(other) : std::move(other);
    }
    branch = parent;
    lock.lock();
  }
  branches_[branch] = std::move(value);
}

Tensors OrderedSum::take_branches() {
  const std::scoped_lock lock(mutex_);
  Tensors values;
  for (auto& [branch, value] : std::exchange(branches_, {})) values.push_back(std::move(value));
  return values;
}

Tensors sum_to_owners(Team& team, const Seating& seating, int64_t count,
                      std::vector<SumForOwner> sums, Device& device) {
  const auto all_branches = branches_by_rank(team.size(), seating, count);
  std::vector<Transfer> sent;
  std::vector<Transfer> received;
  int64_t bytes = 0;
  for (SumForOwner& sum : sums) {
    bytes += element_count(sum.shape) * int64_t{sizeof(float)};
    for (Tensor& branch : sum.branches) {
      if (!branch.defined()) branch = full(sum.shape, 0, DType::kFloat32, device);
      if (sum.owner != team.rank()) sent.push_back({sum.owner, std::move(branch)});
    }
    if (sum.owner != team.rank()) continue;
    for (const auto& [rank, branch] : all_branches) {
      if (rank == team.rank()) continue;
      received.push_back({rank, Tensor::empty(sum.shape, DType::kFloat32, device)});
    }
  }
  const WorkTrace::Span span(team.trace(), WorkTrace::Kind::kSumToOwners, bytes);
  if (team.size() > 1) team.exchange(sent, received, device);
  sent.clear();

  Tensors totals(sums.size());
  auto arrived = received.begin();
  for (size_t at = 0; at < sums.size(); ++at) {
    if (sums[at].owner != team.rank()) continue;
    OrderedSum total(count);
    auto own = sums[at].branches.begin();
    for (const auto& [rank, branch] : all_branches) {
      total.add(branch, std::move(rank == team.rank() ? *own++ : (arrived++)->values));
    }
    totals[at] = std::move(total.take_branches().at(0));
  }
  return totals;
}

void sum_over_ranks(Team& team, std::span<ExactSum> sums) {
  std::vector<int64_t> words;
  for (ExactSum& sum : sums) std::ranges::copy(sum.words(), std::back_inserter(words));
  team.sum(words);
  for (size_t at = 0; at < sums.size(); ++at) {
    std::copy_n(&words[at * ExactSum::kWords], ExactSum::kWords, sums[at].words().begin());
  }
}

}  // namespace wring
