#include "core/base/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <numeric>

namespace wring {
namespace {

bool same_letter(char a, char b) {
  return std::tolower(static_cast<unsigned char>(a)) == std::tolower(static_cast<unsigned char>(b));
}

// Insertions, deletions, substitutions and swaps of neighbours, ignoring case.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> before(b.size() + 1);
  std::vector<size_t> previous(b.size() + 1);
  std::vector<size_t> current(b.size() + 1);
  std::iota(current.begin(), current.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    std::swap(before, previous);
    std::swap(previous, current);
    current[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t substitution = previous[j - 1] + (same_letter(a[i - 1], b[j - 1]) ? 0 : 1);
      current[j] = std::min({previous[j] + 1, current[j - 1] + 1, substitution});
      if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1])) {
        current[j] = std::min(current[j], before[j - 2] + 1);
      }
    }
  }
  return current.back();
}

}  // namespace

bool matches_glob(std::string_view pattern, std::string_view name) {
  size_t p = 0;
  size_t n = 0;
  size_t last_star = std::string_view::npos;
  size_t star_end = 0;
  while (n < name.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      last_star = p++;
      star_end = n;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == name[n])) {
      ++p;
      ++n;
    } else if (last_star != std::string_view::npos) {
      p = last_star + 1;
      n = ++star_end;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

std::string closest_word(std::string_view word, const std::vector<std::string>& candidates) {
  std::string closest;
  size_t best = std::max<size_t>(1, word.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    const size_t shorter = std::min(word.size(), candidate.size());
    const bool abbreviates =
        shorter >= 4 && word.substr(0, shorter) == candidate.substr(0, shorter);
    const size_t distance =
        std::min(edit_distance(word, candidate), abbreviates ? size_t{1} : std::string::npos);
    if (distance < best) {
      best = distance;
      closest = candidate;
    }
  }
  return closest;
}

std::string suggest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string closest = closest_word(word, candidates);
  return closest.empty() ? "choose from: " + join(candidates)
                         : fmt::format("did you mean '{}'?", closest);
}

std::string join(const std::vector<std::string>& items, size_t limit) {
  std::string joined;
  for (size_t i = 0; i < std::min(items.size(), limit); ++i) {
    joined += (i > 0 ? ", " : "") + items[i];
  }
  if (items.size() > limit) joined += fmt::format(" and {} more", items.size() - limit);
  return joined;
}

std::string count_of(int64_t count, const std::string& singular, const std::string& plural) {
  if (count == 1) return "1 " + singular;
  return fmt::format("{} {}", count, plural.empty() ? singular + "s" : plural);
}

}  // namespace wring
