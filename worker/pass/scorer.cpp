#include "worker/pass/scorer.h"

#include <algorithm>

#include "core/base/text.h"
#include "worker/comm/team.h"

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
  outputs_ = std::move(names);
}

void Scorer::find_labels(const MetricOptions& options, const Model& model) {
  labels_ = options.labels;
  source_ = data_->has_labels(labels_) ? LabelSource::kArray : LabelSource::kModelInput;
  const std::vector<std::string>& inputs = model.graph.inputs;
  if (reads_label_array() || std::ranges::count(inputs, labels_) > 0) return;

  const std::string tokens = token_input(model);
  if (!traits_.labels_may_be_input || labels_ != MetricOptions().labels || tokens.empty()) {
    throw InputError(
        "metric {} needs labels, and the evaluation data has no '{}'; add them, give a `labels:` "
        "file, or use a metric that needs none: agreement, cosine or sqnr",
        name_, labels_);
  }
  labels_ = tokens;
}

MetricInput Scorer::select_labels(const Batch& batch, const CountedTensor& output) const {
  MetricInput input = {.first_sample = batch.first_sample, .samples = batch.samples};
  input.valid_positions = [output, mask = mask_of_samples(batch)](const Shape& positions) {
    return valid_positions(output, mask, positions);
  };
  if (source_ == LabelSource::kArray) input.labels = batch.labels.at(labels_);
  if (source_ == LabelSource::kModelInput) {
    input.labels = without_repeats({batch.inputs.at(labels_)}, batch).value;
  }
  if (const auto geometry = batch.labels.find("image_geometry"); geometry != batch.labels.end()) {
    input.image_geometry = geometry->second;
  }
  if (batch.labels.contains("vocabulary")) input.vocabulary = batch.labels.at("vocabulary");
  return input;
}

MetricInput Scorer::select(const Batch& batch, const MarkedTensors& outputs,
                           const MarkedTensors& reference) const {
  std::vector<MetricOutput> selected;
  for (const std::string& name : outputs_) {
    const auto [value, valid] = without_repeats(outputs.at(name), batch);
    selected.push_back({name, value, without_repeats(reference.at(name), batch).value, valid});
  }
  MetricInput input = selected.empty()
                          ? select_labels(batch)
                          : select_labels(batch, {selected[0].value, selected[0].valid});
  input.outputs = std::move(selected);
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

void SharedSummaries::attach(const Scorer& scorer, MetricInput& before, MetricInput& after) {
  if (after.outputs.size() != 1) return;
  MetricOutput& output = after.outputs.front();
  if (scorer.reads_summary() && !by_output_.contains(output.name) &&
      has_logits_for_each_token(output.value) && output.value.shape() == output.reference.shape()) {
    by_output_[output.name] = summarize_logits(output.value, output.reference);
  }
  const auto found = by_output_.find(output.name);
  if (found == by_output_.end()) return;
  output.summary = found->second.of_value;
  before.outputs.front().summary = found->second.of_reference;
}

}  // namespace wring
