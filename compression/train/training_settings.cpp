// The keys that the steps which train have in common.
#include <fmt/format.h>

#include <algorithm>

#include "compression/train/qat_settings.h"
#include "compression/train/training.h"
#include "core/settings/settings_enum.h"
#include "worker/train/label_loss.h"

namespace wring {
namespace {

constexpr int64_t kMostSteps = 1'000'000'000;
constexpr double kLargestValue = 1e30;
constexpr int64_t kLargestLabel = int64_t{1} << 53;

// For keys that would have no effect.
void refuse(const Settings& keys, const std::vector<std::string>& names, const char* needed) {
  for (const std::string& name : names) {
    if (keys[name].present()) keys[name].fail(fmt::format("this applies only with {}", needed));
  }
}

std::optional<int64_t> read_optional(const Settings& value, int64_t lowest, int64_t highest,
                                     std::optional<int64_t> fallback) {
  if (!value.present() && !fallback) return std::nullopt;
  return value.integer(lowest, highest, fallback);
}

double read_decay(const Settings& value, double fallback) {
  const double decay = value.real(0, 1, fallback);
  if (decay == 1) value.fail("this must be less than 1");
  return decay;
}

OptimizerOptions read_optimizer(const Settings& keys, OptimizerOptions options) {
  options.kind = read_enum(keys["optimizer"], optimizer_names(), options.kind);
  if (options.kind == OptimizerKind::kSgd) {
    refuse(keys, {"beta1", "beta2", "epsilon"}, "`optimizer: adam` or `adamw`");
    options.momentum = read_decay(keys["momentum"], options.momentum);
    options.nesterov = keys["nesterov"].flag(options.nesterov);
    if (options.nesterov && options.momentum == 0) keys["nesterov"].fail("this needs momentum");
  } else {
    refuse(keys, {"momentum", "nesterov"}, "`optimizer: sgd`");
    options.beta1 = read_decay(keys["beta1"], options.beta1);
    options.beta2 = read_decay(keys["beta2"], options.beta2);
    options.epsilon = keys["epsilon"].real(1e-30, 1, options.epsilon);
  }
  options.weight_decay = keys["weight_decay"].real(0, kLargestValue, options.weight_decay);
  options.clip_norm = keys["clip_norm"].real(0, kLargestValue, options.clip_norm);
  options.sparse_tables = keys["sparse_tables"].flag(options.sparse_tables);
  return options;
}

ScheduleOptions read_schedule(const Settings& keys, ScheduleOptions options) {
  options.learning_rate = keys["learning_rate"].real(0, kLargestValue, options.learning_rate);
  options.kind = read_enum(keys["schedule"], {"cosine", "step", "constant"}, options.kind);
  options.warmup = keys["warmup"].real(0, kMostSteps, options.warmup);
  if (options.kind != ScheduleKind::kStep) {
    refuse(keys, {"milestones", "gamma"}, "`schedule: step`");
    return options;
  }
  const Settings milestones = keys["milestones"];
  if (milestones.present()) options.milestones.clear();
  for (const Settings& item : milestones.items()) {
    options.milestones.push_back(item.real(0, kMostSteps));
  }
  if (!milestones.present()) {
    std::vector<std::string> texts;
    texts.reserve(options.milestones.size());
    for (const double milestone : options.milestones) texts.push_back(fmt::format("{}", milestone));
    milestones.fill_in(texts);
  }
  options.gamma = keys["gamma"].real(0, 1, options.gamma);
  return options;
}

TrainingOptions read_loop(const Settings& keys, TrainingOptions options, bool is_from_scratch) {
  if (keys["epochs"].present()) {
    if (keys["iterations"].present())
      keys["epochs"].fail("give `epochs` or `iterations`, not both");
    options.iterations.reset();
  }
  options.iterations = read_optional(keys["iterations"], 1, kMostSteps, options.iterations);
  if (!options.iterations) options.epochs = keys["epochs"].real(1e-6, 1e6, options.epochs);
  options.accumulate = keys["accumulate"].integer(1, kMostSteps, options.accumulate);
  options.log_every = read_optional(keys["log_every"], 1, kMostSteps, options.log_every);
  options.tune_every = read_optional(keys["tune_every"], 1, kMostSteps, options.tune_every);

  options.optimizer = read_optimizer(keys, options.optimizer);
  // The given default is for fine-tuning with Adam.
  if (options.optimizer.kind == OptimizerKind::kSgd) options.schedule.learning_rate *= 10;
  if (is_from_scratch) options.schedule.learning_rate *= 10;
  options.schedule = read_schedule(keys, options.schedule);
  return options;
}

LabelLossOptions read_loss(const Settings& keys, LabelLossOptions options) {
  options.kind = read_enum(keys["loss"], loss_names(), options.kind);
  if (keys["output"].present()) options.output = keys["output"].text();
  options.labels = keys["labels"].text(options.labels);
  options.ignore_label =
      read_optional(keys["ignore_label"], -kLargestLabel, kLargestLabel, options.ignore_label);
  if (options.kind != LossKind::kAuto && options.kind != LossKind::kCrossEntropy) {
    refuse(keys, {"class_axis", "next_token", "label_smoothing"}, "`loss: cross_entropy`");
    return options;
  }
  constexpr int64_t kMostAxes = 8;
  options.class_axis = read_optional(keys["class_axis"], -kMostAxes, kMostAxes, options.class_axis);
  if (keys["next_token"].present()) options.next_token = keys["next_token"].flag();
  if (keys["label_smoothing"].present()) {
    options.label_smoothing = read_decay(keys["label_smoothing"], options.label_smoothing);
  }
  if (options.class_axis || options.next_token.value_or(false) || options.label_smoothing > 0) {
    options.kind = LossKind::kCrossEntropy;
  }
  return options;
}

}  // namespace

std::vector<std::string> optimizer_names() { return {"sgd", "adam", "adamw"}; }

TrainingSettings read_training_settings(const Settings& keys, TrainingSettings defaults) {
  TrainingSettings settings = std::move(defaults);
  settings.where = keys.where();
  settings.initialize_randomly =
      keys["initialize"].choice({"model", "random"},
                                settings.initialize_randomly ? "random" : "model") == "random";
  const bool is_from_scratch = settings.initialize_randomly;
  settings.sync_batch_norm =
      keys["batch_norm"].choice({"frozen", "sync"},
                                settings.sync_batch_norm || is_from_scratch ? "sync" : "frozen") ==
      "sync";
  settings.loop = read_loop(keys, settings.loop, is_from_scratch);
  settings.loss = read_loss(keys, settings.loss);
  const QatOptions usual = is_from_scratch ? QatOptions::following_extremes() : settings.quantizers;
  settings.quantizers = read_qat_options(keys, usual);
  settings.chooses_ranges = settings.quantizers != usual;
  keys["freeze"].texts();  // so that the filled-in recipe shows the key
  for (const Settings& item : keys["freeze"].items()) {
    settings.freeze.push_back({item.text(), item.where()});
  }
  return settings;
}

}  // namespace wring
