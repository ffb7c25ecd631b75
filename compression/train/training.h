#pragma once

#include <functional>
#include <string>
#include <vector>

#include "compression/step.h"
#include "core/runtime/training_problem.h"
#include "quant/options.h"
#include "quant/qat/training.h"
#include "worker/train/training_options.h"

// What the steps that train have in common. Each builds a problem, may add to its model, tensors
// and losses, and hands it to the function below that matches the method of Step that it is in.
namespace wring {

struct TrainingSettings {
  TrainingOptions loop;
  LabelLossOptions loss;
  QatOptions quantizers;
  std::vector<Mention> freeze;    // patterns of nodes whose weights stay
  bool finds_rate = true;         // by trials, near the loop's; if not, that is the recipe's
  bool has_usual_length = false;  // the recipe gives none
  // If given, about so many batches are set aside, and judge the run whatever its rate.
  std::optional<int64_t> batches_aside;
  bool sync_batch_norm = false;
  bool initialize_randomly = false;
  bool chooses_ranges = false;  // the recipe asks for other range methods than the defaults
  std::string where;            // the step's place in the recipe
};

// In the order of OptimizerKind.
std::vector<std::string> optimizer_names();

// Reads the shared keys. `defaults` gives the range methods and the length of the run. Its
// `iterations` may yet change with the model, so the filled-in recipe does not show them.
TrainingSettings read_training_settings(const Settings& keys, TrainingSettings defaults = {});

// The model with its parameters, and its batch norms and quantizers as TrainingNodes, but no loss.
// Activations keep their names.
// Throws InputError for a pattern that matches nothing, or if nothing is left to train.
TrainingProblem make_training_problem(Model model, const TrainingSettings& settings, uint64_t seed);

// Adds the loss against the data's labels, as one term named after its kind.
void add_label_loss(TrainingProblem& problem, const TrainingSettings& settings, double weight = 1);

// A summary of the parameters, optimizer and length, and the data that they need.
StepPlan plan_training(const TrainingProblem& problem, const TrainingSettings& settings);

// Throws InputError for keys that the data cannot serve, and warns of those that will have no
// effect. `context.train` may be null.
void check_training_keys(const TrainingProblem& problem, const TrainingSettings& settings,
                         const StepContext& context);

// A collective. Checks the keys, goes forward and back on a few samples, and reads every label. It
// may change the state of the problem's nodes. Throws InputError.
void rehearse_training(const TrainingProblem& problem, const TrainingSettings& settings,
                       const StepContext& context);

// Takes out of a copy of a problem's model what only training needed, such as a teacher.
using RemoveTeachers = std::function<void(Model&)>;

// A collective. Sets `result` to the state that is kept, after `strip`. `excess` has the problem's
// losses, each less the least that it could be; it may be empty if that is 0.
StepOutcome run_training(const TrainingProblem& problem, const TrainingSettings& settings,
                         const StepContext& context, Model& result,
                         const RemoveTeachers& strip = {}, const std::vector<Loss>& excess = {});

}  // namespace wring
