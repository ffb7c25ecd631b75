#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/files/file_piece.h"
#include "core/files/model_file.h"
#include "core/files/paddle/weight_form.h"

namespace wring {

namespace language {
struct LanguageModel;
}

struct WriteOptions {
  // What the graph was read from, which has what no graph holds, such as a tokenizer.
  ModelFile source;
  std::filesystem::path file_name;  // for `count_bytes`: it is within a file with external data
  paddle::WeightForm weight_form;
  // Constants whose elements the caller will write into the external data; see reserved_offsets().
  std::vector<std::string> reserved;
  TensorBytes tensors = TensorBytes::kWritten;  // of a format that has `pieces`
};

// All that the rest of wring knows of one way to keep a model on disk.
struct FileFormat {
  using Path = std::filesystem::path;

  std::string name;   // the value of a recipe's `format`
  std::string title;  // for messages

  // Absent if `path` is not this format's. May throw InputError if it is, but cannot be a model.
  std::optional<ModelFile> (*locate)(const Path& path, const Path& params);
  // Whether a file would be the model of a folder that the user names.
  bool (*is_model_in_folder)(const Path& file);
  Model (*load)(const ModelFile& file, InputSizes sizes);
  std::vector<Path> (*files)(const ModelFile& file);
  // Those beside them, such as a chat template, that go into a language model's result. May be
  // null.
  std::vector<Path> (*companions)(const ModelFile& file) = nullptr;
  // Null unless the format holds language models, from which `load` builds its graph. It can then
  // hold no other model.
  language::LanguageModel (*read_language_model)(const ModelFile& file) = nullptr;
  // The text of a tokenizer.json, for a format that holds its tokenizer in the model's own file.
  std::string (*read_tokenizer)(const ModelFile& file) = nullptr;
  bool may_free_input_sizes = false;

  Path usual_file;  // in an output folder
  std::string usual_target;
  // Null unless a model's path is a folder, and the format names the files there. It gives those
  // that `save` writes, and those that would be read with them. Throws as `require_form` does.
  std::vector<std::string> (*files_in_folder)(const Model& model,
                                              const WriteOptions& options) = nullptr;
  // By name: the content of the files that a result needs beside `file`, which `save` does not
  // write. May be null.
  std::map<std::string, std::string> (*files_beside)(const Model& model, const Path& file,
                                                     const WriteOptions& options) = nullptr;
  // The second file, beside the one given. Null if the format needs none.
  Path (*usual_params)(Path file) = nullptr;
  // The file that takes the weights of `file` past kMostInlineModelBytes, and those that are
  // reserved. Null if there is no such file.
  Path (*external_data)(const Path& file) = nullptr;
  bool needs_plain_graph = false;  // float32, with functions expanded and constants folded
  bool ignores_zero_points = false;
  // Throws InputError, naming the nodes, if `save` would. Null if the format holds any graph.
  void (*require_form)(const Model& model, const WriteOptions& options) = nullptr;
  // Returns the files that it wrote. Equal models give equal bytes.
  std::vector<Path> (*save)(const Model& model, const ModelFile& file,
                            const WriteOptions& options) = nullptr;
  // The tensors that `save` can leave out, with all that they need to be made. May be null.
  std::vector<FilePiece> (*pieces)(const Model& model, const ModelFile& file,
                                   const WriteOptions& options) = nullptr;
  // Of all the files that `save` would write. It goes by the weights' shapes and types alone. A
  // format that holds packed weights has it.
  int64_t (*count_bytes)(const Model& model, const WriteOptions& options) = nullptr;
};

// ONNX too, but from a language model, and as onnxruntime-genai runs it. A target chooses it, so
// it is not among file_formats().
const FileFormat& decoder_format();
const FileFormat& gguf_format();
const FileFormat& hugging_face_format();
const FileFormat& onnx_format();
const FileFormat& paddle_format();

// Throws InputError if `format` holds only language models, and `source` is none that wring knows.
void require_source_for(const FileFormat& format, const ModelFile& source);

// In the order in which they are offered a path.
const std::vector<const FileFormat*>& file_formats();

// The names of the folder's files that some format takes for its model, sorted.
std::vector<std::string> models_in_folder(const std::filesystem::path& folder);

}  // namespace wring
