#include "core/runtime/training_segments.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "core/graph/spill.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

std::vector<Plan> cut_at_observed(Plan whole) {
  const Plan empty{.slot_count = whole.slot_count, .opset = whole.opset};
  std::vector<Plan> parts{empty};
  for (Plan::Step& step : whole.steps) {
    const bool ends_part = std::ranges::any_of(
        step.outputs, [](const Plan::Result& result) { return !result.observed.empty(); });
    parts.back().steps.push_back(std::move(step));
    if (ends_part) parts.push_back(empty);
  }
  parts.back().outputs = std::move(whole.outputs);
  return parts;
}

// Makes outputs of the slots among `wanted` that `part` fills, and takes them out of that set.
// Returns the slots that it reads and does not fill.
std::set<int> connect_part(Plan& part, std::set<int>& wanted) {
  std::set<int> read;
  for (const Plan::Operand& output : part.outputs) read.insert(output.slot);
  for (const Plan::Step& step : std::views::reverse(part.steps)) {
    for (const Plan::Result& result : step.outputs) {
      read.erase(result.slot);
      if (wanted.erase(result.slot) > 0) part.outputs.push_back({result.slot, true});
    }
    for (const Plan::Operand& input : step.inputs) read.insert(input.slot);
  }
  read.erase(Plan::kNoSlot);
  return read;
}

// The way back through one run of a segment.
struct Recomputation {
  // From those of the outputs to those of the arguments.
  Tensors go_back() {
    Tensors leaves(arguments.size());
    for (size_t at = 0; at < arguments.size(); ++at) {
      if (devices[at] == nullptr) continue;
      arguments[at].tensor = leaves[at] = track(to_device(arguments[at].tensor, *devices[at]));
    }
    const MarkedObserver nobody;
    RunContext context({}, trace, nobody);
    context.iteration_limit = iteration_limit;
    Tensors outputs;
    for (Value& output : plan->run(arguments, context)) outputs.push_back(take_tensor(output));
    const Tensor start = with_gradient(Tensor::scalar(0.0F), std::exchange(outputs, {}),
                                       [&](const Tensor&) { return std::move(output_gradients); });
    Tensors gradients(leaves.size());
    backward(start, leaves, [&](size_t at, Tensor found) { gradients[at] = std::move(found); });
    return gradients;
  }

  std::shared_ptr<const Plan> plan;
  PaddingTrace trace;
  int64_t iteration_limit;
  Values arguments;
  std::vector<Device*> devices;  // of the arguments that were tracked; null for the others
  Tensors output_gradients;
};

Values run_to_recompute(const std::shared_ptr<const Plan>& plan, Values arguments,
                        const std::vector<bool>& is_computed, RunContext& context, Spill& spill) {
  const auto again = std::make_shared<Recomputation>(
      Recomputation{plan, context.trace, context.iteration_limit, arguments});
  Tensors sources;
  std::vector<Tensor*> activations;
  for (size_t at = 0; at < arguments.size(); ++at) {
    Tensor& kept = again->arguments[at].tensor;
    sources.push_back(kept);
    again->devices.push_back(is_tracked(kept) ? &kept.device() : nullptr);
    if (is_tracked(kept) && is_computed[at]) activations.push_back(&kept);
    kept = detach(std::move(kept));
  }
  spill.move_out(activations);

  // A rule has one result, so every output leads back to this one. It is tracked even if no
  // argument is, since a TrainingNode may hold parameters of its own.
  sources.push_back(track(Tensor::scalar(0.0F)));
  const Tensor junction = with_gradient(Tensor::scalar(0.0F), sources,
                                        [again](const Tensor&) { return again->go_back(); });
  // The record of this run only shows which outputs have gradients.
  Values outputs = plan->run(arguments, context);
  again->output_gradients.resize(outputs.size());
  for (size_t at = 0; at < outputs.size(); ++at) {
    Tensor& output = outputs[at].tensor;
    if (!is_tracked(output)) continue;
    output = with_gradient(detach(std::move(output)), {junction}, [again, at](Tensor gradient) {
      again->output_gradients[at] = std::move(gradient);
      return Tensors{Tensor::scalar(0.0F)};
    });
  }
  return outputs;
}

}  // namespace

RecomputingPlan::RecomputingPlan(Plan whole) : arguments_(whole.arguments) {
  std::set<int> given;
  for (const Plan::Result& argument : arguments_) given.insert(argument.slot);
  std::vector<Plan> plans = cut_at_observed(std::move(whole));
  std::set<int> wanted;  // by the later parts
  for (Plan& plan : std::views::reverse(plans)) {
    Part& part = parts_.emplace_back();
    for (const int slot : connect_part(plan, wanted)) {
      plan.arguments.push_back({slot});
      part.is_last_reader.push_back(wanted.insert(slot).second);
      part.is_computed.push_back(!given.contains(slot));
    }
    part.plan = std::make_shared<const Plan>(std::move(plan));
  }
  std::ranges::reverse(parts_);
}

Values RecomputingPlan::run(Values& values, RunContext& context) const {
  Values slots(parts_.back().plan->slot_count);
  for (size_t at = 0; at < arguments_.size(); ++at) {
    if (arguments_[at].slot != Plan::kNoSlot) slots[arguments_[at].slot] = std::move(values[at]);
  }
  const auto arguments_of = [&](const Part& part) {
    Values arguments;
    for (size_t at = 0; at < part.plan->arguments.size(); ++at) {
      Value& value = slots[part.plan->arguments[at].slot];
      arguments.push_back(part.is_last_reader[at] ? std::exchange(value, {}) : value);
    }
    return arguments;
  };
  Spill spill;
  for (const Part& part : std::span(parts_).first(parts_.size() - 1)) {
    Values outputs =
        run_to_recompute(part.plan, arguments_of(part), part.is_computed, context, spill);
    for (size_t at = 0; at < outputs.size(); ++at) {
      slots[part.plan->outputs[at].slot] = std::move(outputs[at]);
    }
  }
  Values arguments = arguments_of(parts_.back());
  return parts_.back().plan->run(arguments, context);
}

}  // namespace wring
