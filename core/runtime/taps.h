#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/runtime/plan.h"

namespace wring {

// A node that passes on its first input, and shows a TappedModel's caller all of its inputs.
Node make_tap(std::string name, std::vector<std::string> inputs, std::string output);

// A model that tells, from one pass back, how its outputs depend on the tensors at its taps. The
// gradient ends at an operator that has none. Threads may run it at once.
class TappedModel {
 public:
  // Is given a gradient with the shape of the tap's first input.
  using OnGradient = std::function<void(const Tensor& gradient)>;
  // Is called each time that a tap, by its position in the list, passes a floating tensor that has
  // elements. What it returns is called on the way back, unless no gradient comes that way.
  using OnTap = std::function<OnGradient(size_t tap, const Tensors& inputs, const Tensor& marks)>;
  // The scalar to go back from, made of the model's outputs.
  using Loss = std::function<Tensor(const std::vector<MarkedTensor>& outputs)>;

  // `taps` names the nodes that make_tap() made. Throws as Executor does.
  TappedModel(const Model& model, const std::vector<std::string>& taps, Device& device);

  void run(const NamedTensors& inputs, PaddingTrace trace, const OnTap& on_tap,
           const Loss& loss) const;

 private:
  Device& device_;
  std::vector<std::string> inputs_;
  Plan plan_;
};

}  // namespace wring
