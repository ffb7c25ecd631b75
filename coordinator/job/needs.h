#pragma once

#include <optional>

#include "compression/forecast.h"
#include "coordinator/format.h"

// What a job is expected to take.
namespace wring {

struct Job;

struct Needs {
  Forecast of_rank;
  // In the output folder.
  int64_t result_bytes = 0;
  int64_t checkpoint_bytes = 0;  // of the steps; those within a step take as much again
};

// A collective. Absent unless the job packs a language model on CPUs, and every step can tell.
std::optional<Needs> foresee_needs(Job& job, int64_t result_bytes);

// A collective. Throws InputError if the job cannot fit even at the low end of the forecast's
// error, and warns if it may not.
void require_room(const Job& job, const Needs& needs);

// A collective, of about half a second: rows for the plan.
Table describe_needs(Job& job, const Needs& needs);

}  // namespace wring
