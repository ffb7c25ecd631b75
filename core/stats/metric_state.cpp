#include "core/stats/metric_state.h"

namespace wring {
namespace {

template <typename Value>
Value find_or_empty(const std::map<std::string, Value>& entries, const std::string& name) {
  const auto found = entries.find(name);
  return found == entries.end() ? Value{} : found->second;
}

}  // namespace

int64_t MetricState::count(const std::string& name) const { return find_or_empty(counts, name); }

double MetricState::sum(const std::string& name) const { return find_or_empty(sums, name).value(); }

std::map<int64_t, int64_t> MetricState::tally(const std::string& name) const {
  return find_or_empty(tallies, name);
}

void MetricState::merge(MetricState other) {
  for (const auto& [name, count] : other.counts) counts[name] += count;
  for (const auto& [name, sum] : other.sums) sums[name].merge(sum);
  for (const auto& [name, tally] : other.tallies) {
    std::map<int64_t, int64_t>& merged = tallies[name];
    for (const auto& [index, count] : tally) merged[index] += count;
  }
  records.merge(other.records);
}

}  // namespace wring
