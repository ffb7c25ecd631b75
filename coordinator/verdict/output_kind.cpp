#include "coordinator/verdict/output_kind.h"

#include <algorithm>

#include "core/base/text.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/runtime/executor.h"
#include "core/stats/metrics/metrics.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/effect/judged.h"
#include "worker/pass/language_model.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

bool is_among(const Node* node, std::initializer_list<std::string_view> ops) {
  return node != nullptr && std::ranges::count(ops, node->op) > 0;
}

bool suppresses_boxes(const Model& model) {
  bool found = false;
  for_each_node(model.graph, [&](const Node& node) { found |= chooses_boxes(model.graph, node); });
  return found;
}

// The scores by which the main graph first chooses boxes; empty if it does not.
std::string scores_of_choice(const Model& model) {
  for (const Node& node : model.graph.nodes) {
    if (chooses_boxes(model.graph, node)) return node.input(node.op == "TopK" ? 0 : 1);
  }
  return "";
}

// The node that last computed the values of `tensor`, a constant scale or shift aside.
const Node* last_arithmetic(const GraphIndex& index, const std::string& tensor) {
  const Node* node = index.producer(tensor);
  while (node != nullptr) {
    const bool is_affine = is_among(node, {"Add", "Sub", "Mul", "Div"});
    if (is_affine && index.constant(node->input(0)) != nullptr) {
      node = index.producer(node->input(1));
    } else if ((is_affine && index.constant(node->input(1)) != nullptr) ||
               is_among(node,
                        {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast",
                         "Transpose", "Dropout", "Slice", "QuantizeLinear", "DequantizeLinear"}) ||
               (node->op == "Gather" && index.constant(node->input(0)) == nullptr)) {
      node = index.producer(node->input(0));
    } else {
      break;
    }
  }
  return node;
}

enum class Ending : uint8_t { kProbabilities, kProduct, kFeatures, kOther };

Ending ending_of(const Model& model) {
  const std::string& output = model.graph.outputs.front();
  const GraphIndex index(model.graph);
  const Node* node = last_arithmetic(index, output);
  if (is_among(node, {"Softmax", "LogSoftmax", "Sigmoid"})) return Ending::kProbabilities;
  // A projection looks like a classifier's head in every way but its name.
  for (const char* name : {"*mbed*", "*eature*", "*hidden*", "pool*"}) {
    if (matches_glob(name, output)) return Ending::kFeatures;
  }
  if (is_among(node, {"Gemm", "MatMul", "Conv", "Einsum"})) return Ending::kProduct;
  if (is_among(node, {"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool", "ReduceMean",
                      "ReduceMax"})) {
    // Some networks pool their scores. A backbone pools what an activation gave.
    return is_among(last_arithmetic(index, node->input(0)), {"Conv", "Gemm", "MatMul"})
               ? Ending::kProduct
               : Ending::kFeatures;
  }
  return is_among(node, {"LayerNormalization", "RMSNormalization", "BatchNormalization",
                         "LpNormalization", "Div", "Tanh", "Relu"})
             ? Ending::kFeatures
             : Ending::kOther;
}

// A soft cap is a Tanh, which otherwise ends features.
bool may_end_in_logits(const Model& model, Ending ending) {
  const GraphIndex index(model.graph);
  const Node* last = last_arithmetic(index, model.graph.outputs.front());
  if (is_among(last, {"Tanh"})) {
    return is_among(last_arithmetic(index, last->input(0)), {"Gemm", "MatMul"});
  }
  return ending != Ending::kFeatures;
}

bool mirrors_an_input(const Trial& trial) {
  return std::ranges::any_of(trial.inputs, [&](const auto& input) {
    return is_floating(input.second.dtype()) &&
           input.second.shape() == trial.outputs.front().shape();
  });
}

bool varies_along(const Model& model, const Tensor& output, int64_t axis) {
  const std::optional<Shape> declared = known_shape(model, model.graph.outputs.front());
  return declared && std::ssize(*declared) == output.rank() && declared->at(axis) < 0;
}

// Regressed values have the shape of class scores, but seldom come of images or of tokens.
bool reads_images_or_tokens(const Trial& trial) {
  return std::ranges::any_of(trial.inputs, [](const auto& input) {
    return input.second.rank() == 4 ||
           (input.second.rank() == 2 && !is_floating(input.second.dtype()));
  });
}

bool is_voice(const Model& model, const Trial& trial) {
  constexpr int64_t kFewestSamples = 1024;
  constexpr int64_t kFewestForEachToken = 16;
  const Tensor& output = trial.outputs.front();
  if (count_waveforms(output) != trial.rows || output.dim(-1) < kFewestSamples) return false;
  const bool reads_tokens = std::ranges::any_of(trial.inputs, [&](const auto& input) {
    return input.second.rank() == 2 && !is_floating(input.second.dtype()) &&
           input.second.dim(1) * kFewestForEachToken <= output.dim(-1);
  });
  return reads_tokens && varies_along(model, output, output.rank() - 1);
}

}  // namespace

