#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

// What the files beside a model say of its images and its classes.
namespace wring {

using Sides = std::array<int64_t, 2>;  // height and width

struct Published {
  std::filesystem::path file;  // that gives `preprocess`; empty if none does
  Preprocess preprocess;
  std::vector<std::string> left_out;  // what it also asks for, and wring does not do
  std::vector<std::string> classes;   // in the order of the outputs; empty if no file names them
};

// From the preprocessor_config.json of `transformers`, the config.json of timm, or the YAML of
// PaddleClas, PaddleX and PaddleDetection. `fixed` is the only size that the model takes, if any.
// Throws InputError for a damaged file.
Published read_published(const std::filesystem::path& model, std::optional<Sides> fixed);

// The parts of that. Each leaves `published` alone if its files are not there.
void read_hugging_face_files(const std::filesystem::path& model, std::optional<Sides> fixed,
                             Published& published);
void read_paddle_files(const std::filesystem::path& model, Published& published);

}  // namespace wring
