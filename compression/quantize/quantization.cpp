#include "compression/quantize/quantization.h"

#include <algorithm>
#include <utility>

#include "compression/effect/gradient_passes.h"
#include "compression/layerwise/layer_solving.h"
#include "compression/quantize/rounding_stage.h"
#include "compression/quantize/weight_rounding.h"
#include "compression/shared_statistics.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/pieces.h"
#include "quant/lower/qdq.h"
#include "worker/worker.h"

namespace wring {
namespace {

void warn_of_strays(const std::set<int64_t>& strays) {
  std::vector<std::string> numbers;
  numbers.reserve(strays.size());
  for (const int64_t sample : strays) numbers.push_back(fmt::to_string(sample));
  log_warning(fmt::format(
      "calibration leaves out {} ({}, counting from 0) with values far beyond all the others'. The "
      "model will clip such values; to keep them in range, give `calibrator: mse`",
      count_of(std::ssize(strays), "sample"), join(numbers, 8)));
}

}  // namespace

Divide among_ranks(Worker& worker) {
  return [&worker](const std::string& activity, int64_t count,
                   const std::function<Tensors(int64_t)>& task) {
    return worker.map(activity, count, [&](int64_t number, Worker&) { return task(number); });
  };
}

Collect over_calibration_data(const StepContext& context) {
  return [&context](const Model& observed, const std::vector<StatsRequest>& requests) {
    const Dataset& data = *context.calibration;
    return context.statistics != nullptr
               ? context.statistics->collect(context.worker, observed, data, requests)
               : context.worker.collect(observed, data, requests);
  };
}

Calibration::Calibration(Model model, const QuantizeOptions& options, const StepContext& context,
                         Reuse reuse)
    : context_(context),
      looks_for_strays_(options.settings.calibrator == kMeasuredCalibrator),
      method_(std::move(model), options, context.target, reuse,
              std::bind_front(&Calibration::collect, this), among_ranks(context.worker),
              [this](const QuantizedModel& sketch, const auto& magnitudes) {
                return weigh_values(sketch, magnitudes, samples_for(sketch.float_model), context_);
              }) {}

StatsByTensor Calibration::collect(const Model& model, const std::vector<StatsRequest>& requests) {
  StatsByTensor stats = over_calibration_data(context_)(model, requests);
  if (!std::exchange(looks_for_strays_, false)) return stats;
  odd_ = find_odd_samples(*context_.calibration, context_.worker);
  if (odd_.strays.empty()) return stats;
  warn_of_strays(odd_.strays);
  without_strays_ = without_samples(*context_.calibration, odd_.strays);
  context_.calibration = without_strays_.get();
  context_.statistics = nullptr;
  return over_calibration_data(context_)(model, requests);
}

const ProbeSamples& Calibration::samples_for(const Model& model) const {
  if (!samples_) {
    ordinary_ = without_samples(*context_.calibration, odd_.not_finite);
    samples_.emplace(model, *ordinary_, context_.takes_any_rows);
  }
  return *samples_;
}

void Calibration::observe_for(const QuantizeOptions& options) {
  method_.observe_for(options, over_calibration_data(context_));
}

QuantizedModel Calibration::finish_together(const QuantizeOptions& options) const {
  return method_.finish(options, among_ranks(context_.worker));
}

QuantizedModel Calibration::quantize(const QuantizeOptions& options) const {
  QuantizedModel result = finish_together(options);
  run_rounding(result, options, context_);
  return result;
}

QuantizedModel quantize(Model model, const QuantizeOptions& options, const StepContext& context) {
  return Calibration(std::move(model), options, context, Reuse::kNone).quantize(options);
}

void refuse_idle_step(const std::vector<LayerOutcome>& layers, const std::string& where) {
  if (layers.empty()) {
    throw InputError("{}: the model has no convolution or matrix product to quantize", where);
  }
  // A table or a recurrent layer would be left alone whatever the step's keys.
  const auto product = std::ranges::find_first_of(layers, layer_ops(), {}, &LayerOutcome::op);
  const LayerOutcome& example = product != layers.end() ? *product : layers.front();
  throw InputError("{}: this step would quantize nothing. For '{}', the reason is: {}", where,
                   example.name, example.detail);
}

StepPlan plan_quantization(Model& model, const QuantizeOptions& options, const Target& target,
                           const std::string& where) {
  const std::string op = find_quantized_operator(model);
  int passes = 0;
  const auto count_pass = [&](const Model&, const std::vector<StatsRequest>&) {
    ++passes;
    return StatsByTensor();
  };
  QuantizedModel result =
      PostTrainingQuantization(std::move(model), options, target, Reuse::kNone, count_pass)
          .sketch(options);
  const auto quantized = std::ranges::count_if(result.layers, &LayerOutcome::compressed);
  if (quantized == 0 && !op.empty()) {
    throw InputError(
        "{}: the model is already quantized (it has {} nodes), and nothing is left for this step; "
        "start from the float model, or remove this step to evaluate it as it is",
        where, op);
  }
  if (quantized == 0) refuse_idle_step(result.layers, where);
  const std::vector<RoundingMethod> solved = plan_rounding(result, options);
  model = std::move(result.model);
  const LayerSettings& settings = options.settings;
  const std::string type =
      settings.type == NumberType::kInt8
          ? fmt::format("W{}A{}", settings.weight_bits, settings.activation_bits)
          : name_of(settings.type);
  return {.summary = fmt::format(
              "{} of {} layers, {}, {} activations {}{}", quantized, result.layers.size(), type,
              result.placed.size(),
              options.dynamic ? "ranged at inference time" : "calibrated by " + settings.calibrator,
              solved.empty() ? "" : ", " + describe_methods(solved)),
          .calibration_passes = passes + count_rounds(solved.size(), options.solver),
          .layers = std::move(result.layers)};
}

StepOutcome adopt(QuantizedModel result, Model& model) {
  if (std::ranges::none_of(result.layers, &LayerOutcome::compressed)) {
    log_warning("the calibration data left every layer float; the report gives the reasons");
  }
  model = std::move(result.model);
  return {.layers = std::move(result.layers), .tensors = std::move(result.tensors)};
}

}  // namespace wring
