#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

namespace wring::huggingface {

using Json = nlohmann::json;

// safetensors' own limit on a header. The largest tokenizers take a third of it.
constexpr size_t kMostJsonBytes = 100'000'000;

// These throw InputError unless the text is one object, within the limits on size and depth.
Json parse_json(std::string_view text);
Json read_json(const std::filesystem::path& file);

// Null if `object` is no object, or has no such key.
const Json& member(const Json& object, std::string_view key);

// Throws InputError if `bytes` are the stub that Git leaves for a file that LFS has not fetched.
void refuse_lfs_pointer(std::string_view bytes);

}  // namespace wring::huggingface
