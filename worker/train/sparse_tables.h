#pragma once

#include <memory>
#include <vector>

#include "core/runtime/training_problem.h"
#include "worker/train/parameters.h"

namespace wring {

class Team;

// Trains the parameters that only Gather reads, and that have no mask or units, by the rows that a
// step looked up. A step's work and traffic grow with those rows alone, and memory with the rows
// ever used: the others stay in the model's constant, which may be a mapped file. The rows live on
// the host.
class SparseTables {
 public:
  // Takes the tables out of `problem`'s parameters, and gives their lookups training nodes, which
  // collect the rows' gradients as a backward pass goes by. Without `is_enabled` it takes none.
  SparseTables(TrainingProblem problem, bool is_enabled, Device& device);
  ~SparseTables();

  // What is left to train densely. Its model serves only to be run.
  const TrainingProblem& rest() const { return rest_; }
  bool empty() const { return tables_.empty(); }

  // A collective, after each batch: every rank learns the gradients of all its micro-batches.
  void share_gradients(Team& team);
  // For each table, the rows that have been used since the last call, with their moments and the
  // sum of their gradients.
  std::vector<Shard> take_used_rows();
  // Keeps those rows, once the optimizer has moved them.
  void update(const std::vector<Shard>& rows);
  void undo_last_update();

  // Gives `model` a copy of each table as it is now.
  void write(Model& model) const;

  // The trained rows, for a checkpoint.
  std::vector<std::string> state() const;
  void restore(const std::vector<std::string>& state);

 private:
  class Table;
  class Lookup;

  TrainingProblem rest_;
  std::vector<std::unique_ptr<Table>> tables_;
};

}  // namespace wring
