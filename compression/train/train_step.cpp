#include "compression/train/train_step.h"

#include "compression/train/training.h"

namespace wring {
namespace {

class TrainStep : public Step {
 public:
  explicit TrainStep(TrainingSettings settings) : settings_(std::move(settings)) {}

  StepPlan plan(Model& model, const Target& /*target*/) const override {
    return plan_training(make_problem(model, 0), settings_);
  }

  void rehearse(const Model& model, const StepContext& context) const override {
    rehearse_training(make_problem(model, context.seed), settings_, context);
  }

  StepOutcome run(Model& model, const StepContext& context) const override {
    const TrainingProblem problem = make_problem(std::move(model), context.seed);
    return run_training(problem, settings_, context, model);
  }

 private:
  TrainingProblem make_problem(Model model, uint64_t seed) const {
    TrainingProblem problem = make_training_problem(std::move(model), settings_, seed);
    add_label_loss(problem, settings_);
    return problem;
  }

  TrainingSettings settings_;
};

}  // namespace

std::unique_ptr<Step> make_train_step(const Settings& settings, const Target& /*target*/) {
  return std::make_unique<TrainStep>(read_training_settings(settings));
}

}  // namespace wring
