#include "core/data/text/text_source.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/data/beside_model.h"
#include "core/data/text/corpus.h"
#include "core/data/text/sequences.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/text/tokenizer.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// What text can give an input.
enum class TextRole : uint8_t { kNone, kTokens, kMask, kPositions, kEmptyCache };

fs::path tokenizer_of(const fs::path& model) { return file_beside(model, "tokenizer.json"); }

// The most tokens that the model was made for, if a config.json says.
std::optional<int64_t> context_length(const fs::path& folder) {
  std::ifstream file(folder / "config.json");
  const nlohmann::json config = nlohmann::json::parse(file, nullptr, /*allow_exceptions=*/false);
  for (const char* key : {"max_position_embeddings", "n_positions"}) {
    const auto found = config.find(key);
    if (found != config.end() && found->is_number_unsigned()) return found->get<int64_t>();
  }
  return std::nullopt;
}

bool is_left_for_data(const InputSpec& input, const DatasetOptions& options) {
  const auto entry = options.inputs.find(input.name);
  return entry == options.inputs.end() || std::holds_alternative<std::string>(entry->second);
}

// `input` is left for the data.
TextRole role_by_name(const InputSpec& input, const DatasetOptions& options) {
  const auto entry = options.inputs.find(input.name);
  const std::string& name =
      entry == options.inputs.end() ? input.name : std::get<std::string>(entry->second);
  // [batch, heads, past tokens, width]
  if (name.starts_with("past") && input.shape && input.shape->size() == 4 &&
      input.shape->at(1) > 0 && input.shape->at(2) < 0 && input.shape->at(3) > 0) {
    return TextRole::kEmptyCache;
  }
  if (!fits({-1, -1}, input)) return TextRole::kNone;
  if (name == "input_ids") return TextRole::kTokens;
  if (name == kUsualMask) return TextRole::kMask;
  return name == "position_ids" ? TextRole::kPositions : TextRole::kNone;
}

// Null if there is none. Under another name, it is the one input that text has nothing else for;
// but rows of a fixed length may be pixels, unless the model has a tokenizer.
const InputSpec* find_token_input(const DatasetOptions& options,
                                  const std::vector<InputSpec>& inputs) {
  std::vector<const InputSpec*> unknown;
  for (const InputSpec& input : inputs) {
    if (!is_left_for_data(input, options)) continue;
    const TextRole role = role_by_name(input, options);
    if (role == TextRole::kTokens) return &input;
    if (role == TextRole::kNone) unknown.push_back(&input);
  }
  if (unknown.size() != 1) return nullptr;
  const InputSpec& input = *unknown[0];
  const bool has_rows_of_indices = (input.dtype == DType::kInt64 || input.dtype == DType::kInt32) &&
                                   input.shape && input.shape->size() == 2;
  std::error_code ignored;
  return has_rows_of_indices &&
                 (input.shape->at(1) < 0 || fs::exists(tokenizer_of(options.text.model), ignored))
             ? &input
             : nullptr;
}

SequenceLength choose_length(const InputSpec& tokens, const DatasetOptions& options) {
  const std::optional<int64_t> wanted = options.text.sequence_length;
  if (const int64_t fixed = tokens.shape ? tokens.shape->at(1) : -1; fixed > 0) {
    if (wanted.value_or(fixed) == fixed) return {fixed};
    throw InputError("{}: `sequence_length` is {}, but the model takes {} tokens; leave it out",
                     options.path.string(), *wanted, fixed);
  }
  const TextOptions& text = options.text;
  const fs::path folder = tokenizer_of(text.model).parent_path();
  const auto context = text.own_context ? text.own_context() : context_length(folder);
  if (!wanted) {
    return {std::min(kUsualSequenceLength, context.value_or(kUsualSequenceLength)), true};
  }
  if (*wanted <= context.value_or(*wanted)) return {*wanted};
  throw InputError(
      "{}: `sequence_length` is {}, but {} says that the model takes up to {}; lower it",
      options.path.string(), *wanted,
      (text.own_context ? text.model : folder / "config.json").string(), *context);
}

struct TextInput {
  InputSpec spec;
  TextRole role;
};

std::vector<TextInput> assign_roles(const InputBinding& binding, const InputSpec& tokens,
                                    const DatasetOptions& options) {
  std::vector<TextInput> inputs;
  for (const InputSpec& input : binding.fed()) {
    const TextRole role =
        input.name == tokens.name ? TextRole::kTokens : role_by_name(input, options);
    if (role == TextRole::kNone) {
      throw InputError(
          "{0}: text gives input_ids, attention_mask and position_ids, each [batch, tokens], and "
          "the model also takes '{1}'; under `inputs:` give it one of those or a constant, as in "
          "`{1}: 0`",
          options.path.string(), input.name);
    }
    inputs.push_back({input, role});
  }
  return inputs;
}

class TextSource final : public SampleSource {
 public:
  TextSource(std::string origin, std::vector<TextInput> inputs, TokenSequences sequences,
             std::vector<fs::path> files)
      : origin_(std::move(origin)),
        inputs_(std::move(inputs)),
        sequences_(std::move(sequences)),
        files_(std::move(files)) {}

