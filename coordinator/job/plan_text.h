#pragma once

#include <string>

#include "coordinator/format.h"

namespace wring {

struct Job;

// What `wring check` prints.
std::string describe_plan(const Job& job, const Table& needs = {});

}  // namespace wring
