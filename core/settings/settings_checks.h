#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/settings/settings.h"

// Checks that the keys of several steps need. Each throws InputError.
namespace wring {

// Fails with `reason` at the first of `names` that is present.
void refuse_keys(const Settings& keys, const std::vector<std::string>& names,
                 const std::string& reason);

// The one of `names` that is present, or "". Each of them says `what`.
std::string sole_key(const Settings& keys, std::vector<std::string> names, const char* what);

// A list of the declared choices.
std::vector<std::string> read_choices(const Settings& list);

// Of a key that is declared from 0 to 1. The message for a percentage says what to write.
double read_share(const Settings& value, std::optional<double> fallback = {});
// The same, but below 1.
double read_removed_share(const Settings& value, std::optional<double> fallback = {});

}  // namespace wring
