// RoPE's keys, as transformers' modeling_rope_utils.py reads them.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/base/text.h"
#include "core/files/huggingface/config.h"

namespace wring::huggingface {
namespace {

using language::Rope;

struct RopeKeys : Config {
  double context;
  double share;  // of a head that is turned
};

double stretch_of(const RopeKeys& keys, const Rope& rope) {
  return keys.positive("factor", keys.context / static_cast<double>(rope.trained_length));
}

void read_linear(const RopeKeys& keys, Rope& rope) {
  rope.scaling = Rope::Scaling::kLinear;
  rope.factor = keys.positive("factor");
}

void read_dynamic(const RopeKeys& keys, Rope& rope) {
  rope.scaling = Rope::Scaling::kDynamic;
  rope.factor = keys.positive("factor");
  rope.trained_length = static_cast<int64_t>(keys.context);
}

void read_yarn(const RopeKeys& keys, Rope& rope) {
  rope.scaling = Rope::Scaling::kYarn;
  rope.factor = stretch_of(keys, rope);
  rope.fast_turns = keys.positive("beta_fast", rope.fast_turns);
  rope.slow_turns = keys.positive("beta_slow", rope.slow_turns);
  rope.rounds_ramp = keys.flag("truncate", true);
  const auto is_set = [&](const char* key) { return keys.has(key) && keys[key] != 0; };
  const auto amplitude_at = [&](const char* key) {
    return language::yarn_amplitude(rope.factor, keys.positive(key));
  };
  const double usual = is_set("mscale") && is_set("mscale_all_dim")
                           ? amplitude_at("mscale") / amplitude_at("mscale_all_dim")
                           : language::yarn_amplitude(rope.factor);
  rope.amplitude = keys.positive("attention_factor", usual);
}

void read_llama3(const RopeKeys& keys, Rope& rope) {
  const double factor = keys.positive("factor");
  const double low = keys.positive("low_freq_factor");
  const double high = keys.positive("high_freq_factor");
  if (high < low) keys.fail("high_freq_factor", "it must not be below `low_freq_factor`");
  for (const float frequency : frequencies(rope)) {
    const double turns =
        static_cast<double>(rope.trained_length) * frequency / std::numbers::pi / 2;
    const double kept = turns >= high ? 1 : std::max((turns - low) / (high - low), 0.0);
    rope.divisors.push_back(static_cast<float>(1 / std::lerp(1 / factor, 1.0, kept)));
  }
  rope.scaling = Rope::Scaling::kDivided;
}

void read_long(const RopeKeys& keys, Rope& rope) {
  rope.scaling = Rope::Scaling::kLong;
  rope.divisors = keys.positives("short_factor", rope.width / 2);
  rope.long_divisors = keys.positives("long_factor", rope.width / 2);
  const double stretch = std::max(stretch_of(keys, rope), 1.0);
  rope.amplitude = keys.positive("attention_factor",
                                 std::sqrt(1 + std::log(stretch) / std::log(rope.trained_length)));
}

// Only the fastest pairs turn.
void read_proportional(const RopeKeys& keys, Rope& rope) {
  constexpr float kStandstill = 1e30F;
  rope.scaling = Rope::Scaling::kDivided;
  rope.divisors.assign(static_cast<size_t>(keys.share * static_cast<double>(rope.width) / 2),
                       static_cast<float>(keys.positive("factor", 1)));
  rope.divisors.resize(rope.width / 2, kStandstill);
}

struct RopeType {
  void (*read)(const RopeKeys& keys, Rope& rope);
  std::set<std::string> own_keys;
};

const RopeType& find_rope_type(const Config& keys, const std::string& key,
                               const std::string& name) {
  static const std::map<std::string, RopeType> kTypes{
      {"default", {[](const RopeKeys& /*keys*/, Rope& /*rope*/) {}}},
      {"linear", {read_linear}},
      {"dynamic", {read_dynamic}},
      {"yarn",
       {read_yarn,
        {"attention_factor", "beta_fast", "beta_slow", "finetuned", "mscale", "mscale_all_dim",
         "truncate"}}},
      {"llama3", {read_llama3, {"low_freq_factor", "high_freq_factor"}}},
      {"longrope", {read_long, {"attention_factor", "short_factor", "long_factor"}}},
      {"proportional", {read_proportional}},
  };
  if (const auto found = kTypes.find(name); found != kTypes.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(kTypes.size());
  for (const auto& [known, type] : kTypes) names.push_back(known);
  keys.refuse(key, "has only " + join(names));
}

void refuse_other_keys(const Config& keys, const std::string& name, const RopeType& type) {
  static const std::set<std::string> kCommon{"factor",
                                             "original_max_position_embeddings",
                                             "partial_rotary_factor",
                                             "rope_theta",
                                             "rope_type",
                                             "type"};
  for (const std::string& key : keys.keys()) {
    if (keys.has(key) && !kCommon.contains(key) && !type.own_keys.contains(key)) {
      keys.refuse(key, "knows no such key for RoPE of type " + name);
    }
  }
}

}  // namespace

Rope read_rope(const Config& config, const Config& keys, const language::Architecture& model,
               const RopeDefaults& defaults) {
  const std::string type_key = keys.has("rope_type") ? "rope_type" : "type";
  std::string name = keys.text(type_key, "default");
  if (defaults.is_phi3 && (name == "su" || name == "yarn")) name = "longrope";
  const RopeType& type = find_rope_type(keys, type_key, name);
  refuse_other_keys(keys, name, type);

  const std::string share_key = "partial_rotary_factor";
  const Config& with_share = keys.has(share_key) ? keys : config;
  const double share = with_share.positive(share_key, 1);
  const bool is_proportional = type.read == read_proportional;
  if (share > 1) with_share.fail(share_key, "it must be at most 1");
  if (share != 1 && !defaults.is_phi3 && !is_proportional) {
    with_share.refuse(share_key, "turns whole heads in this family");
  }
  const std::string trained_key = "original_max_position_embeddings";
  constexpr int64_t kTrainedLengthOfPhi3 = 4096;
  const int64_t trained =
      defaults.is_phi3 ? kTrainedLengthOfPhi3 : keys.count(trained_key, model.context);
  Rope rope{
      .width = static_cast<int64_t>(static_cast<double>(model.head_width) *
                                    (is_proportional ? 1 : share)),
      .theta = keys.positive("rope_theta", config.positive(defaults.theta_key, defaults.theta)),
      .trained_length = config.count(trained_key, trained)};
  type.read({keys, static_cast<double>(model.context), share}, rope);
  return rope;
}

}  // namespace wring::huggingface
