#pragma once

#include <filesystem>

#include "coordinator/init/draft.h"

namespace wring {

class Team;
struct ModelFile;

// Fills in the draft's `preprocess`, `classes` and perhaps `evaluate`, for the images in `data`.
// `input` takes them. Throws InputError if the model cannot run on them.
void draft_image_keys(Team& alone, const ModelFile& model, const InputSpec& input,
                      const std::filesystem::path& data, Draft& draft);

}  // namespace wring
