#pragma once

#include <memory>

#include "coordinator/init/draft.h"
#include "coordinator/job/job.h"

namespace wring {

// The job that a draft would be, after all the checks of `wring check`. It logs and writes nothing.
// Throws InputError. `alone` is a team of one rank, and must outlive the job.
std::unique_ptr<Job> rehearse_draft(Team& alone, const Draft& draft);

}  // namespace wring
