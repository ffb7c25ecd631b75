#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/files/huggingface/json.h"
#include "core/files/language/architecture.h"

namespace wring::huggingface {

// An object of config.json. A key that is absent or null gives its fallback, and with none it is
// required. Errors are InputErrors that name the key.
class Config {
 public:
  // `values` must outlive it.
  explicit Config(const Json& values, std::string prefix = "")
      : values_(&values), prefix_(std::move(prefix)) {}

  const Json& operator[](std::string_view key) const { return member(*values_, key); }
  bool has(const std::string& key) const { return !(*this)[key].is_null(); }
  // For the keys whose null means "none", while their absence means the family's default.
  bool says_null(const std::string& key) const { return values_->contains(key) && !has(key); }
  std::vector<std::string> keys() const;
  Config section(const std::string& key) const;  // empty if absent

  int64_t count(const std::string& key, std::optional<int64_t> fallback = {}, int64_t least = 1,
                int64_t most = language::kLargestSize) const;
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  std::vector<float> positives(const std::string& key, size_t count) const;

  [[noreturn]] void fail(const std::string& key, const std::string& problem) const;
  // For a value that is valid, but whose arithmetic wring does not have.
  [[noreturn]] void refuse(const std::string& key, const std::string& supported) const;

 private:
  const Json* values_;
  std::string prefix_;
};

// Throws InputError for a family or a key that wring would not compute as transformers does. The
// result has a head even if that may be tied, which `is_tied` tells.
struct Description {
  language::Architecture model;
  bool is_tied = false;
};
Description describe(const Json& config);

// The config of the folder that `model` came from, in its own spelling, with the sizes that the
// model now has. Throws InputError unless describe() then gives that model.
Json config_for(const language::Architecture& model, const Json& source);

// What a family's RoPE has if its config does not say.
struct RopeDefaults {
  double theta = 10000;
  std::string theta_key = "rope_theta";
  bool is_phi3 = false;  // it alone turns part of a head, and has its own names for LongRoPE
};
// `keys` is the section that describes it, and `config` what holds that.
language::Rope read_rope(const Config& config, const Config& keys,
                         const language::Architecture& model, const RopeDefaults& defaults);

}  // namespace wring::huggingface
