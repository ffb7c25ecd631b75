#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"
#include "core/runtime/padding.h"

// A batch's padding (masked positions, and rows that repeat a sample) at both ends of a run. The
// executor follows it in between.
namespace wring {

// Marks the padding in a model's inputs. Threads may share it.
class PaddingFinder {
 public:
  // Give it the whole model, even if only a part will run: where several axes of an input are as
  // long as the mask, the layers tell which one holds the positions.
  explicit PaddingFinder(Model model) : model_(std::move(model)) {}

  PaddingTrace trace(const Batch& batch) const;

 private:
  // An input's mask, and the axes at which its positions may start.
  struct Placing {
    Tensor mask;
    std::vector<int64_t> axes;
  };
  using Placings = std::map<std::string, Placing>;
  using Axes = std::map<std::string, int64_t>;

  Placings find_placings(const Batch& batch) const;
  Axes choose_axes(const Placings& placings, const NamedTensors& inputs) const;
  Axes try_axes(const Placings& placings, const NamedTensors& inputs) const;

  Model model_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, Axes> chosen_;  // by the shapes of the inputs and their masks
};

// A tensor as metrics and losses see it.
struct CountedTensor {
  Tensor value;  // without the repeated rows
  Tensor valid;  // bool, false at padding, which broadcasts to `value`; undefined if there is none
};
CountedTensor without_repeats(const MarkedTensor& x, const Batch& batch);

// The batch's mask without the repeated rows; undefined if it has none.
Tensor mask_of_samples(const Batch& batch);

// As CountedTensor::valid, for labels or scores of shape `positions`. If those are the positions of
// `output`, with or without an axis of classes, its padding is theirs. Otherwise, or with no
// output, `mask` is placed on them by shape.
Tensor valid_positions(const CountedTensor& output, const Tensor& mask, const Shape& positions);

// The first input of `model` that holds integers and is not a mask, or "".
std::string token_input(const Model& model);

}  // namespace wring
