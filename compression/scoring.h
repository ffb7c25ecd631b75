#pragma once

#include <optional>
#include <vector>

#include "compression/step.h"
#include "worker/worker.h"

namespace wring {

// How a candidate did on the scoring samples.
struct Verdict {
  double score = 0;  // by Scoring::metric()
  double drop = 0;   // from the reference's score; positive is worse
  // The outputs' squared error over the reference's energy. It is smooth where a metric moves in
  // steps, so it is the better guide to which candidate is nearer. Infinite if it is not a number.
  double noise = 0;
  std::optional<double> margin;  // of the drop, as in Scores, if it was asked for
};

// The SQNR that goes with a noise.
double decibels(double noise);

// Compares candidates with a reference model, for steps that choose among them. It reads
// StepContext::scoring, and so never the evaluation data.
class Scoring {
 public:
  // A collective. Runs `reference` once, and keeps its outputs if they are small. Both arguments
  // must outlive this object.
  Scoring(const Model& reference, const StepContext& context);

  const MetricOptions& metric() const { return metrics_.front(); }
  // False if no output is floating. A verdict's noise is then its drop.
  bool has_sqnr() const { return metrics_.size() > 1; }

  // A collective of `worker`, which is the context's or a task's. Threads may call it at once.
  Verdict judge(const Model& candidate, Worker& worker, Margins margins = Margins::kSkip) const;

 private:
  const Model& reference_;
  const Dataset& data_;
  std::vector<MetricOptions> metrics_;  // the context's, then `sqnr`
  std::optional<Predictions> reference_outputs_;
};

}  // namespace wring
