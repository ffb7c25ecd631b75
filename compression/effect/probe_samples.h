#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

namespace wring {

// The few calibration samples on which a step measures itself. A costly model gets fewer, and no
// number depends on the ranks or on the clock.
class ProbeSamples {
 public:
  // May run the model on a few samples. `data` must outlive this object and what it gives.
  // Batches are cut only if the model `takes_any_rows`.
  ProbeSamples(const Model& model, const Dataset& data, bool takes_any_rows);

  // Each layer's share of the multiply-adds.
  const std::map<std::string, double>& work() const { return work_; }
  double multiply_adds() const { return multiply_adds_; }  // of a sample

  // A small part of what calibration costs, in batches that a backward pass can hold.
  std::unique_ptr<Dataset> first_look() const;
  // Enough to decide by, in the user's own batches, on which dynamic ranges depend.
  std::unique_ptr<Dataset> close_look() const;
  // Enough to rank the roundings by, in batches that a backward pass can hold.
  std::unique_ptr<Dataset> for_effects() const;

  // At least that many, in the user's own batches.
  std::unique_ptr<Dataset> some(int64_t count) const;

  // How often to go back through each of these samples, so that few still tell enough.
  int64_t projections_for(const Dataset& samples) const;

 private:
  int64_t samples_worth(double multiply_adds) const;
  int64_t backward_rows() const;
  std::unique_ptr<Dataset> pieces(int64_t samples, int64_t most_rows) const;

  const Dataset& data_;
  bool takes_any_rows_;
  std::vector<InputSpec> inputs_;
  std::map<std::string, double> work_;
  double multiply_adds_ = 1;
};

}  // namespace wring
