#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace wring {

enum class OptimizerKind : uint8_t { kSgd, kAdam, kAdamW };

struct OptimizerOptions {
  OptimizerKind kind = OptimizerKind::kAdamW;
  double momentum = 0.9;  // of SGD
  bool nesterov = false;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double clip_norm = 0;       // of all gradients together; 0 for no clipping
  bool sparse_tables = true;  // only the rows that a step looked up are updated
};

enum class ScheduleKind : uint8_t { kCosine, kStep, kConstant };

// Lengths below 1 are fractions of the whole run; others count optimizer steps.
struct ScheduleOptions {
  ScheduleKind kind = ScheduleKind::kCosine;
  double learning_rate = 1e-4;
  double warmup = 0.05;
  std::vector<double> milestones = {0.5, 0.75};  // of kStep, which multiplies by `gamma` at each
  double gamma = 0.1;
};

struct TrainingOptions {
  OptimizerOptions optimizer;
  ScheduleOptions schedule;
  double epochs = 1;
  std::optional<int64_t> iterations;   // optimizer steps, in place of `epochs`
  int64_t accumulate = 1;              // batches in one optimizer step
  std::optional<int64_t> micro_batch;  // see choose_micro_batch()
  std::optional<int64_t> log_every;    // in optimizer steps
  std::optional<int64_t> tune_every;
  bool is_trial = false;  // of a learning rate: it says less, and may meet no label that counts
};

enum class LossKind : uint8_t { kCrossEntropy, kBce, kMse, kL1, kAuto };

struct LabelLossOptions {
  LossKind kind = LossKind::kAuto;
  std::string output;             // empty for the first
  std::string labels = "labels";  // an array of the data, or an input of the model
  std::optional<int64_t> ignore_label;
  // The rest are of kCrossEntropy.
  std::optional<int64_t> class_axis;  // absent: found from the shapes
  // Whether each position predicts the next one's label. Absent: if the labels are a model input.
  std::optional<bool> next_token;
  double label_smoothing = 0;
};

}  // namespace wring
