#pragma once

#include <string_view>

namespace wring {

// These write to the process's default log, which the coordinator points at standard error and the
// output folder on rank 0, and silences elsewhere. Any thread may call them.
void log_info(std::string_view message);
void log_warning(std::string_view message);
void log_debug(std::string_view message);  // reaches the log file only

}  // namespace wring
