#include "core/data/name_order.h"

#include <algorithm>

#include "core/base/error.h"

namespace wring {
namespace {

// Each number gets its length in front, after a digit that keeps its place among other characters.
std::string numeric_key(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789";
  std::string key;
  while (!name.empty()) {
    const size_t start = std::min(name.find_first_of(kDigits), name.size());
    const size_t end = std::min(name.find_first_not_of(kDigits, start), name.size());
    const size_t significant = std::min(name.find_first_not_of('0', start), end);
    key += name.substr(0, start);
    if (start < end) key += {'0', static_cast<char>(end - significant)};
    key += name.substr(significant, end - significant);
    name.remove_prefix(end);
  }
  return key;
}

bool is_in_numeric_order(int64_t count, const NameOfIndex& name_of) {
  std::string previous;
  for (int64_t index = 0; index < count; ++index) {
    std::string key = numeric_key(name_of(index));
    if (key < previous) return false;
    previous = std::move(key);
  }
  return true;
}

}  // namespace

std::vector<int64_t> find_numeric_places(int64_t count, const NameOfIndex& name_of) {
  if (is_in_numeric_order(count, name_of)) return {};
  std::vector<std::pair<std::string, int64_t>> keys(count);
  for (int64_t index = 0; index < count; ++index)
    keys[index] = {numeric_key(name_of(index)), index};
  std::ranges::sort(keys);
  std::vector<int64_t> places(count);
  for (int64_t place = 0; place < count; ++place) places[keys[place].second] = place;
  return places;
}

std::string describe_disorder(const std::vector<int64_t>& numeric_places,
                              const NameOfIndex& name_of) {
  const int64_t second = std::ranges::is_sorted_until(numeric_places) - numeric_places.begin();
  return fmt::format("'{}' comes before '{}'", name_of(second - 1), name_of(second));
}

std::vector<int64_t> places_of_labels(std::vector<int64_t> numeric_places,
                                      const NameOfIndex& name_of, const DatasetOptions& options) {
  if (numeric_places.empty() || options.label_order == NameOrder::kBytewise) return {};
  if (options.label_order == NameOrder::kNumeric) return numeric_places;
  throw InputError(
      "{}: the labels could follow the files of {} in two orders; beside `labels`, write "
      "`label_order: numeric` if numbers count by their value, or `label_order: bytewise` if {}, "
      "as in Python's sorted()",
      options.labels.string(), options.path.string(), describe_disorder(numeric_places, name_of));
}

}  // namespace wring
