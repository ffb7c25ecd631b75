#pragma once

#include <functional>
#include <string>
#include <vector>

#include "worker/comm/team.h"

namespace wring {

// Runs `work` inside Team::guard on `ranks` threads, each a rank. Returns how each ended: "",
// "input: MESSAGE" or "error: MESSAGE". Ranks that fall out of step end with an error that says so.
std::vector<std::string> run_ranks(int ranks, const std::function<void(Team&)>& work);

}  // namespace wring
