#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "core/files/language/architecture.h"
#include "core/files/model_file.h"

// What onnxruntime-genai reads beside a decoder: its config, and the tokenizer's files.

namespace wring::genai {

using Files = std::map<std::string, std::string>;  // contents, by name

// For the graph of build_decoder() in `file`. `source` is the model's Hugging Face folder.
Files make_files(const language::Architecture& model, const std::filesystem::path& source,
                 const std::filesystem::path& file);

// Those that lie beside an ONNX file, if the config there names it as its one model.
std::vector<std::filesystem::path> files_beside(const ModelFile& model);

// The same, for what was made of that model in `file`.
Files carry_files(const ModelFile& source, const std::filesystem::path& file);

}  // namespace wring::genai
