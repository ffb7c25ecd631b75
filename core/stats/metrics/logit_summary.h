#pragma once

#include "core/stats/metric.h"

// A language model's logits are large, so they are gone through once, for all the metrics.
namespace wring {

// The columns of a summary, which is float64, and has these in the place of the logits' last axis.
enum SummaryColumn : uint8_t {
  kNormalizer,  // log(sum(exp(logits)))
  // From the reference, in nats. NaN if that has no distribution; infinite if only these have none.
  kDivergence,
  kAgrees,  // 1 if the first of the greatest is the reference's, and otherwise 0
  kSummaryColumns,
};

struct LogitSummaries {
  Tensor of_value;
  Tensor of_reference;  // against itself
};

// The two have one shape, and classes along the last axis. They may be the same tensor.
LogitSummaries summarize_logits(const Tensor& value, const Tensor& reference);

// Whether an output is floats of [samples, positions, classes].
bool has_logits_for_each_token(const Tensor& output);

// One column of a summary, for each position.
std::vector<double> summary_column(const Tensor& summary, SummaryColumn column);

}  // namespace wring
