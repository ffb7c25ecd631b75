#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

struct Vocabulary {
  // What each class of a CTC model adds to the text: nothing for the blank and other marks, and a
  // space for the end of a word.
  std::vector<std::string> spellings;
  std::vector<std::filesystem::path> files;
};

// The recipe's, or else the vocab.json or tokens.txt beside the model; empty if there is none.
// Throws InputError.
Vocabulary read_vocabulary(const DatasetOptions& options);

}  // namespace wring
