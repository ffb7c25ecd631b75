#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "compression/step.h"
#include "core/data/dataset.h"

// Text that a language model writes itself. What is fitted to one corpus alone gains little on any
// other; the model's own text is as varied as all that it has learned.
namespace wring {

inline constexpr int64_t kOwnSequenceLength = 128;
// With fewer, a task's time goes on reading the weights; with more, there are too few tasks.
inline constexpr int64_t kOwnSequencesOfTask = 32;

// It reads no further once it has `enough`.
int64_t count_tokens(const Dataset& text, int64_t enough = INT64_MAX);

// As those of `given`, which may be null, since ranks get equal numbers of batches.
int64_t tokens_of_own_batch(const Dataset* given);

// The value of the key `own_text`.
struct OwnTextAmount {
  std::optional<int64_t> tokens;  // absent for the default; 0 for none

  static OwnTextAmount read(const Settings& value);
};

// How many `model` will write beside `given`, which may be null.
int64_t count_own_tokens(const Model& model, const Dataset* given, OwnTextAmount amount);

struct MixedText {
  std::shared_ptr<const Dataset> data;  // null if there is no text of either kind
  std::string description;              // as "the calibration data and 8192 tokens of ..."
};

// A collective, whose tokens are the same at any rank count. The batches of `given`, which may be
// null and must outlive the result, and then text that `model` writes. That is the graph of
// `context.source`, a language model, whose weights steps may have changed.
MixedText with_own_text(const Model& model, const Dataset* given, OwnTextAmount amount,
                        const StepContext& context);

// What its description will be, as far as a plan can know; empty if there will be no text.
std::string plan_own_text(const Model& model, bool is_given_data, OwnTextAmount amount);

}  // namespace wring
