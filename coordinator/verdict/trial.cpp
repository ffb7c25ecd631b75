#include "coordinator/verdict/trial.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/files/language/architecture.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/spill.h"
#include "core/graph/weight_bytes.h"
#include "core/runtime/cost.h"
#include "core/runtime/executor.h"
#include "core/tensor/finite.h"
#include "core/tensor/layout.h"
#include "worker/pass/language_model.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

// One would hide a batch size of 1 that was fixed inside the graph on export.
constexpr int64_t kTrialRows = 2;
constexpr int64_t kTrialTokens = 64;
constexpr int64_t kTrialTokensOfOwnGraph = 4;  // which is known to take any length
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

// Absent unless these are long sequences of a language model, which takes any length.
std::optional<NamedTensors> first_tokens(const Model& model, NamedTensors inputs) {
  if (!is_language_model(model)) return std::nullopt;
  const Shape tokens = inputs.at(token_input(model)).shape();
  const int64_t few = language::architecture_of(model) ? kTrialTokensOfOwnGraph : kTrialTokens;
  if (tokens.size() != 2 || tokens[1] <= few) return std::nullopt;
  for (auto& [name, input] : inputs) {
    if (input.size() == 0) continue;  // a cache
    const Shape declared = known_shape(model, name).value_or(Shape{-1, -1});
    if (input.shape() != tokens || declared.back() >= 0) return std::nullopt;
    input = row_major(slice(input, 1, 0, few));
  }
  return inputs;
}

// Absent unless the model is still what its architecture describes.
std::optional<int64_t> count_by_architecture(const Model& model, int64_t tokens) {
  if (!language::architecture_of(model)) return std::nullopt;
  try {
    const language::Architecture sizes = language::read_graph(model).architecture;
    return tokens * count_token_multiply_adds(sizes) + count_attention_multiply_adds(sizes, tokens);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// The blocks of a graph that wring has built change no shape, and refuse no token. With finite
// weights they show nothing, and every rank would read them all.
Model worth_trying(const Model& model) {
  const auto is_sound = [](const auto& entry) {
    return !is_floating(entry.second.dtype()) || is_finite(entry.second);
  };
  if (!language::architecture_of(model)) return model;
  try {
    language::LanguageModel parts = language::read_graph(model);
    // Packed weights hide their scales among their bytes.
    if (!parts.packed.empty() || !std::ranges::all_of(parts.weights, is_sound)) return model;
    parts.architecture.blocks.clear();
    return language::build_graph(parts);
  } catch (const InputError&) {
    return model;
  }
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
  const Executor executor(with_head_in_pieces(worth_trying(model)), device, {},
                          WeightCopies::kPerUse);
  const std::optional<NamedTensors> rows = first_rows(model, batch, kTrialRows);
  const std::optional<NamedTensors> starts = first_tokens(model, rows.value_or(batch.inputs));
  if (rows || starts) {
    Trial part{.inputs = starts ? *starts : *rows,
               .rows = rows ? kTrialRows : batch.rows,
               .is_part = rows.has_value()};
    if (starts) part.whole_sample = first_rows(model, batch, 1).value_or(batch.inputs);
    try {
      part.outputs = lasting(executor.run(part.inputs));
      return part;
    } catch (const InputError& error) {
      log_debug(fmt::format("trying a whole batch, since part of one failed: {}", error.what()));
    }
  }
  return {batch.inputs, batch.rows, lasting(executor.run(batch.inputs))};
}

void require_same_outputs(const Model& other, const Model& original, Device& device,
                          const Trial& trial) {
  constexpr const char* kRemedy = "`compressed` must have been made from `model`";
  const std::vector<std::string>& names = other.graph.outputs;
  if (!std::ranges::is_permutation(other.graph.inputs, original.graph.inputs) ||
      !std::ranges::is_permutation(names, original.graph.outputs)) {
    throw InputError("it takes {} and gives {}, but the original takes {} and gives {}; {}",
                     join(other.graph.inputs), join(names), join(original.graph.inputs),
                     join(original.graph.outputs), kRemedy);
  }
  const Tensors outputs =
      Executor(with_head_in_pieces(worth_trying(other)), device, {}, WeightCopies::kPerUse)
          .run(trial.inputs);
  const std::string& first = original.graph.outputs.front();
  const Shape& own = outputs.at(std::ranges::find(names, first) - names.begin()).shape();
  const Shape& expected = trial.outputs.front().shape();
  // How many boxes a detector finds may differ, but not the sizes that a model declares.
  const Shape declared = known_shape(original, first).value_or(Shape(expected.size(), -1));
  const auto fits = [](int64_t fixed, int64_t size) { return fixed < 0 || fixed == size; };
  if (std::ranges::equal(declared, own, fits) || own == expected) return;
  throw InputError("its output '{}' has shape {}, and the original's {}; {}", first, to_string(own),
                   to_string(expected), kRemedy);
}

int64_t multiply_adds_per_sample(const Model& model, const std::optional<Trial>& trial) {
  if (!trial || has_fixed_sample_shape(model)) {
    return total(count_multiply_adds(model)) / fixed_batch_size(model);
  }
  if (const NamedTensors& whole = trial->whole_sample; !whole.empty()) {
    const Tensor& tokens = whole.at(token_input(model));
    if (const auto count = count_by_architecture(model, tokens.dim(1))) return *count;
    return total(count_multiply_adds(with_head_in_pieces(model), whole)) / tokens.dim(0);
  }
  return total(count_multiply_adds(model, trial->inputs)) / trial->rows;
}

ModelCost cost_of(const Model& model, const std::optional<Trial>& trial) {
  int64_t bytes = weight_bytes(model);
  // In a graph, each block has its own copy of a scale that files store once.
  for (const auto& [name, format] : packed_constants(model.graph)) {
    const int64_t held = model.graph.constants.at(name).size();
    bytes += format->file_bytes(format->columns_in(held)) - held;
  }
  return {bytes, multiply_adds_per_sample(model, trial)};
}

}  // namespace wring
