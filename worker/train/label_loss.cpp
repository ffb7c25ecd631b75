#include "worker/train/label_loss.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/base/log.h"
#include "core/base/text.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"
#include "core/stats/metrics/classes.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

constexpr std::array kLossNames = {"cross_entropy", "bce", "mse", "l1", "auto"};

// Added to a probability before its logarithm is taken.
constexpr double kLeastProbability = 1e-7;

// With kProbabilities the output is read itself, because its logits cannot be had.
enum class Ending : uint8_t { kNone, kSoftmax, kSigmoid, kProbabilities };

bool is_distance(LossKind kind) { return kind == LossKind::kMse || kind == LossKind::kL1; }

// The tensor that a loss reads in place of an output.
struct LogitSource {
  std::string tensor;
  Ending ending = Ending::kNone;  // what turns it into the output
  std::optional<int64_t> softmax_axis;
  std::vector<int64_t> order;  // that the output puts its axes in; empty if it is the same
};

// Whether its output has its first input's values, in their order.
bool hands_values_on(const Node& node) {
  static const std::set<std::string> kOps{"Identity", "Cast",    "Dropout",  "Reshape",
                                          "Flatten",  "Squeeze", "Unsqueeze"};
  return is_quantizer(node) || kOps.contains(node.op);
}

