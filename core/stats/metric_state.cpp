#include "core/stats/metric_state.h"

#include <type_traits>

#include "core/base/error.h"

namespace wring {
namespace {

template <typename Value>
Value find_or_empty(const std::map<std::string, Value>& entries, const std::string& name) {
  const auto found = entries.find(name);
  return found == entries.end() ? Value{} : found->second;
}

template <typename T>
void write(std::string& bytes, const T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else if constexpr (requires { typename T::mapped_type; }) {
    write(bytes, value.size());
    for (const auto& [key, entry] : value) {
      write(bytes, key);
      write(bytes, entry);
    }
  } else {
    write(bytes, value.size());
    for (const auto& element : value) write(bytes, element);
  }
}

template <typename T>
T read(std::string_view& bytes) {
  T value{};
  if constexpr (std::is_trivially_copyable_v<T>) {
    if (bytes.size() < sizeof(T)) throw Error("another rank's metric state is cut short");
    bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
    bytes.remove_prefix(sizeof(T));
  } else {
    for (auto left = read<size_t>(bytes); left > 0; --left) {
      if constexpr (requires { typename T::mapped_type; }) {
        auto key = read<typename T::key_type>(bytes);
        value.emplace(std::move(key), read<typename T::mapped_type>(bytes));
      } else {
        value.push_back(read<typename T::value_type>(bytes));
      }
    }
  }
  return value;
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

std::string MetricState::serialize() const {
  std::string bytes;
  write(bytes, counts);
  write(bytes, sums);
  write(bytes, tallies);
  write(bytes, records);
  return bytes;
}

MetricState MetricState::parse(std::string_view bytes) {
  return {read<decltype(counts)>(bytes), read<decltype(sums)>(bytes),
          read<decltype(tallies)>(bytes), read<decltype(records)>(bytes)};
}

}  // namespace wring
