#include "coordinator/verdict/trial.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/graph/spill.h"
#include "core/graph/weight_bytes.h"
#include "core/runtime/cost.h"
#include "core/runtime/executor.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// One would hide a batch size of 1 that was fixed inside the graph on export.
constexpr int64_t kTrialRows = 2;
constexpr int64_t kLeastMappedOutputBytes = int64_t{16} << 20U;

// A trial lasts as long as its job, and one sample's logits may be larger than any layer.
Tensors lasting(Tensors outputs) {
  std::vector<Tensor*> all;
  int64_t bytes = 0;
  for (Tensor& output : outputs) {
    all.push_back(&output);
    bytes += output.byte_count();
  }
  if (bytes >= kLeastMappedOutputBytes) Spill().move_out(all);
  return outputs;
}

int64_t total(const std::map<std::string, int64_t>& counts) {
  int64_t sum = 0;
  for (const auto& [node, count] : counts) sum += count;
  return sum;
}

// The size of the first axis, if every input has the same fixed one and more axes after it.
int64_t fixed_batch_size(const Model& model) {
  std::optional<int64_t> common;
  for (const std::string& input : model.graph.inputs) {
    const Shape shape = known_shape(model, input).value_or(Shape{});
    if (shape.size() < 2) continue;
    if (shape.front() < 1 || shape.front() != common.value_or(shape.front())) return 1;
    common = shape.front();
  }
  return common.value_or(1);
}

}  // namespace

bool Trial::shows_separate_rows() const {
  return is_part && std::ranges::all_of(outputs, [&](const Tensor& output) {
           return output.rank() > 0 && output.dim(0) == rows;
         });
}

std::optional<NamedTensors> first_rows(const Model& model, const Batch& batch, int64_t count) {
  if (batch.rows <= count) return std::nullopt;
  NamedTensors rows;
  for (const auto& [name, input] : batch.inputs) {
    const std::optional<Shape> shape = known_shape(model, name);
    if (!shape || shape->empty() || shape->front() >= 0 || input.dim(0) != batch.rows) {
      return std::nullopt;
    }
    rows[name] = slice(input, 0, 0, count);
  }
  return rows;
}

Trial run_trial(const Model& model, Device& device, const Dataset& data) {
  const Batch batch = data.read(0);
  const Executor executor(model, device, {}, WeightCopies::kPerUse);
  if (const std::optional<NamedTensors> inputs = first_rows(model, batch, kTrialRows)) {
    try {
      return {*inputs, kTrialRows, lasting(executor.run(*inputs)), true};
    } catch (const InputError& error) {
      log_debug(fmt::format("trying a whole batch, since part of one failed: {}", error.what()));
    }
  }
  return {batch.inputs, batch.rows, lasting(executor.run(batch.inputs))};
}

int64_t multiply_adds_per_sample(const Model& model, const std::optional<Trial>& trial) {
  if (!trial || has_fixed_sample_shape(model)) {
    return total(count_multiply_adds(model)) / fixed_batch_size(model);
  }
  return total(count_multiply_adds(model, trial->inputs)) / trial->rows;
}

ModelCost cost_of(const Model& model, const std::optional<Trial>& trial) {
  return {weight_bytes(model), multiply_adds_per_sample(model, trial)};
}

}  // namespace wring
