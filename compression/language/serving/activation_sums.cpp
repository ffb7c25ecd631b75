#include "compression/language/serving/activation_sums.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/runtime/executor.h"
#include "core/tensor/finite.h"
#include "quant/layer.h"

namespace wring {

Tensors sum_over_activations(const std::string& activity, Model model,
                             const std::vector<std::string>& tensors,
                             const std::vector<Shape>& shapes, const ActivationTerm& term,
                             const Dataset& text, Worker& worker) {
  remove_activation_rounding(model);
  const std::string last = std::ranges::find(model.graph.nodes, "lm_head", &Node::name)->input(0);
  const Executor executor(with_outputs(std::move(model), {last}), worker.device(), tensors,
                          WeightCopies::kPerUse);
  const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
    executor.run(batch.inputs, [&](size_t tensor, const Tensor& x) {
      if (x.size() > 0) add(tensor, term(batch, tensor, x));
    });
  };
  Tensors sums = worker.sum(activity, text, shapes, DType::kFloat32, process);
  for (size_t at = 0; at < sums.size(); ++at) {
    if (is_finite(sums[at])) continue;
    throw InputError("the model's values are not finite at '{}'; check the model's files",
                     tensors[at]);
  }
  return sums;
}

}  // namespace wring
