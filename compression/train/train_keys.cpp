#include "compression/train/train_keys.h"

#include <fmt/format.h>

#include "compression/mentions.h"
#include "compression/model_key.h"
#include "compression/train/training.h"
#include "distill/losses.h"
#include "worker/train/label_loss.h"

namespace wring {
namespace {

constexpr int64_t kMostSteps = 1'000'000'000;

KeyType class_axis_type() { return takes::whole(-8, 8); }
KeyType loss_weight_type() { return takes::real(0, 1e9); }

KeyTable loop_keys() {
  const TrainingOptions usual;
  const KeyType steps = takes::whole(1, kMostSteps);
  return {
      "Training: the run",
      {{"epochs", takes::real(1e-6, 1e6), usual.epochs,
        "Passes over the data, which may be a fraction. `sparsify` trains only if it has this or "
        "`iterations`."},
       {"iterations", steps,
        Fallback::varies(fmt::format(
            "`{}` in `distill`; [by its size](train.md#language-models) for a language model",
            kDistillationSteps)),
        "Optimizer steps, in place of `epochs`."},
       {"accumulate", steps, usual.accumulate, "Batches in one optimizer step."},
       {"micro_batch", takes::whole(1), Fallback::varies("By the size of a batch and of a sample"),
        "The samples that one thread takes through the model at a time. A smaller one keeps "
        "more ranks and threads busy; it changes the result by rounding."},
       mentions_key("freeze",
                    "Patterns of nodes whose weights stay. One that matches no node with weights "
                    "is an error."),
       {"batch_norm", takes::one_of({"frozen", "sync"}),
        Fallback::varies("`frozen`; `sync` with `initialize: random`"),
        "See [batch norm](train.md#batch-norm-and-dropout)."},
       {"initialize", takes::one_of({"model", "random"}), "model",
        "`random` draws every weight that is not frozen afresh, from the recipe's `seed`."},
       {"log_every", steps, Fallback::varies("A fiftieth of the run"),
        "Steps between points of the curve."},
       {"tune_every", steps, Fallback::varies("An epoch, or a quarter of the run if that is less"),
        "Steps between evaluations on `tune`."}}};
}

KeyTable optimizer_keys() {
  const OptimizerOptions usual;
  const ScheduleOptions schedule;
  const KeyType amount = takes::real(0, 1e30);
  return {
      "Training: the optimizer",
      {{"optimizer", takes::one_of(optimizer_names()), "adamw", "Each as in PyTorch."},
       {"learning_rate", takes::one_of({"auto"}) | amount, "auto",
        "`auto` [finds it by short trials](train.md#the-learning-rate), and never returns a worse "
        "model than it was given."},
       {"momentum", takes::real(0, 1), usual.momentum, "Of `sgd`; below 1."},
       {"nesterov", takes::flag(), usual.nesterov, "Of `sgd`."},
       {"beta1", takes::real(0, 1), usual.beta1, "Of `adam` and `adamw`; below 1."},
       {"beta2", takes::real(0, 1), usual.beta2, "Of `adam` and `adamw`; below 1."},
       {"epsilon", takes::real(1e-30, 1), usual.epsilon, "Of `adam` and `adamw`."},
       {"weight_decay", amount, usual.weight_decay,
        "Of kernels, matrices and embeddings; not of biases, gains or slopes."},
       {"clip_norm", amount, usual.clip_norm,
        "The largest norm of all gradients together, or 0 for no limit."},
       {"sparse_tables", takes::flag(), usual.sparse_tables,
        "Update only [the rows of a table that a step used](train.md#embedding-tables)."},
       {"schedule", takes::one_of({"cosine", "step", "constant"}), "cosine",
        "Of the learning rate. `cosine` falls to zero."},
       {"warmup", takes::real(0, kMostSteps), schedule.warmup,
        "The length of a linear rise: in steps, or below 1 as a fraction of the run."},
       {"milestones", takes::list_of(takes::real(0, kMostSteps)), schedule.milestones,
        "Of `step`, given as `warmup` is."},
       {"gamma", takes::real(0, 1), schedule.gamma,
        "`step` multiplies the rate by it at each milestone."}}};
}

KeyTable label_loss_keys() {
  constexpr int64_t kLargestLabel = int64_t{1} << 53;
  const LabelLossOptions usual;
  return {
      "Training: the loss against labels",
      {{"loss", takes::one_of(loss_names()), "auto",
        "See [losses](train.md#losses-against-labels)."},
       {"output", takes::text(), Fallback::varies("The first"),
        "The output that is compared with the labels."},
       {"labels", takes::text(), usual.labels, "An array of the data, or an input of the model."},
       {"ignore_label",
        takes::whole(-kLargestLabel, kLargestLabel),
        {},
        "A label that does not count. Nor does padding that the split's `mask` marks."},
       {"class_axis", class_axis_type(),
        Fallback::varies(
            "The second of an image, otherwise the last, unless only the other fits the labels"),
        "Of `cross_entropy`."},
       {"next_token", takes::flag(), Fallback::varies("Whether the labels are an input"),
        "Each position predicts the next one's label."},
       {"label_smoothing", takes::real(0, 1), usual.label_smoothing,
        "Of `cross_entropy`; below 1."}}};
}

KeyTable range_keys() {
  const QatOptions usual;
  const QatOptions afresh = QatOptions::following_extremes();
  const auto fallback = [](const std::string& method, const std::string& method_afresh) {
    return Fallback::varies(fmt::format(
        "`{}`; `fixed` in `distill`; `{}` with `initialize: random`", method, method_afresh));
  };
  return {"Training: quantized ranges",
          {{"weight_ranges", takes::one_of(weight_range_names()),
            fallback(usual.weight_ranges, afresh.weight_ranges),
            "[How the weights' ranges move](train.md#quantization-aware-training)."},
           {"activation_ranges", takes::one_of(activation_range_names()),
            fallback(usual.activation_ranges, afresh.activation_ranges),
            "The same of activations. A method's own key chooses it too."},
           {"moving_rate", takes::real(0, 1), usual.moving_rate, "Of `moving_average_abs_max`."},
           {"window_size", takes::whole(1), usual.window_size,
            "Of `range_abs_max`, in optimizer steps."}}};
}

KeyTable teacher_keys() {
  constexpr double kLargest = std::numeric_limits<float>::max();
  const KeyTable array{
      "distill: a teacher's input",
      {{"array", takes::text(), Fallback::required(), "The array of the data that feeds it."}}};
  return {
      "distill: a teacher",
      {{"model", model_key_type(), Fallback::varies("The original model"),
        "Given as the recipe's `model` is."},
       {"name", takes::text(), Fallback::varies("`teacher`, `teacher2`, ..."),
        "For `losses` and the report."},
       {"inputs",
        takes::by_name(takes::flag() | takes::real(-kLargest, kLargest) | takes::text() |
                       takes::mapping({array})),
        {},
        "Feeds an input of the teacher with a constant, an input of the student, or an array."}}};
}

KeyTable distillation_loss_keys() {
  const DistillationOptions usual;
  const KeyType temperature = takes::real(0.01, 1000);
  return {
      "distill: a loss",
      {{"kind", takes::one_of(distillation_loss_names()), Fallback::required(),
        "See [losses](train.md#distillation-losses)."},
       {"weight", loss_weight_type(), 1, "Its factor in the total."},
       mentions_key("tensor", "The student's output or inner tensor; for `fsp`, a list of two.",
                    Fallback::varies("[From the outputs](train.md#distillation-losses)")),
       mentions_key("teacher_tensor", "The teacher's.",
                    Fallback::varies("The same name, or the output in the same place")),
       {"teacher", takes::text(), Fallback::varies("Each one, as a term of its own"),
        "A teacher's `name`."},
       {"temperature", temperature, usual.temperature, "Of `soft_label` and `dkd`: the student's."},
       {"teacher_temperature", temperature, Fallback::varies("`temperature`"), "The teacher's."},
       {"class_axis", class_axis_type(),
        Fallback::varies("[From the model](train.md#distillation-losses)"),
        "Of `soft_label` and `dkd`."},
       {"alpha", loss_weight_type(), usual.alpha,
        "Of `dkd`: the weight of the teacher's best class."},
       {"beta", loss_weight_type(), usual.beta, "Of `dkd`: the weight of the other classes."},
       {"relative", takes::flag(), usual.relative,
        "Of `l2`: divide by the teacher's own sum of squares."}}};
}

}  // namespace

std::vector<KeyTable> train_keys() {
  return {loop_keys(), optimizer_keys(), label_loss_keys(), range_keys()};
}

std::vector<KeyTable> distill_keys() {
  std::vector<KeyTable> tables = train_keys();
  tables.push_back(
      {"distill",
       {{"teacher", takes::list_of(takes::mapping({teacher_keys()}, "model")),
         Fallback::varies("The original model"), "The models to learn from."},
        {"losses", takes::list_of(takes::mapping({distillation_loss_keys()}, "kind")),
         Fallback::varies("Chosen from the outputs"), "What is compared, and how."},
        {"label_weight", loss_weight_type(),
         Fallback::varies(
             "`1` if a key describes that loss, such as `loss` or `ignore_label`; otherwise `0`"),
         "The weight of the loss against the labels."},
        {"own_text", takes::flag() | takes::whole(0, 1 << 24),
         Fallback::varies("Half of what the run reads, or more if the data is short"),
         "For [a language model](train.md#language-models): how many tokens it writes to train "
         "on, or `false`."}}});
  return tables;
}

}  // namespace wring
