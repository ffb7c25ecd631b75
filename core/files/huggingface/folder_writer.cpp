#include "core/files/huggingface/folder_writer.h"

#include <array>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/files/huggingface/config.h"
#include "core/files/huggingface/folder.h"
#include "core/files/huggingface/quantized/schemes.h"
#include "core/files/huggingface/quantized/writer.h"
#include "core/files/output_file.h"

namespace wring::huggingface {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplatesFolder = "additional_chat_templates";

std::string text_of(const Json& content) { return content.dump(2) + "\n"; }

// The type of its scales.
DType half_of(const language::LanguageModel& source) {
  const std::string norm = source.architecture.names.at(language::Part::kLastNorm) + ".weight";
  return source.weights.at(norm).dtype() == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16;
}

// What the folder holds for one weight. A graph widens its vectors, and training its matrices; both
// go back to the type that `source` has.
std::vector<TensorToStore> tensors_for(const language::Weight& weight,
                                       const language::LanguageModel& model,
                                       const language::LanguageModel& source) {
  const DType usual = source.weights.at(weight.name).dtype();
  if (model.packed.contains(weight.name)) return quantized_tensors(model, weight, half_of(source));
  const Tensor& values = model.weights.at(weight.name);
  const bool may_be_widened = values.dtype() == DType::kFloat32 && is_floating(usual);
  return {{weight.name, values.shape(), may_be_widened ? usual : values.dtype(),
           [values] { return values; }}};
}

}  // namespace

FolderWriter::FolderWriter(const language::LanguageModel& model, fs::path source,
                           int64_t most_shard_bytes)
    : source_(std::move(source)),
      config_(config_for(model.architecture, read_json(source_ / kConfigFile))) {
  const language::LanguageModel original = read_folder(source_);
  if (Json quantization = quantization_of(model); !quantization.is_null()) {
    config_[kQuantizationKey] = std::move(quantization);
  }

  int64_t bytes = 0;  // of the last shard
  // A module's tensors stay together.
  const auto add = [&](std::vector<TensorToStore> tensors) {
    int64_t own = 0;
    for (const TensorToStore& tensor : tensors) own += tensor.byte_count();
    bytes += own;
    if (shards_.empty() || (own > 0 && bytes > most_shard_bytes)) {
      shards_.emplace_back();
      bytes = own;
    }
    std::ranges::move(tensors, std::back_inserter(shards_.back()));
  };
  for_each_weight(model.architecture, [&](const language::Weight& weight) {
    parameters_ += element_count(weight.shape);
    add(tensors_for(weight, model, original));
  });
  for (int64_t block = 0; block < std::ssize(model.architecture.blocks); ++block) {
    add(cache_scales(model, block, half_of(original)));
  }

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

std::vector<fs::path> FolderWriter::write(const fs::path& folder, TensorBytes content) const {
  std::vector<fs::path> written;
  const auto put = [&](const std::string& name, std::string_view text) {
    OutputFile file(written.emplace_back(folder / name));
    file.stream() << text;
    file.commit();
  };
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    OutputFile file(written.emplace_back(folder / shard_name(shard)));
    write_safetensors(file.stream(), shards_[shard], content);
    file.commit();
  }
  if (shards_.size() > 1) put(kIndexFile, text_of(index()));
  for (const std::string& name : copied_)
    put(name, MappedFile(file_to_copy(source_, name)).bytes());
  put(kConfigFile, text_of(config_));
  if (has_file(source_, kTemplatesFolder)) {
    log_warning(fmt::format("{}: only the default chat template is copied; copy this folder too",
                            (source_ / kTemplatesFolder).string()));
  }
  return written;
}

std::vector<FilePiece> FolderWriter::pieces(const fs::path& folder) const {
  std::vector<FilePiece> all;
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    std::ranges::move(safetensors_pieces(folder / shard_name(shard), shards_[shard]),
                      std::back_inserter(all));
  }
  return all;
}

int64_t FolderWriter::count_bytes() const {
  int64_t bytes = std::ssize(text_of(config_));
  if (shards_.size() > 1) bytes += std::ssize(text_of(index()));
  for (const std::vector<TensorToStore>& shard : shards_) bytes += count_safetensors_bytes(shard);
  return bytes;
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
