#include "core/data/dataset.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/data/array_sources.h"
#include "core/data/image.h"
#include "core/data/image_sources.h"
#include "core/data/name_order.h"
#include "core/data/sample_set.h"
#include "core/data/sound/sound_source.h"
#include "core/data/text/corpus.h"
#include "core/data/text/text_source.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

void check_positive(const DatasetOptions& options, std::string_view key,
                    std::optional<int64_t> value) {
  if (value.value_or(1) > 0) return;
  throw InputError("{}: `{}` is {}; give 1 or more, or leave it out", options.path.string(), key,
                   *value);
}

// The .npz files of a folder, which are its batches.
std::vector<fs::path> find_batch_files(const DatasetOptions& options) {
  std::vector<fs::path> files;
  bool has_images = false;
  for (const fs::directory_entry& entry : list_folder(options.path)) {
    has_images = has_images || classify_name(entry.path()) == ImageName::kSupported;
    std::error_code ignored;
    if (lowercase_extension(entry.path()) == ".npz" &&
        !fs::equivalent(entry.path(), options.labels, ignored)) {
      files.push_back(entry.path());
    }
  }
  if (has_images && !files.empty()) {
    throw InputError("{}: the folder holds both images and .npz files; keep one kind in it",
                     options.path.string());
  }
  return files;
}

// The same files, in the order that the rows of a separate label file follow.
std::vector<fs::path> in_order_of_labels(std::vector<fs::path> files,
                                         const DatasetOptions& options) {
  if (options.labels.empty()) return files;
  const auto name_of = [&](int64_t index) { return files[index].filename().string(); };
  const std::vector<int64_t> places =
      places_of_labels(find_numeric_places(std::ssize(files), name_of), name_of, options);
  if (places.empty()) return files;
  std::vector<fs::path> ordered(files.size());
  for (size_t index = 0; index < files.size(); ++index) ordered[places[index]] = files[index];
  return ordered;
}

void warn_of_missing_labels(const InputBinding& binding, const DatasetOptions& options,
                            bool has_labels) {
  if (!binding.label() || has_labels) return;
  log_warning(fmt::format("{}: there are no labels, so the model's input '{}' is given zeros",
                          options.path.string(), binding.label()->name));
}

OpenedData as_samples(std::unique_ptr<SampleSource> source, const InputBinding& binding,
                      const DatasetOptions& options) {
  warn_of_missing_labels(binding, options, source->has_labels(kLabels));
  return {.samples = SampleSet(std::move(source), binding, options)};
}

OpenedData open_file(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  FileBytes bytes = load_file(options.path);
  if (is_readable_image(bytes.view)) {
    throw InputError("{}: this is a single image; give its folder, or a file that lists images",
                     options.path.string());
  }
  if (!is_array_file(options.path, bytes.view)) {
    const InputBinding binding(options, inputs);
    return as_samples(
        open_image_source(open_image_list(options, std::move(bytes)), binding, options), binding,
        options);
  }
  const ArrayFile file(options.path, bytes);
  const InputBinding binding(options, inputs, file.names());
  if (is_idx(bytes.view)) {
    Array array = file.open(file.names()[0]);
    if (holds_pixels(array)) {
      return as_samples(open_pixel_source(std::move(array), binding, options), binding, options);
    }
  }
  return as_samples(open_array_source(file, binding, options), binding, options);
}

OpenedData open_folder(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  const std::vector<fs::path> files = in_order_of_labels(find_batch_files(options), options);
  if (files.empty()) {
    const InputBinding binding(options, inputs);
    return as_samples(open_image_source(open_image_folder(options), binding, options), binding,
                      options);
  }
  const InputBinding binding(options, inputs, ArrayFile(files[0]).names());
  OpenedData opened{.folder = open_batch_files(files, binding, options)};
  warn_of_missing_labels(binding, options, opened.folder->has_labels(kLabels));
  return opened;
}

}  // namespace

bool holds_arrays(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    return std::ranges::any_of(list_folder(path), [](const fs::directory_entry& entry) {
      return lowercase_extension(entry.path()) == ".npz";
    });
  }
  // Looking inside a gzipped file unpacks it, which a name can spare.
  return !is_named_as_text(path) && is_array_file(path, load_file(path).view);
}

bool holds_idx_images(const fs::path& path) {
  if (std::error_code ignored; fs::is_directory(path, ignored) || is_named_as_text(path)) {
    return false;
  }
  const FileBytes bytes = load_file(path);
  if (!is_idx(bytes.view)) return false;
  const ArrayFile file(path, bytes);
  return holds_pixels(file.open(file.names()[0]));
}

std::vector<std::string> array_names(const DatasetOptions& options) {
  std::error_code ignored;
  const std::vector<fs::path> files = fs::is_directory(options.path, ignored)
                                          ? find_batch_files(options)
                                          : std::vector{options.path};
  if (files.empty()) return {};
  const FileBytes bytes = load_file(files[0]);
  if (!is_array_file(files[0], bytes.view)) return {};
  return ArrayFile(files[0], bytes).names();
}

OpenedData open_data(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  check_positive(options, "batch_size", options.batch_size);
  check_positive(options, "limit", options.limit);
  if (is_sound(options, inputs)) return {.samples = open_sounds(options, inputs)};
  if (options.skip > 0 && is_text(options, inputs)) {
    throw InputError("{}: text takes no `skip`; give each split a file of its own",
                     options.path.string());
  }
  if (auto text = open_text(options, inputs)) return {.samples = std::move(text)};
  std::error_code ignored;
  return fs::is_directory(options.path, ignored) ? open_folder(options, inputs)
                                                 : open_file(options, inputs);
}

std::unique_ptr<Dataset> open_dataset(const DatasetOptions& options,
                                      const std::vector<InputSpec>& inputs) {
  OpenedData opened = open_data(options, inputs);
  if (opened.samples) return make_batches(*std::move(opened.samples), options);
  return std::move(opened.folder);
}

}  // namespace wring
