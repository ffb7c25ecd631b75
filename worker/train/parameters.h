#pragma once

#include <atomic>
#include <deque>

#include "core/runtime/training_problem.h"
#include "worker/pass/ordered_sum.h"

namespace wring {

// Ranks share a bucket in runs of so many elements, each of which adds one term to a norm.
inline constexpr int64_t kElementsOfRun = 256;

// What one rank updates of some parameters that lie end to end: float32 vectors.
struct Shard {
  bool decays = true;
  double rate_multiplier = 1;
  Tensor values;    // replaced by an update, never overwritten
  Tensor gradient;  // undefined between steps
  // The optimizer's decaying sums of the gradients and of their squares; undefined while zero.
  // Adam's averages are these times 1 - beta, which is left to the scalars to save two passes.
  Tensor first_moment;
  Tensor second_moment;
  Tensor earlier_values;  // before the last update
  Tensor keep;            // bool, false where a mask holds a value at zero; undefined if none does
  Tensor units;           // as in Parameter; undefined if no member has any
};

// A problem's parameters on one device, in buckets that travel between ranks whole. Every rank has
// all the values, and one shard of each bucket.
class ParameterStore {
 public:
  // `parameters` are constants of `model`, in the order in which a forward pass reads them. The
  // references must outlive the store.
  ParameterStore(const Model& model, const std::vector<Parameter>& parameters, Team& team,
                 Device& device);

  // By bucket, in the order in which a backward pass completes them.
  std::vector<Shard>& shards() { return shards_; }

  // A tracked view of each parameter.
  Tensors leaves() const;
  // A collective. Gives every rank the values that the shards have now.
  void share_values();
  // Takes over the masks of `model`, and applies them to the values.
  void adopt_masks(const Model& model);
  // Copies the values to the constants of `model`.
  void write(Model& model) const;

  // A collective. On rank 0, a bucket's values, two moments and earlier values; and the reverse,
  // which every rank does by itself.
  Tensors gather_state(size_t bucket);
  void restore(size_t bucket, const Tensors& state);

  // The gradients of one batch, on their way to the shards.
  class Gradients {
   public:
    // The references must outlive it.
    Gradients(ParameterStore& store, const Seating& seating, int64_t micro_batches);

    // Threads call it at once, for each parameter and each of this rank's micro-batches. An
    // undefined `gradient` is zero. Returns the bucket that it completes, if any.
    std::optional<size_t> add(int64_t micro_batch, size_t parameter, Tensor gradient);
    // A collective, for a complete bucket. Adds the sum over all ranks to each shard's gradient.
    void send(size_t bucket);

   private:
    ParameterStore& store_;
    const Seating& seating_;
    int64_t micro_batches_;
    std::deque<OrderedSum> sums_;               // by parameter
    std::deque<std::atomic<int64_t>> awaited_;  // by bucket
    std::vector<Tensors> branches_;             // likewise
  };

 private:
  struct Place {
    std::string name;
    Shape shape;
    size_t bucket = 0;
    int64_t offset = 0;

    Tensor in(const Tensor& vector) const;
  };

  struct Bucket {
    std::vector<size_t> members;
    int64_t size = 0;
    Tensor values;
  };

  // A view of the part of a bucket's vector that is a rank's shard; and this rank's, by itself.
  Tensor part_of(const Tensor& vector, int rank) const;
  Tensor own_copy(const Tensor& vector) const;
  // A bucket's vector, from a tensor for each member, or `otherwise` where that is undefined.
  Tensor joined(const Bucket& bucket, Tensors members, double otherwise, DType dtype) const;

  Team& team_;
  Device& device_;
  std::vector<Place> places_;
  std::vector<Bucket> buckets_;
  std::vector<Shard> shards_;
};

}  // namespace wring
