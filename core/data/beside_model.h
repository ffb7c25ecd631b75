#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

// The files that are published with a model, such as its tokenizer.
namespace wring {

// Where the file of that name is, or else where it should be. `model` is a folder, or a file in
// one. Exporters put the ONNX files of a Hugging Face folder in onnx/, so the search goes above
// that.
std::filesystem::path file_beside(const std::filesystem::path& model, std::string_view name);

// Throws InputError, naming the file, unless it holds a JSON object.
nlohmann::json read_json_object(const std::filesystem::path& file);

// A preprocessor_config.json; or of the processor_config.json that newer `transformers` write in
// its place, the `part`: "feature_extractor" or "image_processor". Throws InputError.
nlohmann::json read_preprocessor_config(const std::filesystem::path& file, const char* part);
// Empty if the model has neither.
std::filesystem::path find_preprocessor_config(const std::filesystem::path& model);

}  // namespace wring
