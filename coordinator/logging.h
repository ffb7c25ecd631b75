#pragma once

#include <string>

namespace wring {

// Points the default log at standard error and at a transcript on rank 0, and silences it
// elsewhere.
void start_logging(bool is_coordinator);

// Everything logged so far, with times and debug lines. No other thread may be logging.
std::string take_log_transcript();

}  // namespace wring
