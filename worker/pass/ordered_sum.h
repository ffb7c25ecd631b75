#pragma once

#include <map>
#include <mutex>

#include "core/stats/exact_sum.h"
#include "core/tensor/tensor.h"
#include "worker/pass/seating.h"

// Floating-point sums that are the same whoever computes which term, and whenever. The terms are
// numbered, and always added as one tree, which halves them again and again. A rank adds up the
// whole branches among its own terms, and those meet at the rank that wants the sum.
namespace wring {

// The largest branches that make up `terms`, in order, in a sum of `count`.
std::vector<Stretch> branches_of(Stretch terms, int64_t count);

// Some branches of one sum. An undefined tensor is zero, so a zero's sign may depend on who added
// what. Threads may add at once.
class OrderedSum {
 public:
  explicit OrderedSum(int64_t count) : count_(count) {}

  void add(Stretch branch, Tensor value);
  // Those of the largest branches that have been added, in order.
  Tensors take_branches();

 private:
  int64_t count_;
  std::mutex mutex_;
  std::map<Stretch, Tensor> branches_;
};

struct SumForOwner {
  int owner;
  Shape shape;
  Tensors branches;  // float32 and row-major: those of this rank's share of the terms
};

// A collective, for sums of `count` terms on `device`, which `seating` shares out. Returns each sum
// that this rank owns, and an undefined tensor for each other.
Tensors sum_to_owners(Team& team, const Seating& seating, int64_t count,
                      std::vector<SumForOwner> sums, Device& device);

// A collective, for a few numbers that every rank wants: adds to each its counterparts.
void sum_over_ranks(Team& team, std::span<ExactSum> sums);

}  // namespace wring
