#include "coordinator/verdict/data_checks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "core/base/error.h"
#include "core/runtime/executor.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// A blank image has one value in each channel.
constexpr size_t kMostBlankValues = 4;
// Spread over the data, to look for one on which the model gives a number.
constexpr int64_t kMostBatchesTried = 16;
constexpr int64_t kBatchesSearchedForNan = 5;

// What one input of the model has been given so far.
class InputSurvey {
 public:
  void add(const Tensor& input, int64_t rows) {
    if (varies_) return;
    const std::vector<double> values = input.to_vector<double>();
    const size_t length =
        input.rank() > 0 && input.dim(0) == rows ? values.size() / rows : values.size();
    elements_ += values.size();
    for (size_t start = 0; start < values.size() && !varies_; start += length) {
      add_sample({&values[start], length});
    }
  }

  bool is_never_finite() const { return elements_ > 0 && seen_.empty(); }
  bool varies() const { return varies_; }
  // A single sample of a few values may be real.
  bool is_blank() const { return !varies_ && (samples_ > 1 || seen_.size() < 2); }
  size_t elements() const { return elements_; }
  const std::set<double>& seen() const { return seen_; }

 private:
  void add_sample(std::span<const double> sample) {
    for (const double value : sample) {
      if (std::isfinite(value) && seen_.size() <= kMostBlankValues) seen_.insert(value);
    }
    if (samples_++ == 0) first_.assign(sample.begin(), sample.end());
    varies_ = seen_.size() > kMostBlankValues ||
              (seen_.size() > 1 && !std::ranges::equal(sample, first_));
  }

  std::set<double> seen_;  // finite ones
  std::vector<double> first_;
  size_t elements_ = 0;
  int64_t samples_ = 0;
  bool varies_ = false;
};

using Surveys = std::map<std::string, InputSurvey>;

// Goes on only while the samples so far would be refused.
Surveys survey_inputs(const Dataset& data, const Trial& trial) {
  Surveys surveys;
  const auto is_settled_by = [&](const NamedTensors& inputs, int64_t rows) {
    for (const auto& [name, input] : inputs) surveys[name].add(input, rows);
    return std::ranges::any_of(surveys, [](const auto& each) { return each.second.varies(); }) &&
           std::ranges::none_of(surveys,
                                [](const auto& each) { return each.second.is_never_finite(); });
  };
  if (is_settled_by(trial.inputs, trial.rows)) return surveys;
  surveys.clear();
  for (int64_t index = 0; index < data.batch_count(); ++index) {
    const Batch batch = data.read(index);
    if (is_settled_by(batch.inputs, batch.rows)) break;
  }
  return surveys;
}

void require_varied_inputs(const Dataset& data, const Trial& trial) {
  const Surveys surveys = survey_inputs(data, trial);
  for (const auto& [name, survey] : surveys) {
    if (!survey.is_never_finite()) continue;
    throw InputError(
        "every value of the input '{}' is NaN or infinite; check how the data was saved", name);
  }
  if (!std::ranges::all_of(surveys, [](const auto& each) { return each.second.is_blank(); }))
    return;
  const auto largest = std::ranges::max_element(
      surveys, {}, [](const auto& each) { return each.second.elements(); });
  if (largest == surveys.end() || largest->second.elements() < 2) return;
  throw InputError(
      "the samples are blank: all are the same, and the input '{}' holds only {:g}; give real "
      "inputs of the model, and check how the data was saved",
      largest->first, fmt::join(largest->second.seen(), ", "));
}

// Integers and empty tensors are answers too.
bool holds_number(const Tensor& output) {
  constexpr int64_t kValuesAtOnce = 4096;
  const Tensor flat = reshape(output, {output.size()});
  for (int64_t first = 0; first < flat.size(); first += kValuesAtOnce) {
    const Tensor some = slice(flat, 0, first, std::min(kValuesAtOnce, flat.size() - first));
    if (std::ranges::any_of(some.to_vector<double>(), [](double x) { return std::isfinite(x); }))
      return true;
  }
  return flat.size() == 0;
}

bool has_number(const Tensors& outputs) { return std::ranges::any_of(outputs, holds_number); }

Tensor where_nan(const Tensor& values) {
  return map(MapOp::kNot, map(MapOp::kEqual, values, values));
}

bool has_nan(const Tensor& values) {
  return is_floating(values.dtype()) && values.size() > 0 &&
         std::isnan(reduce(ReduceOp::kSum, values, all_axes(values)).item<double>()) &&
         std::ranges::count(where_nan(values).to_vector<uint8_t>(), 1) > 0;
}

// Some models take NaN for a missing value, so a sample that has numbers too counts only if the
// model gives NaN for its batch.
int64_t count_spoilt(const Model& model, Device& device, const Batch& batch) {
  std::vector<bool> has_some(batch.samples);
  std::vector<bool> has_only(batch.samples);
  for (const auto& [name, input] : batch.inputs) {
    if (input.rank() == 0 || input.dim(0) != batch.rows || !has_nan(input)) continue;
    const std::vector<uint8_t> flags = where_nan(input).to_vector<uint8_t>();
    const int64_t length = input.size() / batch.rows;
    for (int64_t row = 0; row < batch.samples; ++row) {
      const int64_t count = std::ranges::count(std::span(flags).subspan(row * length, length), 1);
      if (count > 0) has_some[row] = true;
      if (count == length && length > 1) has_only[row] = true;
    }
  }
  const bool all_count =
      has_some != has_only &&
      std::ranges::any_of(Executor(model, device, {}, WeightCopies::kPerUse).run(batch.inputs),
                          has_nan);
  return std::ranges::count(all_count ? has_some : has_only, true);
}

void require_mostly_numbers(const Model& model, Device& device, const Dataset& data) {
  if (data.has_labels("image_geometry")) return;  // pixels are numbers
  const int64_t batches = std::min(data.batch_count(), kBatchesSearchedForNan);
  int64_t samples = 0;
  int64_t spoilt = 0;
  for (int64_t at = 0; at < batches; ++at) {
    const Batch batch = data.read((2 * at + 1) * data.batch_count() / (2 * batches));
    samples += batch.samples;
    spoilt += count_spoilt(model, device, batch);
  }
  if (2 * spoilt <= samples) return;
  throw InputError(
      "{} of the {} samples that were looked at hold NaN; remove them, and check how the data was "
      "saved",
      spoilt, samples);
}

}  // namespace

void require_usable_samples(const Model& model, Device& device, const Dataset& data,
                            const Trial& trial) {
  require_varied_inputs(data, trial);
  require_mostly_numbers(model, device, data);
  if (has_number(trial.outputs)) return;
  const Executor executor(model, device, {}, WeightCopies::kPerUse);
  const int64_t tried = std::min(data.batch_count(), kMostBatchesTried);
  for (int64_t at = 0; at < tried; ++at) {
    if (has_number(executor.run(data.read(at * data.batch_count() / tried).inputs))) return;
  }
  throw InputError(
      "the model gives only NaN or infinity on these samples; look for NaN in them and in the "
      "model's weights, and check their scale");
}

}  // namespace wring
