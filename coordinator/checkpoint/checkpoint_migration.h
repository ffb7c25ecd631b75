#pragma once

#include <string>
#include <vector>

#include "coordinator/job/dependencies.h"
#include "coordinator/output/checkpoint_file.h"

namespace wring {

// What both kinds of checkpoint begin with. A step's file goes on with its StepResults, the costs
// before each step, and the model. A progress file, with the checksum of the step's that it
// follows, and the journal.
struct CheckpointHeader {
  std::vector<Dependencies> stages;  // up to the file's own
  std::string log;
  std::string hardware;                            // that did the work; empty if it is not known
  std::vector<std::vector<std::string>> warnings;  // of each finished step

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(stages, log, hardware, warnings);
  }
};

// Gives a released format's content today's form, so that no other code meets an older one.
// `current` is what `job` depends on.
void migrate(CheckpointContent& content, bool is_of_step, const Job& job,
             const std::vector<Dependencies>& current);

}  // namespace wring
