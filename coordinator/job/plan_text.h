#pragma once

#include <string>

namespace wring {

struct Job;

// What `wring check` prints.
std::string describe_plan(const Job& job);

}  // namespace wring