// A detector's rows are no classes, nor is a signal whose length varies or is its input's.
int64_t count_classes(const Model& model, const Trial& trial) {
  const Tensor& output = trial.outputs.front();
  if (!is_floating(output.dtype()) || output.rank() == 0 || suppresses_boxes(model)) return 0;
  // A model made for one sample may have dropped the batch axis.
  const int64_t first = output.rank() == 1 && trial.rows == 1 ? 0 : 1;
  if (first == 1 && output.dim(0) != trial.rows) return 0;

  const int64_t classes = output.size() / trial.rows;
  const auto axis = std::find(output.shape().begin() + first, output.shape().end(), classes);
  if (classes < 2 || axis == output.shape().end()) return 0;
  // Once a Paddle model's image sizes are freed, the width of its head may no longer be declared.
  const bool is_head =
      output.rank() == 2 && ending_of(model) != Ending::kOther &&
      std::ranges::any_of(trial.inputs, [](const auto& input) { return input.second.rank() == 4; });
  const bool varies = !is_head && varies_along(model, output, axis - output.shape().begin());
  return varies || mirrors_an_input(trial) ? 0 : classes;
}

OutputKind output_kind(const Model& model, const Trial& trial) {
  const Tensor& output = trial.outputs.front();
  if (suppresses_boxes(model)) return OutputKind::kChosenBoxes;
  if (!is_floating(output.dtype())) return OutputKind::kDecisions;
  if (is_voice(model, trial)) return OutputKind::kVoice;
  const Ending ending = ending_of(model);
  if (output.rank() == 3 && may_end_in_logits(model, ending) && output.dim(2) > 1 &&
      output.dim(2) == vocabulary_of(model)) {
    return OutputKind::kLogits;
  }
  if (count_classes(model, trial) > 0) {
    if (ending == Ending::kFeatures) return OutputKind::kEmbedding;
    return ending == Ending::kProbabilities || reads_images_or_tokens(trial)
               ? OutputKind::kClassScores
               : OutputKind::kScoresOrValues;
  }
  if (output.rank() != 3 || output.dim(2) < 2 || varies_along(model, output, 2) ||
      mirrors_an_input(trial) || ending == Ending::kOther) {
    return OutputKind::kValues;
  }
  return ending == Ending::kFeatures ? OutputKind::kEmbedding : OutputKind::kTokenScores;
}

bool is_causal(const Model& model, Device& device, const Trial& trial) {
  // Ranges that are found at run time let later tokens change the rounding of the first.
  constexpr double kMostChange = 1e-3;
  NamedTensors inputs = trial.inputs;
  Tensor& tokens = inputs.at(token_input(model));
  const Tensor& logits = trial.outputs.front();
  if (tokens.rank() != 2 || tokens.dim(1) < 2 || tokens.dim(1) != logits.dim(1)) return false;
  tokens = row_major(broadcast_to(slice(tokens, 1, 0, 1), tokens.shape()));
  const Tensor other = Executor(model, device, {}, WeightCopies::kPerUse).run(inputs).front();
  const auto at_first = [](const Tensor& x) { return cast(slice(x, 1, 0, 1), DType::kFloat32); };
  const auto energy = [](const Tensor& x) { return mean(x * x, all_axes(x)).item<double>(); };
  return energy(at_first(logits) - at_first(other)) <=
         kMostChange * energy(at_first(logits) - mean(at_first(logits), {2}));
}

std::optional<ScoreProbe> ScoreProbe::find(const Model& model, const Trial& trial) {
  constexpr int64_t kFewestBoxes = 16;
  constexpr float kLeastCoordinate = 16;
  if (!scores_of_choice(model).empty()) return ScoreProbe();
  const Tensor& output = trial.outputs.front();
  if (output.rank() != 3 || output_kind(model, trial) != OutputKind::kValues) return std::nullopt;
  ScoreProbe probe;
  probe.axis_ = output.dim(1) < output.dim(2) ? 1 : 2;
  if (output.dim(3 - probe.axis_) < kFewestBoxes) return std::nullopt;
  bool has_coordinates = false;
  for (int64_t channel = 0; channel < output.dim(probe.axis_); ++channel) {
    const auto [least, greatest] =
        std::ranges::minmax(slice(output, probe.axis_, channel, 1).to_vector<float>());
    if (least >= 0 && greatest > 0 && greatest <= 1) probe.channels_.push_back(channel);
    has_coordinates |= greatest > kLeastCoordinate;
  }
  return has_coordinates && !probe.channels_.empty() ? std::optional(probe) : std::nullopt;
}

Model ScoreProbe::attach(Model model) const {
  Node node{.name = kOutput, .op = "Identity", .outputs = {kOutput}};
  if (channels_.empty()) {
    const std::string scores = scores_of_choice(model);
    node.inputs = {scores.empty() ? model.graph.outputs.front() : scores};
  } else {
    node.op = "Gather";
    node.inputs = {model.graph.outputs.front(), NameMaker(model.graph).make("channels")};
    node.attributes["axis"] = axis_;
    model.graph.constants[node.inputs[1]] = Tensor::of(channels_);
  }
  model.graph.nodes.push_back(std::move(node));
  return with_outputs(std::move(model), {kOutput});
}

}  // namespace wring
