#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "core/files/huggingface/json.h"
#include "core/files/huggingface/safetensors.h"
#include "core/files/language/architecture.h"

namespace wring::huggingface {

constexpr int64_t kMostShardBytes = 5'000'000'000;

// Writes a language model as transformers' save_pretrained would, one tensor at a time. The config,
// the weights' types, the tokenizer and the chat template are those of the folder that the model
// came from. Equal models give equal bytes.
class FolderWriter {
 public:
  // Throws InputError if a folder cannot hold the model. A tensor that is larger than a shard has
  // one to itself.
  FolderWriter(const language::LanguageModel& model, std::filesystem::path source,
               int64_t most_shard_bytes = kMostShardBytes);

  // Of the files that it writes, and of those that a reader would take for part of the model.
  std::vector<std::string> claimed_names() const;

  // Of the config, any index, and the weights.
  int64_t count_bytes() const;

  // `folder` must exist. Returns the files that it wrote.
  std::vector<std::filesystem::path> write(const std::filesystem::path& folder,
                                           TensorBytes content = TensorBytes::kWritten) const;
  std::vector<FilePiece> pieces(const std::filesystem::path& folder) const;

 private:
  std::string shard_name(size_t shard) const;
  Json index() const;

  std::filesystem::path source_;
  Json config_;
  std::vector<std::vector<TensorToStore>> shards_;
  int64_t parameters_ = 0;
  std::vector<std::string> copied_;
};

}  // namespace wring::huggingface
