#include "core/files/decoder/genai_files.h"

#include <algorithm>

#include "core/base/mapped_file.h"
#include "core/files/decoder/decoder_graph.h"
#include "core/files/file_format.h"
#include "core/files/huggingface/folder.h"
#include "core/files/huggingface/json.h"

namespace wring::genai {
namespace {

namespace fs = std::filesystem;
using huggingface::has_file;
using huggingface::Json;
using huggingface::member;

constexpr const char* kGenaiConfig = "genai_config.json";

// `anchor` is the config in that folder; see file_to_copy().
std::vector<fs::path> tokenizer_files(const fs::path& folder, const char* anchor) {
  std::vector<fs::path> files;
  for (const char* name : huggingface::kCompanionFiles) {
    if (has_file(folder, name)) files.push_back(huggingface::file_to_copy(folder, name, anchor));
  }
  return files;
}

Files with_config(const std::vector<fs::path>& copied, const Json& config) {
  Files files;
  for (const fs::path& path : copied) files[path.filename()] = MappedFile(path).bytes();
  files[kGenaiConfig] = config.dump(2) + "\n";
  return files;
}

// The folder's own settings, of which those for generating come first.
Json read_settings(const fs::path& folder) {
  const Json config = huggingface::read_json(folder / huggingface::kConfigFile);
  Json settings =
      member(config, "text_config").is_object() ? config["text_config"] : Json::object();
  const auto take_from = [&](const Json& given) {
    for (const auto& [key, value] : given.items()) {
      if (!value.is_null()) settings[key] = value;
    }
  };
  take_from(config);
  if (has_file(folder, "generation_config.json")) {
    take_from(huggingface::read_json(folder / "generation_config.json"));
  }
  return settings;
}

Json describe_decoder(const language::Architecture& model, const fs::path& file) {
  Json inputs{{"input_ids", "input_ids"},
              {"attention_mask", "attention_mask"},
              {"past_key_names", language::kPastKeys},
              {"past_value_names", language::kPastValues}};
  if (model.has(language::Part::kPositions)) inputs["position_ids"] = "position_ids";
  return {{"filename", file.filename().string()},
          {"session_options", {{"provider_options", Json::array()}}},
          {"hidden_size", model.width},
          {"head_size", model.head_width},
          {"num_attention_heads", model.heads},
          {"num_key_value_heads", model.key_heads},
          {"num_hidden_layers", model.blocks.size()},
          {"inputs", inputs},
          {"outputs",
           {{"logits", "logits"},
            {"present_key_names", language::kPresentKeys},
            {"present_value_names", language::kPresentValues}}}};
}

fs::path folder_of(const ModelFile& model) { return fs::absolute(model.path).parent_path(); }

}  // namespace

Files make_files(const language::Architecture& model, const fs::path& source,
                 const fs::path& file) {
  const Json settings = read_settings(source);
  const int64_t context = language::decoder_context(model);
  Json about{{"type", "decoder"},
             {"vocab_size", model.vocabulary},
             {"context_length", context},
             {"decoder", describe_decoder(model, file)}};
  Json search{{"max_length", context}, {"past_present_share_buffer", true}};
  const auto copy = [&](Json& to, std::initializer_list<const char*> keys) {
    for (const char* key : keys) {
      if (settings.contains(key)) to[key] = settings[key];
    }
  };
  copy(about, {"bos_token_id", "eos_token_id", "pad_token_id"});
  copy(search, {"do_sample", "temperature", "top_k", "top_p", "repetition_penalty"});
  // It masks every token that equals the padding's, and takes token 0 unless it is told.
  if (const Json end = member(about, "eos_token_id");
      !about.contains("pad_token_id") && !end.empty()) {
    about["pad_token_id"] = end.is_array() ? end.front() : end;
  }
  return with_config(tokenizer_files(source, huggingface::kConfigFile),
                     {{"model", about}, {"search", search}});
}

std::vector<fs::path> files_beside(const ModelFile& model) {
  const fs::path folder = folder_of(model);
  if (model.format != &onnx_format() || !has_file(folder, kGenaiConfig)) return {};
  const Json about = member(huggingface::read_json(folder / kGenaiConfig), "model");
  const auto names_model = [](const Json& part) { return !member(part, "filename").is_null(); };
  if (member(member(about, "decoder"), "filename") != model.path.filename().string() ||
      std::count_if(about.begin(), about.end(), names_model) != 1) {
    return {};
  }
  std::vector<fs::path> files = tokenizer_files(folder, kGenaiConfig);
  files.push_back(folder / kGenaiConfig);
  return files;
}

Files carry_files(const ModelFile& source, const fs::path& file) {
  const std::vector<fs::path> files = files_beside(source);
  if (files.empty()) return {};
  Json config = huggingface::read_json(files.back());
  config["model"]["decoder"]["filename"] = file.filename().string();
  return with_config(files, config);
}

}  // namespace wring::genai
