// The keys that the steps which train have in common.
#include <fmt/format.h>

#include <algorithm>

#include "compression/train/qat_settings.h"
#include "compression/train/training.h"
#include "core/settings/settings_enum.h"

namespace wring {
namespace {

// For keys that would have no effect.
void refuse(const Settings& keys, const std::vector<std::string>& names, const char* needed) {
  for (const std::string& name : names) {
    if (keys[name].present()) keys[name].fail(fmt::format("this applies only with {}", needed));
  }
}

std::optional<int64_t> read_optional(const Settings& value) {
  if (!value.present()) return std::nullopt;
  return value.integer();
}

double read_decay(const Settings& value) {
  const double decay = value.real();
  if (decay == 1) value.fail("this must be less than 1");
  return decay;
}

OptimizerOptions read_optimizer(const Settings& keys) {
  OptimizerOptions options;
  options.kind = read_enum<OptimizerKind>(keys["optimizer"]);
  if (options.kind == OptimizerKind::kSgd) {
    refuse(keys, {"beta1", "beta2", "epsilon"}, "`optimizer: adam` or `adamw`");
    options.momentum = read_decay(keys["momentum"]);
    options.nesterov = keys["nesterov"].flag();
    if (options.nesterov && options.momentum == 0) keys["nesterov"].fail("this needs momentum");
  } else {
    refuse(keys, {"momentum", "nesterov"}, "`optimizer: sgd`");
    options.beta1 = read_decay(keys["beta1"]);
    options.beta2 = read_decay(keys["beta2"]);
    options.epsilon = keys["epsilon"].real();
  }
  options.weight_decay = keys["weight_decay"].real();
  options.clip_norm = keys["clip_norm"].real();
  options.sparse_tables = keys["sparse_tables"].flag();
  return options;
}

bool asks_for_trials(const Settings& rate) {
  const std::string text = rate.text();
  if (text != "auto" && text.find_first_of("0123456789") == std::string::npos) {
    rate.fail("give a number, or auto");
  }
  return text == "auto";
}

ScheduleOptions read_schedule(const Settings& keys, ScheduleOptions options) {
  const Settings rate = keys["learning_rate"];
  if (!asks_for_trials(rate)) options.learning_rate = rate.real();
  options.kind = read_enum<ScheduleKind>(keys["schedule"]);
  options.warmup = keys["warmup"].real();
  if (options.kind != ScheduleKind::kStep) {
    refuse(keys, {"milestones", "gamma"}, "`schedule: step`");
    return options;
  }
  options.milestones = keys["milestones"].reals();
  options.gamma = keys["gamma"].real();
  return options;
}

TrainingOptions read_loop(const Settings& keys, TrainingOptions options, bool is_from_scratch) {
  if (keys["epochs"].present()) {
    if (keys["iterations"].present())
      keys["epochs"].fail("give `epochs` or `iterations`, not both");
    options.iterations.reset();
  }
  if (keys["iterations"].present()) options.iterations = keys["iterations"].integer();
  if (!options.iterations) options.epochs = keys["epochs"].real();
  options.accumulate = keys["accumulate"].integer();
  options.micro_batch = read_optional(keys["micro_batch"]);
  options.log_every = read_optional(keys["log_every"]);
  options.tune_every = read_optional(keys["tune_every"]);

  options.optimizer = read_optimizer(keys);
  // Where trials start. The given rate is for fine-tuning with Adam.
  if (options.optimizer.kind == OptimizerKind::kSgd) options.schedule.learning_rate *= 10;
  if (is_from_scratch) options.schedule.learning_rate *= 10;
  options.schedule = read_schedule(keys, options.schedule);
  return options;
}

LabelLossOptions read_loss(const Settings& keys) {
  LabelLossOptions options;
  options.kind = read_enum<LossKind>(keys["loss"]);
  if (keys["output"].present()) options.output = keys["output"].text();
  options.labels = keys["labels"].text();
  options.ignore_label = read_optional(keys["ignore_label"]);
  if (options.kind != LossKind::kAuto && options.kind != LossKind::kCrossEntropy) {
    refuse(keys, {"class_axis", "next_token", "label_smoothing"}, "`loss: cross_entropy`");
    return options;
  }
  options.class_axis = read_optional(keys["class_axis"]);
  if (keys["next_token"].present()) options.next_token = keys["next_token"].flag();
  if (keys["label_smoothing"].present()) {
    options.label_smoothing = read_decay(keys["label_smoothing"]);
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
  settings.initialize_randomly = keys["initialize"].choice() == "random";
  const bool is_from_scratch = settings.initialize_randomly;
  settings.sync_batch_norm =
      keys["batch_norm"].choice(is_from_scratch ? "sync" : "frozen") == "sync";
  settings.has_usual_length = !keys["epochs"].present() && !keys["iterations"].present();
  settings.loop = read_loop(keys, settings.loop, is_from_scratch);
  settings.finds_rate = asks_for_trials(keys["learning_rate"]);
  settings.loss = read_loss(keys);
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
