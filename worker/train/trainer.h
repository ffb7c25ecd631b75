#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/runtime/training_executor.h"
#include "worker/pass/journal.h"
#include "worker/pass/padding.h"
#include "worker/train/exchange.h"
#include "worker/train/optimizer.h"
#include "worker/train/shares.h"
#include "worker/train/sparse_tables.h"

namespace wring {

// The terms of a loss, over any number of samples.
struct LossSums {
  struct Term {
    std::string name;
    double weight = 1;
    double total = 0;
    double count = 0;

    double mean() const { return count > 0 ? total / count : 0; }

    template <typename Archive>
    void serialize(Archive& archive) {
      archive(name, weight, total, count);
    }
  };
  std::vector<Term> terms;

  void add(const LossSums& more);
  double loss() const;
  bool counts_anything() const;
};

// `batch` with the problem's extra inputs. Throws InputError if the data lacks one.
Batch with_extra_inputs(const TrainingProblem& problem, Batch batch);

// What the losses see of `batch`, and of the problem's `tensors` for it: no repeated row.
LossInputs loss_inputs(const MarkedTensors& tensors, const Batch& batch);

// Computes the same with the model's ordinary kernels. Threads may share it.
class LossFeeder {
 public:
  // `problem` must outlive it. `model` is the problem's, at any stage of training.
  LossFeeder(const TrainingProblem& problem, const Model& model, Device& device);

  LossInputs operator()(const Batch& batch) const;

 private:
  const TrainingProblem& problem_;
  PaddingFinder padding_;
  Executor executor_;
};

// The terms of every loss of `problem`.
std::vector<LossTerm> loss_terms(const TrainingProblem& problem, const LossInputs& inputs);

// Takes optimizer steps, together with the other ranks' trainers.
class Trainer {
 public:
  // The references must outlive the trainer, and so must those in `pass`.
  Trainer(const TrainingProblem& problem, const TrainingData& data, const OptimizerOptions& options,
          const Pass& pass, const Seating& seating);

  struct Outcome {
    LossSums losses;     // over all ranks
    std::string spoilt;  // "loss" or "gradient", if it was not finite; then nothing was updated
  };
  // A collective, for use inside Team::guard: one step, over `batches` shares from `next_share`.
  Outcome step(int64_t batches, const std::function<Share()>& next_share, double learning_rate);

  // A collective. Takes back the last update, so that the parameters are the last that gave finite
  // results.
  void undo_last_update();

  // Lets the problem's masks grow to `progress`. It cannot be undone.
  void grow_masks(double progress);

  // The problem's model, with the parameters and the state of its nodes as they are now, settled.
  Model model() const;

  // A collective, between steps. On rank 0, its result gives once all that later steps depend on. A
  // trainer of the same problem can go on from it, at any number of ranks.
  Journal::Save gather_state();
  void restore(std::string_view state);

 private:
  LossSums run_batch(const Share& share);
  std::vector<LossTerm> forward(const Share& share, const Batch& batch,
                                const Tensors& leaves) const;
  Tensor weigh(const std::vector<LossTerm>& terms, int64_t global_samples);
  void end_step();

  const TrainingProblem& problem_;
  const TrainingData& data_;
  Team& team_;
  const Seating& seating_;
  PaddingFinder padding_;
  Exchange exchange_;
  SparseTables tables_;
  TrainingExecutor executor_;
  ParameterStore parameters_;
  Optimizer optimizer_;
  std::optional<Model> with_grown_masks_;  // also of weights that are not trained
};

}  // namespace wring
