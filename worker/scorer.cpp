#include "worker/scorer.h"

#include <algorithm>

#include "core/base/text.h"
#include "worker/team.h"

namespace wring {

Scorer::Scorer(const MetricOptions& options, const Model& model, const Dataset& data)
    : name_(options.name),
      traits_(metric_traits(options)),
      metric_(make_metric(options)),
      data_(&data) {
  find_outputs(options, model);
  if (traits_.needs_labels) find_labels(options, model);
}

void Scorer::find_outputs(const MetricOptions& options, const Model& model) {
  std::vector<std::string> names = model.graph.outputs;
  if (!options.output.empty()) {
    if (std::ranges::count(names, options.output) == 0) {
      throw InputError("metric {}: the model has no output '{}'; {}", name_, options.output,
                       suggest(options.output, names));
    }
    names = {options.output};
  } else if (traits_.reads_all_outputs) {
    std::erase_if(names,
                  [&](const auto& name) { return !is_floating(model.types.at(name).dtype); });
  } else {
    names = {names.at(0)};
  }
  for (const std::string& name : names) outputs_.push_back({name, axis_hints(model, name)});
}

void Scorer::find_labels(const MetricOptions& options, const Model& model) {
  labels_ = options.labels;
  source_ = data_->has_labels(labels_) ? LabelSource::kArray : LabelSource::kModelInput;
  const std::vector<std::string>& inputs = model.graph.inputs;
  if (reads_label_array() || std::ranges::count(inputs, labels_) > 0) return;

  const auto tokens = std::ranges::find_if(inputs, [&](const std::string& input) {
    const DType type = model.types.at(input).dtype;
    return !is_floating(type) && type != DType::kBool;
  });
  if (!traits_.labels_may_be_input || labels_ != MetricOptions().labels || tokens == inputs.end()) {
    throw InputError(
        "metric {} needs labels, and the evaluation data has no '{}'; add them, give a `labels:` "
        "file, or use a metric that needs none: agreement, cosine or sqnr",
        name_, labels_);
  }
  labels_ = *tokens;
}

MetricInput Scorer::select_labels(const Batch& batch) const {
  MetricInput input = {.first_sample = batch.first_sample, .samples = batch.samples};
  const Padding padding(batch);
  input.valid_positions = [rest = padding.without_repeats()](const Shape& positions) {
    return rest.valid(positions);
  };
  if (source_ == LabelSource::kArray) input.labels = batch.labels.at(labels_);
  if (source_ == LabelSource::kModelInput) {
    input.labels = padding.without_repeats(batch.inputs.at(labels_));
  }
  if (const auto geometry = batch.labels.find("image_geometry"); geometry != batch.labels.end()) {
    input.image_geometry = geometry->second;
  }
  return input;
}

MetricInput Scorer::select(const Batch& batch, const NamedTensors& outputs,
                           const NamedTensors& reference) const {
  MetricInput input = select_labels(batch);
  const Padding padding(batch);
  const Padding rest = padding.without_repeats();
  for (const auto& [name, hints] : outputs_) {
    const Tensor value = padding.without_repeats(outputs.at(name), hints);
    input.outputs.push_back({name, value, padding.without_repeats(reference.at(name), hints),
                             rest.valid(value.shape(), hints)});
  }
  return input;
}

void Scorer::add(const MetricInput& input, MetricState& state) const {
  try {
    metric_->add(input, state);
  } catch (const LabelError& error) {
    throw BatchError(locate(error, input));
  } catch (const InputError& error) {
    throw BatchError("metric {}: {}", name_, error.what());
  }
}

double Scorer::result(const MetricState& state) const {
  metric_->warn(state);
  return metric_->result(state);
}

void Scorer::check_labels(const MetricInput& example, int64_t batch, const NamedTensors& labels,
                          MetricState& seen) const {
  const Tensor& own = labels.at(labels_);
  try {
    metric_->check_labels(example, {.samples = own.dim(0), .labels = own}, seen);
  } catch (const LabelError&) {
    // Only the whole batch tells whether that label is at padding, and which sample it belongs to.
    const MetricInput whole = select_labels(data_->read(batch));
    try {
      metric_->check_labels(example, whole, seen);
    } catch (const LabelError& error) {
      throw BatchError(locate(error, whole));
    }
  }
}

std::string Scorer::locate(const LabelError& error, const MetricInput& input) const {
  const int64_t sample = input.first_sample + error.row();
  return fmt::format("{}: {}",
                     reads_label_array() ? data_->locate_label(sample)
                                         : fmt::format("input '{}' of sample {}", labels_, sample),
                     error.what());
}

}  // namespace wring
