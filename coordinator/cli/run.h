#pragma once

#include "coordinator/report/report.h"
#include "coordinator/warnings.h"
#include "core/base/stopwatch.h"

// The parts of `wring run` that `wring bench` uses too. Both are collectives.
namespace wring {

struct Job;

// Only rank 0's file, arguments and working folder count.
RecipeSource share_source(Team& team, const RecipeArguments& arguments);

// Compresses, evaluates, and publishes the result. `whole` and `warnings` date from before the
// recipe was read. Only rank 0's report has the sizes and costs.
Report run_job(Job& job, const Stopwatch& whole, const WarningRecord& warnings);

}  // namespace wring