// Whether it is made by choosing among or averaging the results of Softmax or Sigmoid.
bool holds_probabilities(const GraphIndex& index, const std::string& tensor) {
  static const std::set<std::string> kSources{"Softmax", "Sigmoid", "HardSigmoid"};
  static const std::set<std::string> kOfAllInputs{"Concat", "Mean", "Max", "Min"};
  static const std::set<std::string> kOfFirstInput{
      "Transpose",  "Slice",     "Split",   "Gather",      "Clip",          "Resize",
      "ReduceMean", "ReduceMax", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool"};
  const auto holds = [&](const std::string& name) { return holds_probabilities(index, name); };
  const Node* node = index.producer(tensor);
  if (node == nullptr) return false;
  if (node->op == "If") {
    const auto place = std::ranges::find(node->outputs, tensor) - node->outputs.begin();
    return std::ranges::all_of(node->subgraphs,
                               [&](const Graph& branch) { return holds(branch.outputs[place]); });
  }
  if (kOfAllInputs.contains(node->op)) return std::ranges::all_of(node->inputs, holds);
  if (hands_values_on(*node) || kOfFirstInput.contains(node->op)) return holds(node->input(0));
  return kSources.contains(node->op);
}

// Looks for a last Softmax, LogSoftmax or Sigmoid, behind nodes that only hand its values on.
LogitSource find_logits(const Model& model, const std::string& output) {
  const GraphIndex index(model.graph);
  std::vector<int64_t> order;
  for (const Node* node = index.producer(output); node != nullptr;
       node = index.producer(node->input(0))) {
    if (node->op == "Sigmoid") return {node->input(0), Ending::kSigmoid, {}, order};
    if (node->op == "Softmax" || node->op == "LogSoftmax") {
      return {node->input(0), Ending::kSoftmax, node->integer("axis", -1), order};
    }
    if (node->op == "Transpose" && order.empty() && node->attributes.contains("perm")) {
      order = node->integers("perm");
    } else if (!hands_values_on(*node)) {
      break;
    }
  }
  return {output, holds_probabilities(index, output) ? Ending::kProbabilities : Ending::kNone};
}

// The input that serves as labels if the data has none: the one named, or a language model's
// tokens.
std::string find_label_input(const Model& model, const LabelLossOptions& options,
                             const std::string& output) {
  const std::vector<std::string>& inputs = model.graph.inputs;
  if (std::ranges::count(inputs, options.labels) > 0) return options.labels;
  const bool may_be_language_model =
      options.labels == LabelLossOptions().labels && options.next_token.value_or(true) &&
      (options.kind == LossKind::kAuto || options.kind == LossKind::kCrossEntropy) &&
      known_shape(model, output).value_or(Shape(3)).size() == 3;
  const std::string tokens = token_input(model);
  const bool holds_ids =
      !tokens.empty() && size_of(model.types.at(tokens).dtype) >= sizeof(int32_t);
  return may_be_language_model && holds_ids ? tokens : "";
}

// Whether labels of one shape belong, in order, to positions of the other.
bool fits(const Shape& labels, const Shape& positions) {
  const Shape first = without_ones(labels);
  const Shape second = without_ones(positions);
  return first == second || (std::min(first.size(), second.size()) == 1 &&
                             element_count(first) == element_count(second));
}

// One rank's part of one batch. Tensors but `scores` are on the host.
struct Examples {
  Tensor scores;
  Tensor valid;  // of the scores, as in LossInputs
  std::optional<int64_t> class_axis;
  Tensor labels;
  Tensor mask;
  bool next_token = false;

  int64_t samples() const { return labels.rank() == 0 ? 1 : labels.dim(0); }

  // Bool, of `shape`: false at padding.
  Tensor unpadded(const Shape& shape) const {
    const Tensor found = valid_positions({scores, valid}, mask, shape);
    return broadcast_to(found.defined() ? found : Tensor::scalar(true), shape);
  }
};

int64_t count_true(const Tensor& flags) {
  return reduce(ReduceOp::kSum, cast(flags, DType::kInt64), all_axes(flags)).item<int64_t>();
}

// Sums the `losses` where the host tensor `counts`, of their shape, is true.
LossTerm sum_counted(Tensor losses, const Tensor& counts) {
  const int64_t count = count_true(counts);
  if (count < losses.size()) {
    losses = map(MapOp::kSelect, counts, std::move(losses), Tensor::scalar(0.0F));
  }
  return {.total = reduce(ReduceOp::kSum, losses, all_axes(losses), false),
          .count = static_cast<double>(count)};
}

// The labels in the shape of `counts`, with zero for those that do not count. Throws LabelError
// unless the others are finite, and for the losses that need it, probabilities.
Tensor counted_labels(const Examples& examples, const Tensor& counts, LossKind kind) {
  Tensor labels = row_major(map(MapOp::kSelect, counts,
                                reshape(cast(examples.labels, DType::kFloat32), counts.shape()),
                                Tensor::scalar(0.0F)));
  const std::span<const float> values = labels.values<float>();
  const auto bad = std::ranges::find_if_not(values, [&](float label) {
    return is_distance(kind) ? std::isfinite(label) : label >= 0 && label <= 1;
  });
  if (bad == values.end()) return labels;
  throw LabelError((bad - values.begin()) * examples.samples() / labels.size(),
                   std::isfinite(*bad)
                       ? fmt::format("label {} is not a probability, from 0 to 1; correct it, set "
                                     "`ignore_label`, or for a regression use `loss: mse`",
                                     *bad)
                       : fmt::format("label {} is not finite; correct it, or put a number in its "
                                     "place and name that in `ignore_label`",
                                     *bad));
}

// Scores whose softmax, or for kBce whose sigmoid, is `probabilities`.
Tensor as_logits(const Tensor& probabilities, LossKind kind) {
  const auto logarithm = [](const Tensor& p) { return map(MapOp::kLog, p + kLeastProbability); };
  const Tensor p = map(MapOp::kClamp, probabilities, {0, 1});
  return kind == LossKind::kBce ? logarithm(p) - logarithm(map(MapOp::kAffine, p, {-1, 1}))
                                : logarithm(p);
}

class LabelLoss {
 public:
  LabelLoss(const Model& model, LabelLossOptions options, double weight)
      : options_(std::move(options)), weight_(weight) {
    const std::vector<std::string>& outputs = model.graph.outputs;
    if (options_.output.empty()) options_.output = outputs.front();
    if (std::ranges::count(outputs, options_.output) == 0) {
      throw InputError("the model has no output '{}'; {}", options_.output,
                       suggest(options_.output, outputs));
    }
    if (!is_floating(model.types.at(options_.output).dtype)) {
      throw InputError("output '{}' is {}, which has no gradient; name the scores with `output`",
                       options_.output, name_of(model.types.at(options_.output).dtype));
    }
    scores_ = is_distance(options_.kind) ? LogitSource{options_.output}
                                         : find_logits(model, options_.output);
    label_input_ = find_label_input(model, options_, options_.output);
  }

  std::vector<std::string> tensors() const {
    if (label_input_.empty()) return {scores_.tensor};
    return {scores_.tensor, label_input_};
  }

  std::vector<LossTerm> operator()(const LossInputs& inputs) const {
    Examples examples = gather_examples(inputs);
    const LossKind kind = choose_kind(examples);
    if (scores_.ending == Ending::kProbabilities)
      examples.scores = as_logits(examples.scores, kind);
    LossTerm term =
        kind == LossKind::kCrossEntropy ? cross_entropy(examples) : element_wise(kind, examples);
    term.name = kLossNames.at(static_cast<size_t>(kind));
    term.weight = weight_;
    return {term};
  }

  LabelCheck make_check(const LossInputs& inputs) const {
    if (!inputs.labels.contains(options_.labels)) return nullptr;
    const Examples example = gather_examples(inputs);
    const LossKind kind = choose_kind(example);
    std::optional<int64_t> classes;  // absent unless the labels are class numbers
    if (kind == LossKind::kCrossEntropy && example.labels.size() != example.scores.size()) {
      classes = example.scores.dim(find_class_axis(example));
      warn_of_unshifted_tokens(inputs, example, *classes);
    }
    return [*this, kind, classes](const NamedTensors& labels, const Tensor& mask) -> int64_t {
      const auto given = labels.find(options_.labels);
      if (given == labels.end()) return 0;
      const Examples batch{
          .labels = given->second, .mask = mask, .next_token = options_.next_token.value_or(false)};
      if (classes)
        return batch.labels.size() - std::ranges::count(target_classes(batch, *classes), kNoClass);
      const Shape& shape = batch.labels.shape();
      const Tensor counts = map(MapOp::kAnd, batch.unpadded(shape), not_ignored(batch, shape));
      counted_labels(batch, counts, kind);
      return count_true(counts);
    };
  }

 private:
  // Hugging Face's language models take such labels, and shift them inside.
  void warn_of_unshifted_tokens(const LossInputs& inputs, const Examples& example,
                                int64_t classes) const {
    if (label_input_.empty() || options_.next_token) return;
    const auto tokens = inputs.tensors.at(label_input_).to_vector<int64_t>();
    const std::vector<int64_t> targets = target_classes(example, classes);
    const auto agrees = [](int64_t target, int64_t token) {
      return target == kNoClass || target == token;
    };
    if (std::ranges::count(targets, kNoClass) == std::ssize(targets) ||
        !std::ranges::equal(targets, tokens, agrees)) {
      return;
    }
    log_warning(fmt::format(
        "the labels repeat the input '{}', so the model will learn to copy it; set `next_token: "
        "true` for a language model, or `false` if this is meant",
        label_input_));
  }

  // Bool: the labels in `shape`, false for each that is the ignored one.
  Tensor not_ignored(const Examples& examples, const Shape& shape) const {
    if (!options_.ignore_label) return broadcast_to(Tensor::scalar(true), shape);
    return map(MapOp::kNot,
               map(MapOp::kEqual, reshape(cast(examples.labels, DType::kFloat64), shape),
                   Tensor::scalar(static_cast<double>(*options_.ignore_label))));
  }

  Examples gather_examples(const LossInputs& inputs) const {
    Examples examples{
        .scores = cast(inputs.tensors.at(scores_.tensor), DType::kFloat32),
        .valid = inputs.valid.at(scores_.tensor),
        .class_axis = scores_.softmax_axis ? scores_.softmax_axis : options_.class_axis,
        .mask = inputs.mask};
    if (const Shape& order = scores_.order;
        std::ssize(order) == examples.scores.rank() && !order.empty()) {
      examples.scores = permute(examples.scores, order);
      if (examples.valid.defined()) examples.valid = permute(examples.valid, order);
      if (scores_.softmax_axis) {
        const int64_t axis = normalize_axis(*scores_.softmax_axis, std::ssize(order));
        examples.class_axis = std::ranges::find(order, axis) - order.begin();
      }
    }
    const auto given = inputs.labels.find(options_.labels);
    const bool reads_input = given == inputs.labels.end();
    if (reads_input && label_input_.empty()) {
      throw InputError(
          "the data has no '{}' to train against; add them, give the split a `labels:` file, or "
          "use the `distill` step, which needs none",
          options_.labels);
    }
    examples.labels =
        to_device(reads_input ? inputs.tensors.at(label_input_) : given->second, host());
    examples.next_token = options_.next_token.value_or(reads_input);
    return examples;
  }

  // By types and shapes alone, so that every rank and batch agrees.
  LossKind choose_kind(const Examples& examples) const {
    const Ending ending = scores_.ending;
    if (options_.kind == LossKind::kCrossEntropy && ending == Ending::kSigmoid) {
      throw InputError("output '{}' comes from a Sigmoid, so it takes `loss: bce`",
                       options_.output);
    }
    if (options_.kind == LossKind::kBce && ending == Ending::kSoftmax) {
      throw InputError("output '{}' comes from a Softmax, so it takes `loss: cross_entropy`",
                       options_.output);
    }
    if (options_.kind != LossKind::kAuto) return options_.kind;
    if (ending == Ending::kSigmoid) return LossKind::kBce;
    if (ending == Ending::kSoftmax || examples.labels.size() != examples.scores.size()) {
      return LossKind::kCrossEntropy;
    }
    if (!is_floating(examples.labels.dtype()) && examples.labels.rank() == 1) return LossKind::kBce;
    throw InputError(
        "there is a label for each value of output '{}', which could serve several losses; set "
        "`loss` to mse, l1, bce or cross_entropy",
        options_.output);
  }

  [[noreturn]] void refuse_shapes(const Examples& examples, const Shape& wanted) const {
    throw InputError(
        "labels of shape {} do not fit output '{}' of shape {}, for which this loss needs {}; "
        "check `loss`, `output` and `labels`",
        to_string(examples.labels.shape()), options_.output, to_string(examples.scores.shape()),
        to_string(wanted));
  }

  int64_t find_class_axis(const Examples& examples) const {
    const Tensor& scores = examples.scores;
    std::optional<int64_t> axis = examples.class_axis;
    if (!axis) {
      MetricInput batch{.samples = examples.samples(), .labels = examples.labels};
      batch.outputs.push_back({options_.output, scores});
      axis = ClassLayout::of(batch).axis;
    }
    if (!axis || scores.dim(*axis) < 2) {
      throw InputError(
          "cross_entropy needs a score for each class, but output '{}' has shape {}; use `loss: "
          "bce` for a single score",
          options_.output, to_string(scores.shape()));
    }
    return normalize_axis(*axis, scores.rank());
  }

  // The class that each position should predict, or kNoClass.
  std::vector<int64_t> target_classes(const Examples& examples, int64_t classes) const {
    const std::vector<double> labels = examples.labels.to_vector<double>();
    const auto unpadded = examples.unpadded(examples.labels.shape()).to_vector<uint8_t>();
    const size_t length = labels.size() / examples.samples();
    const size_t shift = examples.next_token ? 1 : 0;
    std::vector<int64_t> targets(labels.size(), kNoClass);
    for (size_t at = 0; at < labels.size(); ++at) {
      if (at % length + shift == length || unpadded[at] == 0 || unpadded[at + shift] == 0) continue;
      const double label = labels[at + shift];
      if (options_.ignore_label && label == static_cast<double>(*options_.ignore_label)) continue;
      if (!(label >= 0 && label < static_cast<double>(classes) && label == std::floor(label))) {
        throw LabelError(static_cast<int64_t>(at / length),
                         fmt::format("label {0} is not one of the classes of output '{1}', 0 to "
                                     "{2}; {3}, or if it marks what should not count, set "
                                     "`ignore_label: {0}` on the step",
                                     label, options_.output, classes - 1,
                                     label == static_cast<double>(classes) ? "count classes from 0"
                                                                           : "correct it"));
      }
      targets[at] = static_cast<int64_t>(label);
    }
    return targets;
  }

  LossTerm cross_entropy(const Examples& examples) const {
    const Tensor& scores = examples.scores;
    const int64_t axis = find_class_axis(examples);
    if (options_.next_token.value_or(false) && scores.rank() < 3 && examples.labels.rank() < 2) {
      throw InputError(
          "`next_token` needs a sequence of labels in each sample, but there is one; remove it");
    }
    const Tensor shifted = scores - reduce(ReduceOp::kMax, detach(scores), {axis});
    const Tensor normalizer =
        map(MapOp::kLog, reduce(ReduceOp::kSum, map(MapOp::kExp, shifted), {axis}));
    const Shape positions = squeeze(normalizer, axis).shape();

    Tensor losses;
    Tensor counts;
    if (fits(examples.labels.shape(), positions)) {
      const Tensor targets =
          Tensor::of(normalizer.shape(), target_classes(examples, scores.dim(axis)));
      const Tensor first_class = Tensor::scalar<int64_t>(0);
      counts = map(MapOp::kLessEqual, first_class, targets);
      losses = normalizer - gather(shifted, map(MapOp::kMax, targets, first_class), axis);
    } else if (without_ones(examples.labels.shape()) == without_ones(scores.shape())) {
      const Tensor labelled = reduce(
          ReduceOp::kMax, cast(not_ignored(examples, scores.shape()), DType::kInt64), {axis});
      counts = map(MapOp::kAnd, unsqueeze(examples.unpadded(positions), axis),
                   cast(labelled, DType::kBool));
      const Tensor shares =
          counted_labels(examples, broadcast_to(counts, scores.shape()), LossKind::kCrossEntropy);
      losses = reduce(ReduceOp::kSum, (normalizer - shifted) * shares, {axis});
    } else {
      refuse_shapes(examples, positions);
    }
    if (const double smoothing = options_.label_smoothing; smoothing > 0) {
      losses = losses * (1 - smoothing) + (normalizer - mean(shifted, {axis})) * smoothing;
    }
    return sum_counted(std::move(losses), counts);
  }

  LossTerm element_wise(LossKind kind, const Examples& examples) const {
    const Tensor& scores = examples.scores;
    if (!fits(examples.labels.shape(), scores.shape())) refuse_shapes(examples, scores.shape());
    const Tensor counts =
        map(MapOp::kAnd, examples.unpadded(scores.shape()), not_ignored(examples, scores.shape()));
    const Tensor labels = counted_labels(examples, counts, kind);
    if (kind == LossKind::kBce) {
      return sum_counted(map(MapOp::kSoftplus, scores) - scores * labels, counts);
    }
    return sum_counted(map(kind == LossKind::kMse ? MapOp::kSquare : MapOp::kAbs, scores - labels),
                       counts);
  }

  LabelLossOptions options_;
  double weight_;
  LogitSource scores_;
  std::string label_input_;
};

}  // namespace

std::vector<std::string> loss_names() { return {kLossNames.begin(), kLossNames.end()}; }

void add_label_loss(TrainingProblem& problem, const LabelLossOptions& options, double weight) {
  LabelLoss loss(problem.model, options, weight);
  std::ranges::copy(loss.tensors(), std::back_inserter(problem.tensors));
  problem.make_label_check = [loss](const LossInputs& example) { return loss.make_check(example); };
  problem.losses.emplace_back(std::move(loss));
}

}  // namespace wring
