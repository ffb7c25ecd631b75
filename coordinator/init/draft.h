#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

namespace wring {

// A recipe as `wring init` prints it.
struct Draft {
  struct Line {
    std::string text;     // YAML, in which the user's words have been through yaml_text()
    std::string comment;  // above it; a line may be a comment alone
  };

  std::string model;
  Line format;
  Line preprocess;
  Line classes;
  Line inputs;
  Line calibration;
  Line eval;
  Line step;
  Line evaluate;

  std::string text() const;
};

// A scalar that YAML reads as this very text, in a block or between brackets. Throws InputError
// unless it is UTF-8.
std::string yaml_text(const std::string& text);

// "preprocess: {resize: 256, ...}", with the keys for images that differ from their defaults.
std::string yaml_of(const Preprocess& preprocess);

}  // namespace wring
