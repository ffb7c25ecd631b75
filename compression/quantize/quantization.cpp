#include "compression/quantize/quantization.h"

#include <algorithm>

#include "compression/layerwise/layer_solving.h"
#include "compression/quantize/rounding_stage.h"
#include "compression/quantize/weight_rounding.h"
#include "compression/shared_statistics.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "quant/lower/qdq.h"
#include "worker/worker.h"

namespace wring {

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
    : method_(std::move(model), options, context.target, reuse, over_calibration_data(context),
              among_ranks(context.worker)) {}

QuantizedModel Calibration::finish_together(const QuantizeOptions& options, Worker& worker) const {
  return method_.finish(options, among_ranks(worker));
}

QuantizedModel quantize(Model model, const QuantizeOptions& options, const StepContext& context) {
  QuantizedModel result = Calibration(std::move(model), options, context, Reuse::kNone)
                              .finish_together(options, context.worker);
  run_rounding(result, options, context);
  return result;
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
  if (const std::string op = find_quantized_operator(model); !op.empty()) {
    throw InputError(
        "{}: the model is already quantized (it has {} nodes); start from the float "
        "model, or remove this step to evaluate it as it is",
        where, op);
  }
  int passes = 0;
  const auto count_pass = [&](const Model&, const std::vector<StatsRequest>&) {
    ++passes;
    return StatsByTensor();
  };
  QuantizedModel result =
      PostTrainingQuantization(std::move(model), options, target, Reuse::kNone, count_pass)
          .sketch(options);
  const auto quantized = std::ranges::count_if(result.layers, &LayerOutcome::compressed);
  if (quantized == 0) refuse_idle_step(result.layers, where);
  const std::vector<RoundingMethod> solved = plan_rounding(result, options);
  model = std::move(result.model);
  const LayerSettings& settings = options.settings;
  return {.summary = fmt::format(
              "{} of {} layers, W{}A{}, {} activations {}{}", quantized, result.layers.size(),
              settings.weight_bits, settings.activation_bits, result.activations.size(),
              options.dynamic ? "ranged at inference time" : "calibrated by " + settings.calibrator,
              solved.empty() ? "" : ", " + describe_methods(solved)),
          .calibration_passes = passes + count_rounds(solved.size(), options.solver),
          .layers = std::move(result.layers)};
}

StepOutcome adopt(QuantizedModel result, Model& model) {
  if (result.activations.empty()) {
    log_warning("the calibration data left every layer float; the report gives the reasons");
  }
  model = std::move(result.model);
  return {.layers = std::move(result.layers), .tensors = std::move(result.tensors)};
}

}  // namespace wring
