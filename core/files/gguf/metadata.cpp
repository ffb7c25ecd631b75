// A model's architecture as GGUF's keys, and back.
#include <algorithm>
#include <cmath>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/files/gguf/architectures.h"
#include "core/files/huggingface/config.h"

namespace wring::gguf {
namespace {

using language::Architecture;
using language::Block;
using language::Part;
using language::Rope;

constexpr const char* kArchitectureKey = "general.architecture";
constexpr const char* kDivisors = "rope_freqs.weight";
constexpr const char* kShortDivisors = "rope_factors_short.weight";
constexpr const char* kLongDivisors = "rope_factors_long.weight";

const char* epsilon_key(const Architecture& model) {
  return model.norm == language::Norm::kLayer ? "attention.layer_norm_epsilon"
                                              : "attention.layer_norm_rms_epsilon";
}

// Dynamic scaling starts only beyond the context, so it needs no key.
void write_rope(const Rope& rope, const Dialect& dialect, Metadata& keys, NamedTensors& tables) {
  using enum Rope::Scaling;
  keys["rope.dimension_count"] = Value::count(rope.width);
  keys["rope.freq_base"] = Value::real(rope.theta);
  if (rope.scaling == kLinear || rope.scaling == kYarn) {
    keys["rope.scaling.type"] = Value::text(rope.scaling == kYarn ? "yarn" : "linear");
    keys["rope.scaling.factor"] = Value::real(rope.factor);
  }
  if (rope.scaling == kYarn || rope.scaling == kLong) {
    keys["rope.scaling.original_context_length"] = Value::count(rope.trained_length);
  }
  const double implied = rope.scaling == kYarn ? language::yarn_amplitude(rope.factor) : 1;
  if (rope.amplitude != implied) {
    keys["rope.scaling.attn_factor"] = Value::real(rope.amplitude / implied);
  }
  if (!dialect.tables.contains(rope.scaling)) return;
  tables[rope.scaling == kLong ? kShortDivisors : kDivisors] = Tensor::of(rope.divisors);
  if (rope.scaling == kLong) tables[kLongDivisors] = Tensor::of(rope.long_divisors);
}

void write_windows(const Architecture& model, const Dialect& dialect, Metadata& keys) {
  const int64_t window = std::ranges::max(model.blocks, {}, &Block::window).window;
  if (dialect.window_period == 0 || window == 0) return;
  keys["attention.sliding_window"] = Value::count(window);
  const int64_t period =
      std::ranges::find(model.blocks, 0, &Block::window) - model.blocks.begin() + 1;
  if (period != dialect.window_period) {
    keys["attention.sliding_window_pattern"] = Value::count(period);
  }
  if (model.window_rope) keys["rope.freq_base_swa"] = Value::real(model.window_rope->theta);
}

// The keys under an architecture's name. It notes which were asked for.
class KeyReader {
 public:
  KeyReader(const Metadata& keys, const Dialect& dialect)
      : keys_(keys), prefix_(dialect.name + ".") {}

  double positive(const std::string& key, std::optional<double> fallback = {}) {
    const double value = number(key, fallback);
    if (fallback == value || (value > 0 && std::isfinite(value))) return value;
    fail(key, "is not a positive number");
  }

  int64_t count(const std::string& key, std::optional<int64_t> fallback = {},
                int64_t most = language::kLargestSize) {
    const double value = positive(key, fallback);
    if (value <= static_cast<double>(most) && value == std::floor(value)) {
      return static_cast<int64_t>(value);
    }
    fail(key, fmt::format("is not a whole number up to {}", most));
  }

  std::string text(const std::string& key, const std::string& fallback) {
    const Value* value = find(key);
    return value == nullptr ? fallback : value->as_text().value_or("");
  }

  void ignore(const std::string& key) { find(key); }

  void refuse_the_rest() const {
    for (const auto& [key, value] : keys_) {
      if (!key.starts_with(prefix_) || asked_.contains(key)) continue;
      fail(key.substr(prefix_.size()), "is a key that wring would not honour");
    }
  }

