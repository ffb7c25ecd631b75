#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/verdict/default_gate.h"
#include "coordinator/verdict/evaluation.h"

// The measuring of a job's result, which every job that compresses gets.
namespace wring {

class SharedBaseline;
struct Job;
struct Report;

// Without `eval`. A language model's every token is a sample of its divergence, so it needs only
// one look.
inline constexpr int64_t kTokensAtOneLook = 2048;

struct Assessment {
  // The key under `data` of the samples, kMadeUpSource or kOwnTextSource. Empty if there are
  // none. Until the model has written that text, `data` stands in for it.
  std::string source;
  std::shared_ptr<const Dataset> data;  // all of which counts, if it is `eval`
  std::string shared_with;      // the key of a split that a step reads, if `eval` has samples of it
  bool outputs_line_up = true;  // with the original's, as a voice's and chosen boxes need not
  Evidence evidence = Evidence::kOriginal;
  std::vector<MetricEntry> metrics;  // with the defaults and their gates
  std::optional<ScoreProbe> probe;
  int64_t sample_cost = 0;    // in multiply-adds
  int64_t sample_tokens = 0;  // of a language model; otherwise 0
  bool is_timed = true;       // if the target's runtime runs it
};

// A collective, once the job's other splits are open. Throws InputError if a metric cannot be
// computed, or if the original is no better than guessing.
Assessment plan_assessment(Job& job);

// A collective. Measures the file that was `written`; with no steps, the recipe's `compressed`, or
// else the original alone. `shared` may be null.
void assess(Job& job, const ModelFile& written, SharedBaseline* shared, Report& report);

}  // namespace wring
