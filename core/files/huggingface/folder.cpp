#include "core/files/huggingface/folder.h"

#include <algorithm>

#include "core/base/context.h"
#include "core/base/mapped_file.h"
#include "core/files/huggingface/config.h"
#include "core/files/huggingface/weights.h"

namespace wring::huggingface {
namespace {

namespace fs = std::filesystem;

struct FolderConfig {
  Description described;
  std::optional<QuantizationConfig> quantization;
};

FolderConfig read_config(const fs::path& folder) {
  if (has_file(folder, kAdapterFile)) {
    throw InputError(
        "{}: this holds an adapter; merge it into its model with PEFT's merge_and_unload, and save "
        "that in a new folder",
        folder.string());
  }
  if (!has_file(folder, kConfigFile)) {
    throw InputError("{}: the folder has no {}; download the model's whole folder", folder.string(),
                     kConfigFile);
  }
  const fs::path file = folder / kConfigFile;
  const Json config = read_json(file);
  FolderConfig read;
  in_context(file.string(), [&] {
    read.described = describe(config);
    const Config keys(config);
    if (keys.has(kQuantizationKey)) read.quantization.emplace(keys.section(kQuantizationKey));
  });
  return read;
}

[[noreturn]] void refuse_for_lack_of_weights(const fs::path& folder) {
  std::error_code unreadable;
  for (const fs::path& file : fs::directory_iterator(folder, unreadable)) {
    if (!file.filename().string().starts_with("pytorch_model")) continue;
    throw InputError(
        "{}: the weights are pickled, and reading a pickle runs its code; load the model in "
        "transformers, and call save_pretrained to write it as safetensors",
        folder.string());
  }
  throw InputError("{}: the folder has neither {} nor {}; download the model's weights too",
                   folder.string(), kWeightsFile, kIndexFile);
}

std::vector<fs::path> read_index(const fs::path& folder) {
  const fs::path file = folder / kIndexFile;
  const Json index = read_json(file);
  std::set<std::string> names;
  for (const Json& shard : member(index, "weight_map")) {
    names.insert(shard.is_string() ? shard.get<std::string>() : "");
  }
  const auto is_plain = [](const std::string& name) {
    return !name.empty() && fs::path(name).filename() == name;
  };
  if (names.empty() || !std::ranges::all_of(names, is_plain)) {
    throw InputError("{}: its `weight_map` must name files of the same folder; download it again",
                     file.string());
  }
  std::vector<fs::path> shards;
  for (const std::string& name : names) {
    if (std::error_code absent; !fs::exists(shards.emplace_back(folder / name), absent)) {
      throw InputError("{}: this shard is missing, one of {} that {} lists; finish the download",
                       shards.back().string(), names.size(), kIndexFile);
    }
  }
  return shards;
}

// As in transformers, a whole file comes before an index.
std::vector<fs::path> weight_files(const fs::path& folder) {
  if (has_file(folder, kWeightsFile)) return {folder / kWeightsFile};
  if (has_file(folder, kIndexFile)) return read_index(folder);
  refuse_for_lack_of_weights(folder);
}

}  // namespace

bool has_file(const fs::path& folder, const std::string& name) {
  std::error_code absent;
  return fs::exists(fs::symlink_status(folder / name, absent));
}

fs::path file_to_copy(const fs::path& folder, const std::string& name, const std::string& config) {
  fs::path file = folder / name;
  std::error_code absent;  // which its reader reports
  const fs::path home = fs::canonical(file, absent).parent_path();
  if (absent || home == fs::canonical(folder) ||
      home == fs::canonical(folder / config).parent_path()) {
    return file;
  }
  throw InputError("{}: this link leads out of the model's folder; put the file itself there",
                   file.string());
}

std::vector<fs::path> folder_files(const fs::path& folder) {
  read_config(folder);  // a model that wring cannot read is not worth finishing the download of
  std::vector<fs::path> files{folder / kConfigFile};
  if (!has_file(folder, kWeightsFile)) files.push_back(folder / kIndexFile);
  std::ranges::move(weight_files(folder), std::back_inserter(files));
  return files;
}

language::LanguageModel read_folder(const fs::path& folder) {
  FolderConfig config = read_config(folder);
  StoredTensors stored;
  for (const fs::path& path : weight_files(folder)) {
    const auto file = std::make_shared<const MappedFile>(path);
    in_context(path.string(), [&] {
      StoredTensors own = parse_safetensors(file->bytes(), file);
      stored.merge(own);
      if (own.empty()) return;
      throw InputError("another shard holds tensor '{}' too; download the model again",
                       own.begin()->first);
    });
  }
  language::LanguageModel model;
  in_context(folder.string(), [&] {
    model = place_weights(std::move(config.described), stored, config.quantization);
  });
  return model;
}

}  // namespace wring::huggingface
