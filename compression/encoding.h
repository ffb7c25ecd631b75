#pragma once

#include "compression/step.h"
#include "worker/train/encoding.h"

namespace wring {

template <typename Archive>
void serialize(Archive& archive, LayerOutcome& layer) {
  auto& [name, op, compressed, detail, input_noise, weight_noise] = layer;
  archive(name, op, compressed, detail, input_noise, weight_noise);
}

template <typename Archive>
void serialize(Archive& archive, ValueProfile& profile) {
  auto& [counts, clipped, noise] = profile;
  archive(counts, clipped, noise);
}

template <typename Archive>
void serialize(Archive& archive, TensorOutcome& tensor) {
  auto& [name, min, max, scale, zero_point, non_finite, low, high, profile] = tensor;
  archive(name, min, max, scale, zero_point, non_finite, low, high, profile);
}

template <typename Archive>
void serialize(Archive& archive, OutcomeTable& table) {
  auto& [name, columns, rows] = table;
  archive(name, columns, rows);
}

template <typename Archive>
void serialize(Archive& archive, TradeOff::Point& point) {
  auto& [trial, measure, quality] = point;
  archive(trial, measure, quality);
}

template <typename Archive>
void serialize(Archive& archive, TradeOff& trade_off) {
  auto& [measure, metric, trials, pareto_front] = trade_off;
  archive(measure, metric, trials, pareto_front);
}

template <typename Archive>
void serialize(Archive& archive, StepOutcome& outcome) {
  auto& [summary, layers, tensors, training, tables, files, missed, settled, output_noise,
         trade_offs] = outcome;
  archive(summary, layers, tensors, training, tables, files, missed, settled, output_noise,
          trade_offs);
}

// Of the steps that are finished: each one's outcome and seconds.
using StepResults = std::vector<std::pair<StepOutcome, double>>;

}  // namespace wring
