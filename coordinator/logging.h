#pragma once

#include <string>

namespace wring {

// Points the default log at standard error and at a transcript on rank 0, and silences it
// elsewhere.
void start_logging(bool is_coordinator);

// Every line since the start or the last clearing, with its time, after the earlier log.
std::string log_transcript();
void set_earlier_log(const std::string& log);
void clear_log_transcript();

}  // namespace wring
