#pragma once

#include <string>
#include <vector>

#include "core/runtime/training_problem.h"

namespace wring {

// Parameters that travel between ranks and are updated together, end to end in float32 vectors.
struct Bucket {
  bool decays = true;
  double rate_multiplier = 1;
  size_t members = 0;
  Tensor values;  // replaced by an update, never overwritten
  Tensor gradient;
  // The optimizer's decaying sums of the gradients and of their squares; undefined while zero.
  // Adam's averages are these times 1 - beta, which is left to the scalars to save two passes.
  Tensor first_moment;
  Tensor second_moment;
  Tensor keep;   // bool, false where a mask holds a value at zero; undefined if none does
  Tensor units;  // as in Parameter; undefined if no member has any
};

// The values and gradients of a problem's parameters, on one device.
class ParameterStore {
 public:
  // `parameters` are constants of `model`, in the order in which a forward pass reads them.
  ParameterStore(const Model& model, const std::vector<Parameter>& parameters, Device& device);

  // In the order in which a backward pass completes them.
  std::vector<Bucket>& buckets() { return buckets_; }
  const std::vector<Bucket>& buckets() const { return buckets_; }
  size_t bucket_of(size_t parameter) const { return places_[parameter].bucket; }

  // A tracked view of each parameter.
  Tensors leaves() const;
  // An undefined `gradient` counts as zero.
  void set_gradient(size_t parameter, const Tensor& gradient);
  void add_gradient(size_t parameter, const Tensor& gradient);

  // Takes over the masks of `model`, and applies them to the values.
  void adopt_masks(const Model& model);
  // Zeroes the masked elements of each bucket's values or gradient.
  void apply_masks(Tensor Bucket::* part);

  // The values of each bucket, which later updates leave as they are.
  Tensors values() const;
  // Copies such `values` to the constants of `model`.
  void write(const Tensors& values, Model& model) const;

 private:
  struct Place {
    std::string name;
    Shape shape;
    size_t bucket = 0;
    int64_t offset = 0;

    Tensor in(const Tensor& vector) const;
  };

  std::vector<Place> places_;
  std::vector<Bucket> buckets_;
};

}  // namespace wring
