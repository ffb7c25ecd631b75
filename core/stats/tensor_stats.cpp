#include "core/stats/tensor_stats.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace wring {
namespace {

// What ranks agree on first, by maximum, so that their sums then line up.
enum LayoutWord : uint8_t {
  kNegatedMin,
  kMax,
  kChannels,
  kNegatedChannels,
  kChannelsVaried,
  kHasSpread,
  kFirstOctave,
};
constexpr size_t kLayoutWords = kFirstOctave + Histogram::kOctaves;
constexpr int64_t kNoChannels = std::numeric_limits<int64_t>::min();

// Integers that sort as the floats do.
int64_t to_ordered(float value) {
  const auto bits = std::bit_cast<int32_t>(value);
  return bits >= 0 ? bits : -int64_t{bits & 0x7FFFFFFF};
}

float from_ordered(int64_t ordered) {
  const auto magnitude = std::bit_cast<float>(static_cast<int32_t>(std::abs(ordered)));
  return ordered < 0 ? -magnitude : magnitude;
}

void size_spread(TensorStats& stats, size_t channels) {
  stats.channel_minima.resize(channels, std::numeric_limits<float>::infinity());
  stats.channel_maxima.resize(channels, -std::numeric_limits<float>::infinity());
  stats.channel_square_sums.resize(channels);
}

void drop_channels(TensorStats& stats) {
  size_spread(stats, 0);
  stats.channel_sums.clear();
  stats.values_per_channel = 0;
  stats.extent_sums = {};
  stats.channels_varied = true;
}

void write_layout(const TensorStats& stats, std::span<int64_t> layout) {
  const int64_t channels = std::ssize(stats.channel_sums);
  layout[kNegatedMin] = -to_ordered(stats.histogram.min);
  layout[kMax] = to_ordered(stats.histogram.max);
  layout[kChannels] = channels;
  layout[kNegatedChannels] = channels > 0 ? -channels : kNoChannels;
  layout[kChannelsVaried] = stats.channels_varied ? 1 : 0;
  layout[kHasSpread] = stats.channel_minima.empty() ? 0 : 1;
  for (const auto& [octave, counts] : stats.histogram.octaves) layout[kFirstOctave + octave] = 1;
}

void adopt_layout(TensorStats& stats, std::span<const int64_t> layout) {
  stats.histogram.min = from_ordered(-layout[kNegatedMin]);
  stats.histogram.max = from_ordered(layout[kMax]);
  const int64_t channels = layout[kChannels];
  if (layout[kChannelsVaried] != 0 || (channels > 0 && layout[kNegatedChannels] != -channels)) {
    drop_channels(stats);
  } else {
    stats.channel_sums.resize(channels);
    if (layout[kHasSpread] != 0) size_spread(stats, channels);
  }
  for (int octave = 0; octave < Histogram::kOctaves; ++octave) {
    if (layout[kFirstOctave + octave] != 0) stats.histogram.octaves.try_emplace(octave);
  }
}

// Visits every integer of the record that merges by addition.
template <typename Visit>
void for_each_count(TensorStats& stats, const Visit& visit) {
  for (auto& [octave, counts] : stats.histogram.octaves) std::ranges::for_each(counts, visit);
  for (int64_t* count : {&stats.histogram.zeros, &stats.histogram.nans, &stats.histogram.infinities,
                         &stats.samples, &stats.values_per_channel}) {
    visit(*count);
  }
  for (ExactSum* sum :
       {&stats.sample_min_sum, &stats.sample_max_sum, &stats.sample_magnitude_sum}) {
    std::ranges::for_each(sum->words(), visit);
  }
  std::ranges::for_each(stats.extent_sums, visit);
  for (ExactSum& sum : stats.channel_sums) std::ranges::for_each(sum.words(), visit);
  for (ExactSum& sum : stats.channel_square_sums) std::ranges::for_each(sum.words(), visit);
}

void merge_channel_extremes(std::span<TensorStats> records, const IntegerAllReduce& all_reduce) {
  std::vector<int64_t> extremes;
  for (const TensorStats& stats : records) {
    for (const float least : stats.channel_minima) extremes.push_back(-to_ordered(least));
    for (const float greatest : stats.channel_maxima) extremes.push_back(to_ordered(greatest));
  }
  if (extremes.empty()) return;
  all_reduce.max(extremes);
  auto next = extremes.begin();
  for (TensorStats& stats : records) {
    for (float& least : stats.channel_minima) least = from_ordered(-*next++);
    for (float& greatest : stats.channel_maxima) greatest = from_ordered(*next++);
  }
}

}  // namespace

