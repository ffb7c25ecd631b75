#include "core/settings/settings_checks.h"

#include <fmt/format.h>

#include <limits>

namespace wring {

void refuse_keys(const Settings& keys, const std::vector<std::string>& names,
                 const std::string& reason) {
  for (const std::string& name : names) {
    if (keys[name].present()) keys[name].fail(reason);
  }
}

std::string sole_key(const Settings& keys, std::vector<std::string> names, const char* what) {
  std::erase_if(names, [&](const std::string& name) { return !keys[name].present(); });
  if (names.size() > 1) {
    keys[names[1]].fail(fmt::format("`{}` also says {}; remove one of them", names[0], what));
  }
  return names.empty() ? "" : names.front();
}

std::vector<std::string> read_choices(const Settings& list) {
  for (const Settings& item : list.items()) item.choice();
  return list.texts();
}

double read_share(const Settings& value, std::optional<double> fallback) {
  using Limits = std::numeric_limits<double>;
  const double number = value.is_number() ? value.real_within(Limits::lowest(), Limits::max()) : 0;
  if (number > 1 && number <= 100) {
    value.fail(fmt::format("this is a fraction; for {:g}%, write {:g}", number, number / 100));
  }
  return value.real(fallback);
}

double read_removed_share(const Settings& value, std::optional<double> fallback) {
  const double share = read_share(value, fallback);
  if (share == 1) value.fail("this is the share that is removed, so it must be below 1");
  return share;
}

}  // namespace wring
