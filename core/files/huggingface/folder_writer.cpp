#include "core/files/huggingface/folder_writer.h"

#include <array>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/files/huggingface/config.h"
#include "core/files/huggingface/folder.h"
#include "core/files/output_file.h"

namespace wring::huggingface {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplatesFolder = "additional_chat_templates";

// What the folder holds for one weight. A graph widens its vectors, and training its matrices; both
// go back to the type that `source` has.
std::vector<TensorToStore> tensors_for(const language::Weight& weight,
                                       const language::LanguageModel& model,
                                       const language::LanguageModel& source) {
  if (model.packed.contains(weight.name)) {
    throw InputError("'{}' is quantized, and wring writes only floats in a folder; write GGUF",
                     weight.name);
  }
  const Tensor& values = model.weights.at(weight.name);
  const bool may_be_widened = values.dtype() == DType::kFloat32;
  return {
      {weight.name, values, (may_be_widened ? source.weights.at(weight.name) : values).dtype()}};
}

}  // namespace

FolderWriter::FolderWriter(const language::LanguageModel& model, fs::path source,
                           int64_t most_shard_bytes)
    : source_(std::move(source)),
      config_(config_for(model.architecture, read_json(source_ / kConfigFile))) {
  const language::LanguageModel original = read_folder(source_);
  int64_t bytes = 0;  // of the last shard
  for_each_weight(model.architecture, [&](const language::Weight& weight) {
    parameters_ += element_count(weight.shape);
    for (TensorToStore& tensor : tensors_for(weight, model, original)) {
      bytes += tensor.byte_count();
      if (shards_.empty() || bytes > most_shard_bytes) {
        shards_.emplace_back();
        bytes = tensor.byte_count();
      }
      shards_.back().push_back(std::move(tensor));
    }
  });
  for (const char* name : kCompanionFiles) {
    if (!has_file(source_, name)) continue;
    const MappedFile readable(file_to_copy(source_, name));
    copied_.emplace_back(name);
  }
}

std::vector<std::string> FolderWriter::claimed_names() const {
  std::vector<std::string> names{kConfigFile, kWeightsFile, kIndexFile};
  names.insert(names.end(), kCompanionFiles.begin(), kCompanionFiles.end());
  for (size_t shard = 0; shards_.size() > 1 && shard < shards_.size(); ++shard) {
    names.push_back(shard_name(shard));
  }
  return names;
}

std::vector<fs::path> FolderWriter::write(const fs::path& folder) const {
  std::vector<fs::path> written;
  const auto put = [&](const std::string& name, std::string_view content) {
    OutputFile file(written.emplace_back(folder / name));
    file.stream() << content;
    file.commit();
  };
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    OutputFile file(written.emplace_back(folder / shard_name(shard)));
    write_safetensors(file.stream(), shards_[shard]);
    file.commit();
  }
  if (shards_.size() > 1) put(kIndexFile, index().dump(2) + "\n");
  for (const std::string& name : copied_)
    put(name, MappedFile(file_to_copy(source_, name)).bytes());
  put(kConfigFile, config_.dump(2) + "\n");
  if (has_file(source_, kTemplatesFolder)) {
    log_warning(fmt::format("{}: only the default chat template is copied; copy this folder too",
                            (source_ / kTemplatesFolder).string()));
  }
  return written;
}

std::string FolderWriter::shard_name(size_t shard) const {
  if (shards_.size() == 1) return kWeightsFile;
  return fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards_.size());
}

Json FolderWriter::index() const {
  Json homes;
  int64_t bytes = 0;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    for (const TensorToStore& tensor : shards_[shard]) {
      homes[tensor.name] = shard_name(shard);
      bytes += tensor.byte_count();
    }
  }
  return {{"metadata", {{"total_parameters", parameters_}, {"total_size", bytes}}},
          {"weight_map", homes}};
}

}  // namespace wring::huggingface
