#include "core/files/huggingface/config.h"

#include <algorithm>
#include <cmath>

#include "core/base/error.h"

namespace wring::huggingface {
namespace {

// Within float32's range, with room to spare.
bool is_positive(const Json& value) {
  return value.is_number() && value.get<double>() >= 1e-30 && value.get<double>() <= 1e30;
}

}  // namespace

std::vector<std::string> Config::keys() const {
  std::vector<std::string> all;
  for (const auto& entry : values_->items()) all.push_back(entry.key());
  return all;
}

Config Config::section(const std::string& key) const {
  if (has(key) && !(*this)[key].is_object()) fail(key, "it must be an object");
  return Config((*this)[key], prefix_ + key + ".");
}

int64_t Config::count(const std::string& key, std::optional<int64_t> fallback, int64_t least,
                      int64_t most) const {
  const Json& value = (*this)[key];
  double number = value.is_number() ? value.get<double>() : NAN;
  if (!has(key) && fallback) number = static_cast<double>(*fallback);
  if (number != std::floor(number) || number < static_cast<double>(least) ||
      number > static_cast<double>(most)) {
    fail(key, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return static_cast<int64_t>(number);
}

double Config::positive(const std::string& key, std::optional<double> fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!is_positive((*this)[key])) fail(key, "it must be a positive number");
  return (*this)[key].get<double>();
}

bool Config::flag(const std::string& key, bool fallback) const {
  if (!has(key)) return fallback;
  if (!(*this)[key].is_boolean()) fail(key, "it must be true or false");
  return (*this)[key].get<bool>();
}

std::string Config::text(const std::string& key, const std::optional<std::string>& fallback) const {
  if (!has(key) && fallback) return *fallback;
  if (!(*this)[key].is_string()) fail(key, "it must be a name in quotes");
  return (*this)[key].get<std::string>();
}

std::vector<float> Config::positives(const std::string& key, size_t count) const {
  const Json& list = (*this)[key];
  if (!list.is_array() || list.size() != count || !std::ranges::all_of(list, is_positive)) {
    fail(key, fmt::format("it must be a list of {} positive numbers", count));
  }
  return list.get<std::vector<float>>();
}

void Config::fail(const std::string& key, const std::string& problem) const {
  constexpr size_t kLongestShown = 80;
  std::string shown = has(key) ? (*this)[key].dump(-1, ' ', /*ensure_ascii=*/true) : "missing";
  if (shown.size() > kLongestShown) shown = shown.substr(0, kLongestShown) + "...";
  throw InputError("`{}{}` is {}, but {}", prefix_, key, shown, problem);
}

void Config::refuse(const std::string& key, const std::string& supported) const {
  fail(key, fmt::format("wring {}; export the model to ONNX, and give wring that", supported));
}

}  // namespace wring::huggingface
