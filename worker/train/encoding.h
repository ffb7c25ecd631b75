#pragma once

#include "core/base/encoding.h"
#include "worker/pass/journal.h"
#include "worker/train/rate_search.h"
#include "worker/train/training_log.h"

namespace wring {

template <typename Archive>
void serialize(Archive& archive, CurvePoint& point) {
  auto& [iteration, epoch, learning_rate, loss, terms, metric] = point;
  archive(iteration, epoch, learning_rate, loss, terms, metric);
}

template <typename Archive>
void serialize(Archive& archive, TrainingLog& log) {
  auto& [curve, metric, iterations, kept_iteration, failure] = log;
  archive(curve, metric, iterations, kept_iteration, failure);
}

template <typename Archive>
void serialize(Archive& archive, RateTrial& trial) {
  auto& [rate, loss] = trial;
  archive(rate, loss);
}

template <typename Archive>
void serialize(Archive& archive, RateChoice& choice) {
  auto& [rate, steps, trials] = choice;
  archive(rate, steps, trials);
}

template <typename Archive>
void serialize(Archive& archive, JournalEntry& entry) {
  auto& [label, is_finished, state] = entry;
  archive(label, is_finished, state);
}

}  // namespace wring
