#include "compression/language/sizes/size_budget.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>

#include "core/runtime/cost.h"
#include "core/settings/settings_checks.h"

namespace wring {
namespace {

// More than any file has, and exact as a double.
constexpr double kMostBytes = 0x1p53;

const std::vector<std::string> kBudgetKeys{"max_size", "average_bits", "max_drop"};

double read_bytes(const Settings& value) {
  static const std::map<std::string, double> kUnits{
      {"", 1},      {"b", 1},        {"kb", 1e3},     {"mb", 1e6},     {"gb", 1e9},
      {"tb", 1e12}, {"kib", 0x1p10}, {"mib", 0x1p20}, {"gib", 0x1p30}, {"tib", 0x1p40}};
  const std::string text = value.text();
  double number = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  std::string unit = end;
  unit.erase(0, unit.find_first_not_of(' '));
  for (char& letter : unit) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (!std::isfinite(number) || number <= 0 || !kUnits.contains(unit)) {
    value.fail(fmt::format(
        "'{}' is not a size; write a number of bytes, or one with kB, MB or GB (powers of 1,000) "
        "or KiB, MiB or GiB (powers of 1,024), as in 85MB or 3.8GiB",
        text));
  }
  return number * kUnits.at(unit);
}

}  // namespace

int64_t SizeBudget::bytes_for(const Model& model) const {
  const double bytes =
      kind == Kind::kBytes ? amount : amount * static_cast<double>(count_parameters(model)) / 8;
  // In binary, 8.2 times a million falls just short of a whole number.
  return static_cast<int64_t>(std::min(bytes + 1e-3, kMostBytes));
}

std::string SizeBudget::amount_for(int64_t bytes, const Model& model) const {
  const auto size = static_cast<double>(bytes);
  const auto rounded_up = [](double number) { return std::ceil(number * 100) / 100; };
  if (kind == Kind::kAverageBits) {
    return fmt::to_string(rounded_up(8 * size / static_cast<double>(count_parameters(model))));
  }
  return size < 1e9 ? fmt::format("{}MB", rounded_up(size / 1e6))
                    : fmt::format("{}GB", rounded_up(size / 1e9));
}

bool has_size_budget(const Settings& keys) {
  return std::ranges::any_of(kBudgetKeys,
                             [&](const std::string& key) { return keys[key].present(); });
}

std::optional<SizeBudget> read_size_budget(const Settings& keys) {
  using enum SizeBudget::Kind;
  const std::string key = sole_key(keys, kBudgetKeys, "the budget");
  if (key.empty()) return std::nullopt;
  refuse_keys(keys, {"type", "bits", "block", "symmetric"},
              fmt::format("`{}` chooses the types; remove this, or give it to some layers under "
                          "`overrides`",
                          key));
  const Settings value = keys[key];
  if (key == "max_size") return SizeBudget{kBytes, read_bytes(value), key, value.where()};
  return SizeBudget{key == "max_drop" ? kDrop : kAverageBits, value.real(), key, value.where()};
}

}  // namespace wring
