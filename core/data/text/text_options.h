#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace wring {

inline constexpr int64_t kUsualSequenceLength = 512;
inline constexpr const char* kUsualTextField = "text";

struct TextOptions {
  std::filesystem::path model;  // its folder, or a file in that, which leads to the files beside it
  // If the model's own file holds them: the text of its tokenizer.json, and its context.
  std::function<std::string()> own_tokenizer;
  std::function<int64_t()> own_context;
  std::optional<int64_t> sequence_length;
  std::optional<std::string> field;  // of a JSON record
};

}  // namespace wring
