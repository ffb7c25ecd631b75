#pragma once

#include <map>
#include <string>
#include <vector>

namespace wring {

struct Job;

// All that one stage of a job reads, beside the result of the stage before it. The keys are for
// messages: "the model", "data.train". No value holds a path, so files may move.
using Dependencies = std::map<std::string, std::string>;

// Of each step, and then of the evaluation. It reads the input files, so call it on one rank.
std::vector<Dependencies> find_dependencies(const Job& job);

// Names what differs, as in "data.train, the model"; empty if nothing does.
std::string describe_differences(const Dependencies& before, const Dependencies& now);

}  // namespace wring