void TensorStats::merge(const TensorStats& other) {
  for (const auto& [octave, counts] : other.histogram.octaves) {
    Histogram::Octave& mine = histogram.octaves[octave];
    std::ranges::transform(mine, counts, mine.begin(), std::plus{});
  }
  histogram.zeros += other.histogram.zeros;
  histogram.nans += other.histogram.nans;
  histogram.infinities += other.histogram.infinities;
  histogram.min = std::min(histogram.min, other.histogram.min);
  histogram.max = std::max(histogram.max, other.histogram.max);

  sample_min_sum.merge(other.sample_min_sum);
  sample_max_sum.merge(other.sample_max_sum);
  sample_magnitude_sum.merge(other.sample_magnitude_sum);
  samples += other.samples;

  if (channel_sums.empty()) channel_sums.resize(other.channel_sums.size());
  if (channels_varied || other.channels_varied ||
      (!other.channel_sums.empty() && other.channel_sums.size() != channel_sums.size())) {
    drop_channels(*this);
    return;
  }
  for (size_t i = 0; i < other.channel_sums.size(); ++i) {
    channel_sums[i].merge(other.channel_sums[i]);
  }
  if (channel_minima.empty()) size_spread(*this, other.channel_minima.size());
  for (size_t i = 0; i < other.channel_minima.size(); ++i) {
    channel_minima[i] = std::min(channel_minima[i], other.channel_minima[i]);
    channel_maxima[i] = std::max(channel_maxima[i], other.channel_maxima[i]);
    channel_square_sums[i].merge(other.channel_square_sums[i]);
  }
  values_per_channel += other.values_per_channel;
  std::ranges::transform(extent_sums, other.extent_sums, extent_sums.begin(), std::plus{});
}

int64_t finite_count(const Histogram& histogram) {
  int64_t total = histogram.zeros;
  for (const auto& [octave, counts] : histogram.octaves) {
    total = std::accumulate(counts.begin(), counts.end(), total);
  }
  return total;
}

bool has_channel_spread(const TensorStats& stats) {
  return !stats.channel_minima.empty() && stats.values_per_channel > 0 &&
         std::ranges::all_of(stats.channel_square_sums,
                             [](const ExactSum& sum) { return std::isfinite(sum.value()); });
}

void merge_across_ranks(std::span<TensorStats> records, const IntegerAllReduce& all_reduce) {
  std::vector<int64_t> layouts(records.size() * kLayoutWords);
  const auto layout = [&](size_t i) {
    return std::span(layouts).subspan(i * kLayoutWords, kLayoutWords);
  };
  for (size_t i = 0; i < records.size(); ++i) write_layout(records[i], layout(i));
  all_reduce.max(layouts);

  std::vector<int64_t> counts;
  for (size_t i = 0; i < records.size(); ++i) {
    adopt_layout(records[i], layout(i));
    for_each_count(records[i], [&](int64_t count) { counts.push_back(count); });
  }
  all_reduce.sum(counts);

  auto next = counts.begin();
  for (TensorStats& stats : records) {
    for_each_count(stats, [&](int64_t& count) { count = *next++; });
  }
  merge_channel_extremes(records, all_reduce);
}

}  // namespace wring
