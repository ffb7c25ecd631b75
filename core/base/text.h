#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace wring {

// Whether `name` matches a glob. `*` matches any run of characters, `/` included, and `?` any one.
// Brackets are literal, since exporters put them in node names.
bool matches_glob(std::string_view pattern, std::string_view name);

// The candidate that `word` is most likely a misspelling of, or "" if none is near.
std::string closest_word(std::string_view word, const std::vector<std::string>& candidates);

// "did you mean 'x'?" if a candidate is near `word`, otherwise "choose from: a, b, c".
std::string suggest(std::string_view word, const std::vector<std::string>& candidates);

// "a, b, c", or "a, b and 7 more" past `limit` items.
std::string join(const std::vector<std::string>& items, size_t limit = 24);

// "1 rank", "2 ranks". The plural defaults to the singular with an s.
std::string count_of(int64_t count, const std::string& singular, const std::string& plural = "");

}  // namespace wring
