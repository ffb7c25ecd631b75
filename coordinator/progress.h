#pragma once

#include "worker/pass/progress.h"

namespace wring {

// Logs the start of a pass, and shows its progress on standard error: a bar on a terminal, and
// otherwise a line now and then. For rank 0.
ShowProgress announce_pass(const Workload& workload, int64_t samples_done);

}  // namespace wring
