#pragma once

#include <optional>
#include <string>

#include "coordinator/runtime/account.h"

// What the reports say of a run in the runtime. A sentence is empty if there is nothing to say.
namespace wring {

// "ONNX Runtime 1.24.2".
std::string runtime_title(const RuntimeAccount& runtime);
int64_t count_integer_layers(const RuntimeAccount& runtime);

// The original's latency over the result's, if both were timed.
std::optional<double> speed_up(const RuntimeAccount& runtime);
// The same of their times for a batch. Both must have been timed.
double speed_up_in_batches(const Speeds& speeds);
// Whether the result takes longer over a sample, by more than a timing's noise.
bool has_longer_latency(const RuntimeAccount& runtime);
// The same, over a sample or over a batch.
bool is_slower(const RuntimeAccount& runtime);

// "12.3 ms".
std::string format_seconds(double seconds);
// "2.1 times as fast", "1.4 times slower" or "about as fast".
std::string describe_ratio(double speed_up);

// Where the metrics come from.
std::string describe_source(const RuntimeAccount& runtime);
// The result's speed against the original's.
std::string describe_speed(const RuntimeAccount& runtime);
// How many layers ran in integers.
std::string describe_kernels(const RuntimeAccount& runtime);

}  // namespace wring
