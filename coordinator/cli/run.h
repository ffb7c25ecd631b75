#pragma once

#include "coordinator/report/report.h"
#include "coordinator/warnings.h"
#include "core/base/stopwatch.h"

// The parts of `wring run` that `wring bench` uses too. Both are collectives.
namespace wring {

class SharedBaseline;
struct Job;

// How one run of a job goes. None of it changes the result.
struct RunOptions {
  bool is_fresh = false;    // it discards the output folder's checkpoints
  bool keeps_steps = true;  // their checkpoints outlast the run
  // What other jobs on the same model and data compute too; null for a job by itself.
  SharedStatistics* statistics = nullptr;
  SharedBaseline* baseline = nullptr;
};

// Only rank 0's file, arguments and working folder count.
RecipeSource share_source(Team& team, const RecipeArguments& arguments);

// Compresses, evaluates, and publishes the result. `whole` and `warnings` date from before the
// recipe was read. Only rank 0's report has the sizes and costs.
Report run_job(Job& job, const RunOptions& options, const Stopwatch& whole,
               const WarningRecord& warnings);

}  // namespace wring
