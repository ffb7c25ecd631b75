#pragma once

#include <functional>
#include <optional>
#include <string>

#include "coordinator/runtime/account.h"
#include "coordinator/runtime/deployed_model.h"

namespace wring {

struct Job;

// The original and the result in the target's runtime, as far as wring can run that.
class Deployment {
 public:
  // A collective of `worker`, which tries both models on the first batch of the job's assessment.
  // `compressed` was read from `file`, or is the original itself. The references must outlive this.
  Deployment(const Job& job, Worker& worker, const Model& compressed, const ModelFile& file);

  // A collective. Calls `measure` with the models in the runtime. If they cannot be, or the runtime
  // fails on any rank, it calls it with models that wring simulates.
  using Measure = std::function<void(const Candidate& baseline, const Candidate& compressed)>;
  void evaluate(const Measure& measure);

  // A collective, at the end, whose account is whole on rank 0. That rank times the models, and
  // the last compares the runtime with wring's simulation. Only rank 0 need know `multiply_adds`.
  RuntimeAccount conclude(int64_t multiply_adds);

 private:
  std::string find_obstacle() const;
  std::string compare_releases();
  std::string open();
  std::string explain_refusal(const std::string& message);
  std::string blame_result(const DeployedModel::Failure& failure) const;
  std::string agree_on(const std::string& problem);
  DeployedModel* deployed_original();
  std::pair<Candidate, Candidate> candidates(bool are_deployed);
  std::optional<SimulationCheck> check(int64_t multiply_adds);
  void time(RuntimeAccount& account);

  const Job& job_;
  Worker& worker_;
  const Model& compressed_;
  ModelFile file_;
  Batch first_batch_;
  std::optional<DeployedModel> original_;  // absent if it is the result, or is not ONNX
  std::optional<DeployedModel> result_;    // absent unless the runtime runs it
  std::string why_simulated_;
  std::string fault_;
};

}  // namespace wring
