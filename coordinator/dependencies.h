#pragma once

#include <map>
#include <string>
#include <vector>

#include "coordinator/inputs.h"

namespace wring {

struct Job;

// All that one stage of a job reads, beside the result of the stage before it. The keys are for
// messages: "the model", "data.train". No value holds a path, so files may move.
using Dependencies = std::map<std::string, std::string>;

// How files are known: a few that a recipe names, and the many of a data set.
struct FileDigester {
  std::function<std::string(const Paths&)> of_named;
  std::function<std::string(const ForEachFile&)> of_samples;
};

// Of each step, and then of the evaluation.
std::vector<Dependencies> find_dependencies(const Job& job, const FileDigester& digester);
// A collective, in which the ranks share the reading.
std::vector<Dependencies> find_dependencies(const Job& job);

// Names what differs, as in "data.train, the model"; empty if nothing does.
std::string describe_differences(const Dependencies& before, const Dependencies& now);

}  // namespace wring
