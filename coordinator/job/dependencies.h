#pragma once

#include <map>
#include <string>
#include <vector>

#include "coordinator/job/inputs.h"
#include "core/settings/settings_document.h"

namespace wring {

struct Job;

// One thing that a stage reads, as lines of text. No line holds a path, so files may move.
struct Dependency {
  std::string given;  // what the user chose, and the content of files
  std::string all;    // the same, with the defaults

  // Whether all that either side was given holds for the other. So a key that is new, or whose
  // default has changed, is no difference.
  bool agrees_with(const Dependency& other) const;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(given, all);
  }
};

// Whether each line of `part` is in `whole`, and as often.
bool has_lines_of(const std::string& whole, const std::string& part);

// All that one stage of a job reads, beside the result of the stage before it. The keys are for
// messages: "the model", "data.train".
using Dependencies = std::map<std::string, Dependency>;

inline constexpr const char* kRevisionSubject = "the step itself, whose earlier result was wrong";

// How dependencies are put into words.
struct DependencyTerms {
  std::function<std::string(const Paths&)> digest_named;  // the few files that a recipe names
  std::function<std::string(const ForEachFile&)> digest_samples;
  decltype(&SettingsDocument::as_lines) spell;
};

// Of each step, and then of the evaluation.
std::vector<Dependencies> find_dependencies(const Job& job, const DependencyTerms& terms);
// A collective, in which the ranks share the reading.
std::vector<Dependencies> find_dependencies(const Job& job);

// Names what differs, as in "data.train, the model"; empty if nothing does.
std::string describe_differences(const Dependencies& before, const Dependencies& now);

}  // namespace wring
