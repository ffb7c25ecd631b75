#include "core/runtime/taps.h"

#include <unordered_set>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/graph/downstream.h"
#include "core/graph/weight_bytes.h"
#include "core/runtime/registry.h"
#include "core/tensor/autodiff.h"

namespace wring {
namespace {

struct TappedRun : RunContext {
  TappedRun(const NamedTensors& inputs, PaddingTrace& padding, const MarkedObserver& observer,
            const TappedModel::OnTap& listener)
      : RunContext(inputs, padding, observer), on_tap(listener) {}

  const TappedModel::OnTap& on_tap;
};

ValueKernel tap_kernel(size_t tap) {
  return [tap](Values& inputs, RunContext& context) {
    const Tensor x = inputs[0].tensor;
    if (!is_floating(x.dtype()) || x.size() == 0) return Values{{x}};
    Tensors shown;
    for (Value& input : inputs) shown.push_back(detach(take_tensor(input)));
    const auto rule = [on_gradient = static_cast<TappedRun&>(context).on_tap(
                           tap, shown, inputs[0].marks)](Tensor gradient) {
      on_gradient(gradient);
      return single(std::move(gradient));
    };
    return Values{{with_gradient(detach(x), {is_tracked(x) ? x : track(x)}, rule)}};
  };
}

ValueKernel without_gradient(const Node& node, int64_t opset) {
  NodeReader reader(node, opset);
  return on_values([kernel = find_operator(node)->build(reader)](Tensors& inputs) {
    for (Tensor& input : inputs) input = detach(std::move(input));
    return kernel(inputs);
  });
}

}  // namespace

Node make_tap(std::string name, std::vector<std::string> inputs, std::string output) {
  // It takes any number of inputs, and padding goes through it as it is.
  return {std::move(name), "Sum", std::move(inputs), {std::move(output)}};
}

TappedModel::TappedModel(const Model& model, const std::vector<std::string>& taps, Device& device)
    : device_(device), inputs_(model.graph.inputs) {
  NodeKernels kernels;
  for (size_t tap = 0; tap < taps.size(); ++tap) kernels[taps[tap]] = tap_kernel(tap);
  std::unordered_set<std::string> tracked;
  for_each_node(model.graph, [&](const Node& node) {
    if (kernels.contains(node.name)) tracked.insert(node.outputs[0]);
  });
  follow(model.graph, tracked, [&](const Node& node) {
    // A QuantizeLinear has a gradient once it is fused with its DequantizeLinear.
    if (!has_gradient(node) && node.op != "QuantizeLinear" && find_operator(node) != nullptr) {
      kernels[node.name] = without_gradient(node, model.opset);
    }
  });
  plan_ = prepare_plan(model, device, {}, weight_bytes(model), kernels, WeightCopies::kPerUse);
}

void TappedModel::run(const NamedTensors& inputs, PaddingTrace trace, const OnTap& on_tap,
                      const Loss& loss) const {
  Values arguments;
  for (const std::string& name : inputs_) {
    arguments.push_back(argument(name, inputs.at(name), device_, trace));
  }
  const MarkedObserver nobody;
  TappedRun context(inputs, trace, nobody, on_tap);
  std::vector<MarkedTensor> outputs;
  for (Value& output : plan_.run(arguments, context)) {
    outputs.push_back({take_tensor(output), output.marks});
  }
  const Tensor total = loss(std::exchange(outputs, {}));
  try {
    backward(total, {}, {});
  } catch (const InputError& refusal) {
    log_debug(fmt::format("the gradient ends early: {}", refusal.what()));
  }
}

}  // namespace wring
