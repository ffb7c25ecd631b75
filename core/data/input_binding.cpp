#include "core/data/input_binding.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/array.h"
#include "core/data/padding_masks.h"
#include "core/data/source.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

bool is_dynamic(int64_t size) { return size < 0; }

const Tensor* find_constant(const DatasetOptions& options, const std::string& input) {
  const auto entry = options.inputs.find(input);
  return entry == options.inputs.end() ? nullptr : std::get_if<Tensor>(&entry->second);
}

bool takes_labels(const InputSpec& input) {
  return input.name == "label" && !is_floating(input.dtype) &&
         (fits({-1}, input) || fits({-1, 1}, input));
}

void check_names(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  std::vector<std::string> names;
  names.reserve(inputs.size());
  for (const InputSpec& input : inputs) names.push_back(input.name);
  for (const auto& [name, source] : options.inputs) {
    if (std::ranges::find(names, name) != names.end()) continue;
    throw InputError("{}: `inputs:` names '{}', which is not an input of the model; {}",
                     options.path.string(), name, suggest(name, names));
  }
}

}  // namespace

bool fits(const Shape& shape, const InputSpec& input) {
  const auto agree = [](int64_t a, int64_t b) { return a == b || is_dynamic(a) || is_dynamic(b); };
  return !input.shape || std::ranges::equal(shape, *input.shape, agree);
}

InputBinding::InputBinding(const DatasetOptions& options, const std::vector<InputSpec>& inputs,
                           const std::vector<std::string>& arrays)
    : origin_(options.path.string()) {
  check_names(options, inputs);
  for (const InputSpec& input : inputs) {
    const bool has_source =
        options.inputs.contains(input.name) || std::ranges::count(arrays, input.name) > 0;
    if (inputs.size() > 1 && !has_source && takes_labels(input)) {
      label_ = input;
    } else if (find_constant(options, input.name) == nullptr) {
      fed_.push_back(input);
    }
  }
  if (fed_.empty()) {
    throw InputError("{}: no input of the model is left for the data; leave one out of `inputs:`",
                     options.path.string());
  }
  for (const InputSpec& input : inputs) {
    if (const Tensor* value = find_constant(options, input.name)) {
      constants_.push_back(make_constant(input, *value, options.path.string() + ": `inputs:`"));
    }
  }
  find_masks(options, arrays);
}

void InputBinding::find_masks(const DatasetOptions& options,
                              const std::vector<std::string>& arrays) {
  const auto is_fed_by = [&](const InputSpec& input, const std::string& array) {
    const auto entry = options.inputs.find(input.name);
    return array ==
           (entry == options.inputs.end() ? input.name : std::get<std::string>(entry->second));
  };
  const auto feeds_input = [&](const std::string& array) {
    return std::ranges::any_of(fed_, [&](const auto& input) { return is_fed_by(input, array); });
  };
  if (!options.mask.empty() && !feeds_input(options.mask)) {
    mask_array_ = options.mask;
    return;
  }
  for (const InputSpec& input : fed_) {
    if (is_fed_by(input, options.mask) ||
        (options.finds_masks && fed_.size() > 1 && is_padding_mask(input))) {
      mask_inputs_.push_back(input.name);
    }
  }
  if (!options.finds_masks || !options.mask.empty()) return;
  if (mask_inputs_.empty() && std::ranges::count(arrays, kUsualMask) > 0 &&
      !feeds_input(kUsualMask)) {
    mask_array_ = kUsualMask;
  }
  if (!mask_inputs_.empty() || !mask_array_.empty()) {
    log_info(fmt::format("{}: padding, as marked by {}, is left out; `mask: false` counts it",
                         origin_, mask_array_.empty() ? join(mask_inputs_) : mask_array_));
    return;
  }
  // Keras's is true at the tokens, and fairseq's at the padding.
  for (const InputSpec& input : fed_) {
    if (!input.name.ends_with("padding_mask") && !input.name.ends_with("pad_mask")) continue;
    throw InputError(
        "{0}: the name of the input '{1}' does not say which of its values mark padding; write "
        "`mask: {1}` if it is zero there, or else name an array that is, or write `mask: false` to "
        "count padding too",
        origin_, input.name);
  }
}

const InputSpec& InputBinding::input(const std::string& name) const {
  return *std::ranges::find(fed_, name, &InputSpec::name);
}

const InputSpec& InputBinding::lead() const {
  const auto found = std::ranges::find_if(
      fed_, [](const InputSpec& input) { return !input.shape || !input.shape->empty(); });
  return found == fed_.end() ? fed_.front() : *found;
}

InputBinding::Constant InputBinding::make_constant(const InputSpec& input, const Tensor& value,
                                                   const std::string& origin) const {
  Constant constant{input.name, convert_for_input(value, input.dtype, origin, input.name),
                    value.shape(), false};
  if (!input.shape) return constant;
  if (value.rank() > 0) {
    if (fits(value.shape(), input)) return constant;
    throw InputError(
        "{} gives '{}' a constant of shape {}, but the model takes {}; give that shape, or one "
        "number to fill it with",
        origin, input.name, to_string(value.shape()), to_string(*input.shape));
  }

  // A state of [2, B, 128] is not laid out like audio of [B, T, F], though their ranks agree.
  const Shape& shape = constant.shape = *input.shape;
  const Shape lead_shape = lead().shape.value_or(Shape{});
  constant.follows_lead =
      !shape.empty() && shape.size() == lead_shape.size() && shape[0] == lead_shape[0];
  if (!constant.follows_lead && std::ranges::count_if(shape, is_dynamic) > 1) {
    throw InputError(
        "{} gives '{}' one number, but the data do not settle the dynamic axes of its shape {}; "
        "store it as an array in a folder of .npz files, one batch each",
        origin, input.name, to_string(shape));
  }
  return constant;
}

// Rows that only fill a fixed batch repeat the last label.
Tensor InputBinding::label_input(const Batch& batch) const {
  std::vector<double> classes(1, 0);
  if (const auto labels = batch.labels.find(kLabels); labels != batch.labels.end()) {
    if (labels->second.rank() != 1) {
      throw InputError(
          "{}: the model's input 'label' takes one class a sample, but the labels have shape {}; "
          "give it an array or a constant under `inputs:`",
          origin_, to_string(labels->second.shape()));
    }
    classes = labels->second.to_vector<double>();
  }
  classes.resize(batch.rows, classes.back());
  const Shape shape = fits({-1, 1}, *label_) ? Shape{batch.rows, 1} : Shape{batch.rows};
  return convert_for_input(Tensor::of(shape, classes), label_->dtype, origin_, label_->name);
}

void InputBinding::complete(Batch& batch) const {
  NamedTensors& inputs = batch.inputs;
  if (label_) inputs[label_->name] = label_input(batch);
  for (const Constant& constant : constants_) {
    Shape shape = constant.shape;
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (!is_dynamic(shape[axis])) continue;
      shape[axis] = constant.follows_lead ? inputs.at(lead().name).dim(axis) : batch.rows;
    }
    inputs[constant.name] = row_major(broadcast_to(constant.value, shape));
  }
  assign_masks(batch, fed_, mask_inputs_);
}

}  // namespace wring
