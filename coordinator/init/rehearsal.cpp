#include "coordinator/init/rehearsal.h"

#include <fmt/format.h>
#include <unistd.h>

#include "coordinator/logging.h"

namespace wring {

std::unique_ptr<Job> rehearse_draft(Team& alone, const Draft& draft) {
  struct Silence {
    Silence() { start_logging(false); }
    Silence(const Silence&) = delete;
    Silence& operator=(const Silence&) = delete;
    ~Silence() { start_logging(true); }
  } const silence;
  // Where the recipe will be saved is not known, so no real output folder is looked at.
  const std::filesystem::path nowhere =
      std::filesystem::temp_directory_path() / fmt::format("wring-init-{}", getpid());
  return std::make_unique<Job>(alone,
                               read_recipe({.file = "recipe.yaml",
                                            .text = draft.text(),
                                            .working_folder = std::filesystem::current_path(),
                                            .output = nowhere}));
}

}  // namespace wring
