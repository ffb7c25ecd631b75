#pragma once

#include "core/base/encoding.h"
#include "core/stats/metric_state.h"
#include "core/stats/tensor_stats.h"

namespace wring {

inline void save(Encoder& encoder, const ExactSum& sum) {
  ExactSum carried = sum;
  for (const int64_t word : carried.words()) encoder(word);
}

inline void load(Decoder& decoder, ExactSum& sum) {
  for (int64_t& word : sum.words()) decoder(word);
}

template <typename Archive>
void serialize(Archive& archive, Histogram& histogram) {
  auto& [octaves, zeros, nans, infinities, min, max] = histogram;
  archive(octaves, zeros, nans, infinities, min, max);
}

template <typename Archive>
void serialize(Archive& archive, TensorStats& stats) {
  auto& [histogram, min_sum, max_sum, magnitude_sum, samples, channel_sums, values_per_channel,
         channels_varied, extent_sums, minima, maxima, square_sums] = stats;
  archive(histogram, min_sum, max_sum, magnitude_sum, samples, channel_sums, values_per_channel,
          channels_varied, extent_sums, minima, maxima, square_sums);
}

template <typename Archive>
void serialize(Archive& archive, MetricState& state) {
  auto& [counts, sums, tallies, records] = state;
  archive(counts, sums, tallies, records);
}

}  // namespace wring
