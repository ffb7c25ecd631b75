#pragma once

#include <map>
#include <string>
#include <unordered_set>
#include <vector>

#include "core/runtime/segmenter.h"
#include "core/runtime/taps.h"

namespace wring {

// A node of the main graph. Its tap is shown its first output, and then one of its inputs.
struct NodeTap {
  std::string node;
  size_t input;
};

// As TappedModel, in the memory of one segment. On the way forward it keeps only what crosses the
// cuts, mostly on disk, and on the way back it runs each segment again. It follows no padding.
class SegmentedTaps {
 public:
  // From the model's first output, the gradient there.
  using Start = std::function<Tensor(const Tensor& output)>;

  // A segment begins at each node of `cuts`, which are in execution order.
  SegmentedTaps(const Model& model, const std::vector<std::string>& cuts,
                const std::vector<NodeTap>& taps, Device& device);

  // Threads may call it at once.
  void run(const NamedTensors& inputs, const TappedModel::OnTap& on_tap, const Start& start) const;

 private:
  // A slice, with taps at its nodes, and then at the inputs that gradients leave by.
  struct TappedSlice {
    Model model;
    std::vector<std::string> taps;
    std::vector<size_t> places;  // of the former, among all the taps
    std::vector<std::string> crossing;
  };

  TappedSlice tapped(Model slice) const;
  // Takes the gradients at the slice's outputs from `gradients`, and adds those at its inputs.
  void go_back(const Model& slice, const Tensors& inputs, const TappedModel::OnTap& on_tap,
               const Start& start, NamedTensors& gradients) const;

  Device& device_;
  int64_t weight_bytes_;
  std::vector<Model> slices_;
  std::map<std::string, std::pair<size_t, size_t>> taps_;  // by node: its place, and its input
  std::unordered_set<std::string> after_taps_;             // tensors
};

}  // namespace wring
