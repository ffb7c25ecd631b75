#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace wring::huggingface {

// Whether it is `OWNER/MODEL` or `MODEL`, in the letters that the Hub allows.
bool is_hub_name(const std::string& name);

// The folder of the model's main revision in the local cache, which is where Hugging Face's own
// tools keep it. Nothing is downloaded. Throws InputError if several owners have such a model.
std::optional<std::filesystem::path> find_in_cache(const std::string& name);

}  // namespace wring::huggingface
