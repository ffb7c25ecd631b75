#pragma once

#include <array>
#include <filesystem>
#include <vector>

#include "core/files/language/architecture.h"

// A language model as transformers' save_pretrained leaves it. Errors are InputErrors.
namespace wring::huggingface {

constexpr const char* kConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";
constexpr const char* kAdapterFile = "adapter_config.json";
constexpr std::array kCompanionFiles{
    "added_tokens.json", "chat_template.jinja",     "chat_template.json", "generation_config.json",
    "merges.txt",        "special_tokens_map.json", "tokenizer.json",     "tokenizer.model",
    "vocab.json",        "tokenizer_config.json"};

// A link that leads nowhere counts, so that it is reported when it is read.
bool has_file(const std::filesystem::path& folder, const std::string& name);

// For a file that goes into a result unread. Any file would pass for such a one, so a link may lead
// only to where the config really is.
std::filesystem::path file_to_copy(const std::filesystem::path& folder, const std::string& name,
                                   const std::string& config = kConfigFile);

// The config, any index, and the weights.
std::vector<std::filesystem::path> folder_files(const std::filesystem::path& folder);

// Every tensor of the folder has a place in the architecture, and every place a tensor.
language::LanguageModel read_folder(const std::filesystem::path& folder);

}  // namespace wring::huggingface
