#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "core/graph/graph.h"

// A model on disk, in any format. Nothing above this asks where a model came from.
namespace wring {

struct FileFormat;

struct ModelFile {
  const FileFormat* format = nullptr;
  std::filesystem::path path;    // the model's file or folder, or Paddle's program
  std::filesystem::path params;  // Paddle's parameters: a file, or a folder with one a variable
};

// `path` is a file, a folder, or a Paddle model's prefix. `params` is needed only where it does not
// follow from the program's name. Throws InputError if a folder holds no model or several; any
// other fault is left for load_model to find.
ModelFile locate_model(const std::filesystem::path& path, const std::filesystem::path& params = {});

// The same, for the `path` that a user's `name` leads to. If no model is there, `name` may be that
// of one in the local Hugging Face cache.
ModelFile locate_named_model(const std::string& name, const std::filesystem::path& path,
                             const std::filesystem::path& params);

// Paddle does not hold an input to the height, width or length that its program declares, and
// published models rely on that. ONNX's sizes always stay as declared.
enum class InputSizes : uint8_t {
  kDeclared,
  kFreeIfSure,  // dynamic if no layer depends on them, as in a network that ends in global pooling
  kFree,
};

// Throws InputError, naming the file.
Model load_model(const ModelFile& file, InputSizes sizes = InputSizes::kDeclared);

// Those of the graph and its weights, and their total size.
std::vector<std::filesystem::path> model_files(const ModelFile& file);
int64_t model_size_bytes(const ModelFile& file);

}  // namespace wring