  [[noreturn]] void fail(const std::string& key, const std::string& problem) const {
    throw InputError("`{}{}` {}; start from the model's Hugging Face folder", prefix_, key,
                     problem);
  }

 private:
  const Value* find(const std::string& key) {
    const auto found = keys_.find(*asked_.insert(prefix_ + key).first);
    return found == keys_.end() ? nullptr : &found->second;
  }

  double number(const std::string& key, std::optional<double> fallback) {
    if (const Value* value = find(key)) return value->as_number().value_or(NAN);
    if (!fallback) fail(key, "is missing");
    return *fallback;
  }

  const Metadata& keys_;
  std::string prefix_;
  std::set<std::string> asked_;
};

const Dialect& find_dialect(const Metadata& keys) {
  const auto found = keys.find(kArchitectureKey);
  const std::string name = found == keys.end() ? "" : found->second.as_text().value_or("");
  std::vector<std::string> names;
  for (const Dialect& dialect : dialects()) {
    if (dialect.name == name) return dialect;
    names.push_back(dialect.name);
  }
  throw InputError("`{}` is '{}', and wring reads only {}; export the model to ONNX",
                   kArchitectureKey, name, join(names));
}

std::vector<float> take_divisors(NamedTensors& tensors, const std::string& name, const Rope& rope) {
  const auto found = tensors.extract(name);
  if (!found.empty() && found.mapped().size() == rope.width / 2) {
    return found.mapped().to_vector<float>();
  }
  throw InputError("tensor '{}' must hold {} values; convert the model again", name,
                   rope.width / 2);
}

Rope read_stored_rope(KeyReader& keys, NamedTensors& tensors, const Architecture& model) {
  using enum Rope::Scaling;
  Rope rope{.width = keys.count("rope.dimension_count", model.head_width),
            .theta = keys.positive("rope.freq_base", 10000),
            .factor = keys.positive("rope.scaling.factor", 1),
            .trained_length = keys.count("rope.scaling.original_context_length", model.context),
            .amplitude = keys.positive("rope.scaling.attn_factor", 1)};
  const Dialect& dialect = dialect_of(model);
  if (dialect.pairs_neighbours && rope.width != model.head_width) {
    keys.fail("rope.dimension_count", "is not the width of a head");
  }
  keys.ignore("rope.scaling.finetuned");
  const std::string type = keys.text("rope.scaling.type", "linear");
  if (type == "yarn") {
    rope.scaling = kYarn;
    rope.amplitude *= language::yarn_amplitude(rope.factor);
  } else if (type == "linear" && rope.factor != 1) {
    rope.scaling = kLinear;
  } else if (type != "linear" && type != "none" && type != "longrope") {
    keys.fail("rope.scaling.type", "is none that wring knows");
  } else if (dialect.tables.contains(kDivided) && tensors.contains(kDivisors)) {
    rope.scaling = kDivided;
    rope.divisors = take_divisors(tensors, kDivisors, rope);
  } else if (dialect.tables.contains(kLong) && tensors.contains(kLongDivisors)) {
    rope.scaling = kLong;
    rope.divisors = take_divisors(tensors, kShortDivisors, rope);
    rope.long_divisors = take_divisors(tensors, kLongDivisors, rope);
  }
  return rope;
}

void read_sizes(KeyReader& keys, const Dialect& dialect, Architecture& model) {
  model.context = keys.count("context_length");
  model.width = keys.count("embedding_length");
  model.inner_width = keys.count("feed_forward_length");
  model.heads = keys.count("attention.head_count");
  model.key_heads = keys.count("attention.head_count_kv", model.heads);
  const int64_t share = std::max<int64_t>(model.width / model.heads, 1);
  model.head_width = keys.count("attention.key_length", share, language::kWidestHead);
  if (!dialect.has_own_head_width) model.head_width = share;
  keys.ignore("attention.value_length");  // the tensors' shapes hold it to that of the keys
  model.epsilon = keys.positive(epsilon_key(model));

  const int64_t blocks = keys.count("block_count", {}, language::kMostBlocks);
  const int64_t scale = blocks == dialect.blocks_of_largest ? share : model.head_width;
  model.blocks.assign(blocks, {0, 1 / std::sqrt(scale), model.has(Part::kRouter)});
  if (!model.has(Part::kRouter)) return;
  model.experts = {keys.count("expert_count"), keys.count("expert_used_count"),
                   keys.count("expert_feed_forward_length", model.inner_width)};
}

// `model` has its family's defaults, which are llama.cpp's too.
void read_windows_and_caps(KeyReader& keys, const Dialect& dialect, Architecture& model) {
  keys.ignore("attention.sliding_window");
  if (dialect.window_period == 0) return;
  const bool is_capped = model.score_cap > 0;
  const int64_t window = keys.count("attention.sliding_window", is_capped ? 4096 : 0);
  const int64_t period = keys.count("attention.sliding_window_pattern", dialect.window_period);
  for (int64_t at = 0; at < std::ssize(model.blocks); ++at) {
    if ((at + 1) % period != 0) model.blocks[at].window = window;
  }
  if (model.window_rope) {
    model.window_rope = {model.rope->width, keys.positive("rope.freq_base_swa", 10000)};
  }
  if (is_capped) model.score_cap = keys.positive("attn_logit_softcapping", model.score_cap);
  model.logit_cap = keys.positive("final_logit_softcapping", model.logit_cap);
}

}  // namespace

Hyperparameters write_architecture(const Architecture& model) {
  const Dialect& dialect = dialect_of(model);
  Metadata own{{"vocab_size", Value::count(model.vocabulary)},
               {"context_length", Value::count(model.context)},
               {"embedding_length", Value::count(model.width)},
               {"feed_forward_length", Value::count(model.inner_width)},
               {"block_count", Value::count(std::ssize(model.blocks))},
               {"attention.head_count", Value::count(model.heads)},
               {"attention.head_count_kv", Value::count(model.key_heads)},
               {"attention.key_length", Value::count(model.head_width)},
               {"attention.value_length", Value::count(model.head_width)},
               {epsilon_key(model), Value::real(model.epsilon)}};
  if (model.has(Part::kRouter)) {
    own["expert_count"] = Value::count(model.experts.count);
    own["expert_used_count"] = Value::count(model.experts.used);
    own["expert_feed_forward_length"] = Value::count(model.experts.width);
  }
  if (model.score_cap > 0) own["attn_logit_softcapping"] = Value::real(model.score_cap);
  if (model.logit_cap > 0) own["final_logit_softcapping"] = Value::real(model.logit_cap);
  write_windows(model, dialect, own);

  Hyperparameters written{{{kArchitectureKey, Value::text(dialect.name)}}};
  if (model.rope) write_rope(*model.rope, dialect, own, written.tables);
  for (const auto& [key, value] : own) written.keys[dialect.name + "." + key] = value;
  return written;
}

Architecture read_architecture(const Metadata& metadata, NamedTensors& tensors) {
  const Dialect& dialect = find_dialect(metadata);
  KeyReader keys(metadata, dialect);
  const bool is_mixtral = dialect.name == "llama" && keys.count("expert_count", 0) > 0;
  Architecture model =
      huggingface::describe({{"model_type", is_mixtral ? "mixtral" : dialect.families[0]}}).model;
  if (model.norm == language::Norm::kRmsPlusOne) model.norm = language::Norm::kRms;
  read_sizes(keys, dialect, model);
  if (model.rope) model.rope = read_stored_rope(keys, tensors, model);
  read_windows_and_caps(keys, dialect, model);

  const auto table = tensors.find(tensor_name({Part::kTable}));
  model.vocabulary = keys.count("vocab_size", table == tensors.end() ? 1 : table->second.dim(0));
  if (dialect.is_always_tied || !tensors.contains(tensor_name({Part::kHead}))) {
    model.names.erase(Part::kHead);
  }
  using enum Part;
  for (const Part part : {kQuery, kKey, kValue, kOutput, kGate, kUp, kDown}) {
    if (dialect.may_have_biases && tensors.contains(tensor_name({.part = part, .is_bias = true}))) {
      model.biased.insert(part);
    }
  }
  keys.refuse_the_rest();
  return model;
}

}  // namespace wring::gguf
