#include <fmt/format.h>

#include <cctype>
#include <charconv>
#include <cmath>

#include "coordinator/recipe/recipe.h"

namespace wring {
namespace {

// Seconds, or numbers with units: "90", "10m", "1h30m", "2 min".
double read_duration(const Settings& value) {
  static const std::map<std::string, double> kUnits{
      {"ms", 1e-3}, {"s", 1},       {"sec", 1},     {"second", 1},   {"seconds", 1},
      {"m", 60},    {"min", 60},    {"minute", 60}, {"minutes", 60}, {"h", 3600},
      {"hr", 3600}, {"hour", 3600}, {"hours", 3600}};
  if (value.is_number()) return value.real();
  std::string text = value.text();
  std::erase(text, ' ');
  const char* const end = text.data() + text.size();
  double seconds = 0;
  const char* next = text.data();
  do {
    double amount = -1;
    next = std::from_chars(next, end, amount).ptr;
    std::string unit;
    while (next != end && std::isalpha(static_cast<unsigned char>(*next)) != 0) {
      unit += static_cast<char>(std::tolower(*next++));
    }
    if (unit.empty() && seconds == 0 && next == end) unit = "s";
    if (!(amount >= 0) || !kUnits.contains(unit)) {
      value.fail(fmt::format("expected a time such as 90s, 10m or 1h30m, but got '{}'", text));
    }
    seconds += amount * kUnits.at(unit);
  } while (next != end);
  return seconds;
}

}  // namespace

CheckpointOptions read_checkpoint_options(const Settings& value) {
  if (value.is_flag() && !value.flag()) return {.is_enabled = false};
  if (value.is_flag()) return {};
  const Settings keys = value.expanded();
  CheckpointOptions options;
  options.every_seconds = read_duration(keys["every"]);
  options.keep = keys["keep"].integer();
  return options;
}

}  // namespace wring
