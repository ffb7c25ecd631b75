#include "core/data/array_roles.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/data/source.h"

namespace wring {
namespace {

constexpr const char* kRawPixelsRemedy =
    "`preprocess` applies only to image files and IDX, so resize and normalize arrays before "
    "saving them";

bool holds_numbers(const ArrayFile& file, const std::string& name) {
  try {
    file.format(name);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// The array that can only be meant for a model's one input, if there is one.
std::optional<std::string> sole_array(const ArrayFile& file, const DatasetOptions& options) {
  std::vector<std::string> names = file.names();
  std::erase_if(names, [&](const std::string& name) {
    return name == kLabels || name == options.mask || name == kUsualMask ||
           options.inputs.contains(name);
  });
  if (names.size() > 1) {
    std::erase_if(names, [&](const std::string& name) {
      return std::ranges::count(options.label_arrays, name) > 0 || !holds_numbers(file, name);
    });
  }
  return names.size() == 1 ? std::optional(names[0]) : std::nullopt;
}

void require_array(const ArrayFile& file, const std::string& name, std::string_view key) {
  if (file.contains(name)) return;
  throw InputError("{}: `{}:` names the array '{}', which is not in the file; {}", file.path(), key,
                   name,
                   file.is_archive() ? suggest(name, file.names())
                                     : "only the arrays of an .npz file have names");
}

std::string find_array(const ArrayFile& file, const InputSpec& input, bool only_input,
                       const DatasetOptions& options) {
  if (const auto entry = options.inputs.find(input.name); entry != options.inputs.end()) {
    const auto& name = std::get<std::string>(entry->second);
    require_array(file, name, "inputs");
    return name;
  }
  if (file.contains(input.name)) return input.name;
  if (const auto name = only_input ? sole_array(file, options) : std::nullopt) return *name;
  if (!file.is_archive()) {
    throw InputError(
        "{}: the file holds one array, but the model takes several inputs; save an .npz file with "
        "an array for each, or give all but one a constant under `inputs:`",
        file.path());
  }
  const std::string closest = closest_word(input.name, file.names());
  throw InputError(
      "{}: no array is named after the model's input '{}' (the file holds {}); write `inputs: "
      "{{{}: {}}}`, or give a constant there",
      file.path(), input.name, join(file.names()), input.name, closest.empty() ? "ARRAY" : closest);
}

bool looks_like_raw_pixels(const ArrayFormat& format, const InputSpec& input) {
  return format.dtype == DType::kUInt8 && format.shape.size() >= 3 && is_floating(input.dtype);
}

bool can_feed(Shape shape, const InputSpec& input, ArrayUse use) {
  if (use == ArrayUse::kSliced && !shape.empty()) shape[0] = -1;
  return fits(shape, input);
}

std::string shape_remedy(const Shape& shape, const InputSpec& input, ArrayUse use) {
  const auto would_do = [&](Shape changed) { return can_feed(std::move(changed), input, use); };
  if (shape.size() == 4 && would_do({shape[0], shape[3], shape[1], shape[2]})) {
    return "it looks NHWC where NCHW is needed, so save x.transpose(0, 3, 1, 2)";
  }
  if (shape.size() == 4 && would_do({shape[0], shape[2], shape[3], shape[1]})) {
    return "it looks NCHW where NHWC is needed, so save x.transpose(0, 2, 3, 1)";
  }
  for (int64_t axis = std::ssize(shape); axis >= 0; --axis) {
    Shape changed(shape.size() + 1, 1);
    std::ranges::copy(shape, changed.begin());
    std::rotate(changed.begin() + axis, changed.end() - 1, changed.end());
    if (!would_do(changed)) continue;
    return fmt::format("it lacks {} axis, so save numpy.expand_dims(x, {})",
                       axis == 0 ? "the sample" : "a channel", axis);
  }
  if (shape.size() > 2) {
    Shape merged(shape.begin() + 1, shape.end());
    merged[0] *= shape[0];
    if (would_do(merged)) return "it looks like stacked batches, so save numpy.concatenate(x)";
  }
  return use == ArrayUse::kSliced ? "save an array of that shape, with samples along axis 0"
                                  : "each file is one batch, so save arrays of that shape";
}

void check_shape(const ArrayFormat& format, const std::string& origin, const InputSpec& input,
                 ArrayUse use) {
  if (can_feed(format.shape, input, use)) return;
  std::string remedy = shape_remedy(format.shape, input, use);
  if (looks_like_raw_pixels(format, input)) {
    remedy += fmt::format(". It also holds uint8 pixels: {}", kRawPixelsRemedy);
  }
  throw InputError("{}: the array has shape {}, but the model's input '{}' takes {}; {}", origin,
                   to_string(format.shape), input.name, to_string(*input.shape), remedy);
}

void check_rows(const ArrayFile& file, const std::string& name, int64_t samples,
                std::string_view remedy = "") {
  const Shape shape = file.format(name).shape;
  if (!shape.empty() && shape[0] == samples) return;
  throw InputError("{}: the array has shape {}, but there are {} samples; give it a row for each{}",
                   file.origin(name), to_string(shape), samples, remedy);
}

}  // namespace

ArrayRoles assign_roles(const ArrayFile& file, ArrayUse use, const InputBinding& binding,
                        const DatasetOptions& options) {
  ArrayRoles roles;
  for (const InputSpec& input : binding.fed()) {
    const std::string name = find_array(file, input, binding.fed().size() == 1, options);
    roles.inputs[input.name] = name;
    const ArrayFormat format = file.format(name);
    check_shape(format, file.origin(name), input, use);
    if (format.shape.empty()) continue;
    if (roles.samples == 0) {
      roles.samples = format.shape[0];
      if (roles.samples == 0) break;
    } else if (use == ArrayUse::kSliced) {
      check_rows(file, name, roles.samples,
                 ", or if its axis 0 does not count samples, give a constant under `inputs:` or a "
                 "folder of .npz files, one batch each");
    }
  }
  if (roles.samples == 0) {
    throw InputError("{}: there are no samples; save at least one, along axis 0", file.path());
  }

  if (const std::string& mask = binding.mask_array(); !mask.empty()) {
    require_array(file, mask, "mask");
    check_rows(file, mask, roles.samples,
               options.mask.empty() ? ", or write `mask: false` if it marks no padding" : "");
  }
  for (const std::string& name : file.names()) {
    const bool wanted = name == kLabels ? options.labels.empty()
                                        : std::ranges::count(options.label_arrays, name) > 0;
    if (!wanted) continue;
    check_rows(file, name, roles.samples);
    roles.labels.push_back(name);
  }
  return roles;
}

void warn_of_raw_pixels(const ArrayFile& file, const ArrayRoles& roles,
                        const InputBinding& binding) {
  for (const auto& [input, name] : roles.inputs) {
    if (!looks_like_raw_pixels(file.format(name), binding.input(input))) continue;
    log_warning(fmt::format("{}: uint8 values from 0 to 255 reach the input '{}' unscaled; {}",
                            file.origin(name), input, kRawPixelsRemedy));
  }
}

}  // namespace wring