  int64_t count() const override { return sequences_.count(); }

  std::map<std::string, std::optional<int64_t>> sample_sizes() const override {
    std::map<std::string, std::optional<int64_t>> sizes;
    for (const auto& [input, role] : inputs_) {
      sizes[input.name] = role == TextRole::kEmptyCache ? 0 : sequences_.length();
    }
    return sizes;
  }

  NamedTensors read_inputs(SampleIndices samples, Jitters /*jitters*/) const override {
    NamedTensors tensors;
    for (const auto& [input, role] : inputs_) {
      tensors[input.name] =
          convert_for_input(values_of(input, role, samples), input.dtype, origin_, input.name);
    }
    return tensors;
  }

  // Perplexity and training take the next token from the input.
  bool has_labels(const std::string& /*array*/) const override { return false; }
  NamedTensors read_labels(SampleIndices /*samples*/, Jitters /*jitters*/) const override {
    return {};
  }
  std::string locate_label(int64_t sample) const override {
    return fmt::format("{}: sequence {}", origin_, sample + 1);
  }

  // Every sequence depends on all the files, so the first speaks for the rest.
  void for_each_file(int64_t sample, const FileVisitor& visit) const override {
    if (sample != 0) return;
    for (const fs::path& file : files_) visit(file, std::to_string(sequences_.length()));
  }

 private:
  Tensor values_of(const InputSpec& input, TextRole role, SampleIndices samples) const {
    const Shape shape{std::ssize(samples), sequences_.length()};
    if (role == TextRole::kTokens) return sequences_.rows(samples);
    if (role == TextRole::kMask) return full(shape, 1, input.dtype);
    if (role == TextRole::kPositions) return row_major(broadcast_to(iota(shape[1]), shape));
    return Tensor::empty({shape[0], input.shape->at(1), 0, input.shape->at(3)}, input.dtype);
  }

  std::string origin_;
  std::vector<TextInput> inputs_;
  TokenSequences sequences_;
  std::vector<fs::path> files_;  // the tokenizer's too
};

Tokenizer open_tokenizer(const DatasetOptions& options) {
  if (const TextOptions& text = options.text; text.own_tokenizer) {
    try {
      return Tokenizer::parse(text.own_tokenizer());
    } catch (const InputError& error) {
      throw InputError("{}: its tokenizer: {}", text.model.string(), error.what());
    }
  }
  const fs::path file = tokenizer_of(options.text.model);
  if (std::error_code ignored; fs::exists(file, ignored)) return Tokenizer::load(file);
  throw InputError(
      "{}: text needs the model's tokenizer, and there is no {}; copy it there, or write it with "
      "`AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)` of `transformers`",
      options.path.string(), file.string());
}

SampleSet open_sequences(const DatasetOptions& options, const std::vector<InputSpec>& inputs,
                         const InputSpec& tokens) {
  const std::string origin = options.path.string();
  std::vector<fs::path> files = find_corpus_files(options.path);
  if (!options.labels.empty()) {
    throw InputError("{}: text is its own labels; remove `labels`", origin);
  }
  if (options.text.field && std::ranges::none_of(files, is_json_lines)) {
    throw InputError("{}: `field` is for JSON lines; remove it, or end the file's name in .jsonl",
                     origin);
  }
  Tokenizer tokenizer = open_tokenizer(options);
  // No sequence is padded, so no pass need follow a mask.
  InputBinding binding({.path = options.path, .inputs = options.inputs, .finds_masks = false},
                       inputs);
  std::vector<TextInput> fed = assign_roles(binding, tokens, options);
  TokenSequences sequences(files, tokenizer, choose_length(tokens, options), options);
  if (!options.text.own_tokenizer) files.push_back(tokenizer_of(options.text.model));
  return {
      std::make_unique<TextSource>(origin, std::move(fed), std::move(sequences), std::move(files)),
      std::move(binding), options};
}

}  // namespace

bool takes_tokens(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  return find_token_input(options, inputs) != nullptr;
}

bool is_text(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  std::error_code ignored;
  return takes_tokens(options, inputs) && fs::exists(options.path, ignored) &&
         !holds_arrays(options.path);
}

std::optional<SampleSet> open_text(const DatasetOptions& options,
                                   const std::vector<InputSpec>& inputs) {
  const InputSpec* tokens = find_token_input(options, inputs);
  if (tokens != nullptr && !holds_arrays(options.path)) {
    return open_sequences(options, inputs, *tokens);
  }
  const bool has_text_keys = options.text.sequence_length || options.text.field;
  if (tokens != nullptr && has_text_keys) {
    throw InputError("{}: `sequence_length` and `field` are for text, not arrays; remove them",
                     options.path.string());
  }
  if (has_text_keys || lowercase_extension(options.path) == ".jsonl") {
    throw InputError(
        "{}: text needs a model that takes input_ids, [batch, tokens]; if that input has another "
        "name, write `inputs: {{NAME: input_ids}}`",
        options.path.string());
  }
  return std::nullopt;
}

}  // namespace wring
