// `wring init`: drafts a recipe from a model and its data.
#include <algorithm>

#include "coordinator/commands.h"
#include "coordinator/init/image_keys.h"
#include "coordinator/init/rehearsal.h"
#include "core/base/log.h"
#include "core/base/printable.h"
#include "core/data/image_files.h"
#include "core/data/sample_set.h"
#include "core/data/sound/front_end.h"
#include "core/data/sound/sound_source.h"
#include "core/data/text/text_source.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

enum class DataKind : uint8_t { kArrays, kImages, kSound, kText };

// So that a first run takes minutes, whatever the size of the data.
struct SampleLimits {
  int64_t calibration;
  int64_t eval;
};
SampleLimits limits_for(DataKind kind) {
  if (kind == DataKind::kText) return {128, 32};
  return kind == DataKind::kSound ? SampleLimits{32, 200} : SampleLimits{256, 1000};
}

struct SplitPaths {
  fs::path calibration;
  fs::path eval;
};

// A folder may hold the splits under their usual names.
SplitPaths find_splits(const fs::path& data) {
  if (std::error_code ignored; !fs::is_directory(data, ignored)) return {data, data};
  const std::vector<fs::directory_entry> entries = list_folder(data);
  const auto first_of = [&](std::initializer_list<std::string_view> names) {
    for (const std::string_view name : names) {
      const auto found = std::ranges::find_if(entries, [&](const fs::directory_entry& entry) {
        return entry.path().stem() == name && classify_name(entry) == ImageName::kNotImage;
      });
      if (found != entries.end()) return found->path();
    }
    return fs::path();
  };
  const SplitPaths splits{first_of({"calibration", "train"}),
                          first_of({"eval", "val", "valid", "validation", "dev", "test"})};
  return splits.calibration.empty() || splits.eval.empty() ? SplitPaths{data, data} : splits;
}

DataKind kind_of_data(const DatasetOptions& options, const std::vector<InputSpec>& inputs) {
  if (is_text(options, inputs)) return DataKind::kText;
  if (is_sound(options, inputs)) return DataKind::kSound;
  const bool are_arrays = holds_arrays(options.path) && !holds_idx_images(options.path);
  return are_arrays ? DataKind::kArrays : DataKind::kImages;
}

// Inputs that files do not feed, and whose value is the same for every sample.
void draft_constants(const std::vector<InputSpec>& inputs, Draft& draft) {
  for (const InputSpec& input : inputs) {
    if (input.name == "token_type_ids") draft.inputs = {"inputs: {token_type_ids: 0}"};
    if (input.name == "pixel_mask") draft.inputs = {"inputs: {pixel_mask: 1}"};
  }
}

void draft_sound_keys(const DatasetOptions& options, Draft& draft) {
  const fs::path config = find_sound_config(options);
  if (config.empty()) {
    draft.preprocess = {"preprocess: {sample_rate: 16000}",
                        "A guess, since there is no preprocessor_config.json beside the model. "
                        "Give its own rate, and `normalize: true` if it was trained so."};
    log_warning("no file beside the model gives its sample rate, so the recipe's is a guess");
    return;
  }
  const FrontEnd front = make_front_end(options);
  draft.preprocess.comment = fmt::format("Each sound becomes {} at {} Hz, as {} says.", front.title,
                                         front.sample_rate, config.filename().string());
}

std::string split_line(const char* name, const fs::path& path, int64_t limit, int64_t skip = 0) {
  return fmt::format("{}: {{path: {}, {}limit: {}}}", name, yaml_text(path),
                     skip > 0 ? fmt::format("skip: {}, ", skip) : "", limit);
}

// Gives `eval` the samples of `data` that calibration does not read, if there are enough for both.
void hold_samples_out(Team& alone, const fs::path& data, const SampleLimits& limits, Draft& draft) {
  constexpr int64_t kFewestForEach = 20;
  const auto count_of_eval = [&](int64_t limit, int64_t skip) {
    Draft trying = draft;
    trying.calibration = trying.step = {};
    trying.eval = {split_line("eval", data, limit, skip)};
    return rehearse_draft(alone, trying)->assessment.data->sample_count();
  };
  const int64_t taken = std::min(count_of_eval(2 * limits.calibration, 0) / 2, limits.calibration);
  try {
    if (taken < kFewestForEach || count_of_eval(kFewestForEach, taken) < kFewestForEach) return;
  } catch (const InputError&) {  // a folder's batch files are not divided
    return;
  }
  draft.calibration = {split_line("calibration", data, taken)};
  draft.eval = {split_line("eval", data, limits.eval, taken),
                "`skip` leaves out the samples that calibration reads."};
}

void draft_splits(const SplitPaths& paths, DataKind kind, Draft& draft) {
  const SampleLimits limits = limits_for(kind);
  draft.calibration = {split_line("calibration", paths.calibration, limits.calibration)};
  draft.eval = {split_line("eval", paths.eval, limits.eval)};
  if (paths.calibration != paths.eval) return;
  draft.eval.comment = "Samples that calibration has seen flatter the result, so give others here.";
  // A language model is measured on its calibration text anyway, with a note that says so.
  if (kind == DataKind::kText) {
    draft.eval = {.comment = "To measure the result on other text, add `eval: held_out.txt`."};
  }
}

void draft_step(const ModelFile& file, const Model& model, bool has_data, Draft& draft) {
  if (file.format->read_language_model != nullptr) {
    if (file.format != &gguf_format()) {
      draft.format = {"format: safetensors", "For vLLM and transformers; `gguf` is for llama.cpp."};
    }
    draft.step = {"- quantize_weights: {bits: 8}",
                  "This loses next to nothing. For a smaller file, try `bits: 4`, or a budget such "
                  "as `average_bits: 5`."};
    draft.evaluate.comment = "To ship, set your own limit: `evaluate: {metric: kl, at_most: 0.1}`.";
    if (!has_data) {
      draft.calibration.comment =
          "With no data, the model writes its own text. To use yours, add `data: {calibration: "
          "corpus.txt, eval: held_out.txt}`.";
    }
    return;
  }
  if (has_data && !is_language_model(model)) {
    draft.step = {"- quantize: {}", "Weights and activations in 8-bit integers."};
  } else {
    draft.step = {"- quantize_weights: {bits: 8}", "Weights in 8-bit integers."};
  }
  if (!has_data) {
    draft.calibration.comment =
        "With no data, only weights are quantized, and the result is checked on made-up inputs. "
        "`wring init MODEL DATA` quantizes activations too, and measures accuracy.";
    return;
  }
  draft.evaluate.comment =
      "The default gate fails only a ruined model. To ship, set your own on a metric of the "
      "report, "
      "as in `evaluate: {metric: NAME, max_drop: 0.01}`.";
}

void draft_data(Team& alone, const ModelFile& file, const Model& model, const fs::path& data,
                Draft& draft) {
  const SplitPaths paths = find_splits(data);
  DatasetOptions options{.path = paths.eval, .text = {.model = file.path}};
  const std::vector<InputSpec> inputs = input_specs(model);
  const DataKind kind = kind_of_data(options, inputs);
  draft_splits(paths, kind, draft);
  if (kind != DataKind::kArrays) draft_constants(inputs, draft);
  if (kind == DataKind::kSound) draft_sound_keys(options, draft);
  if (kind == DataKind::kImages) {
    const auto image = std::ranges::max_element(
        inputs, {}, [](const InputSpec& input) { return input.shape ? input.shape->size() : 4; });
    draft_image_keys(alone, file, *image, paths.eval, draft);
  }
  if (paths.calibration == paths.eval && kind != DataKind::kText) {
    hold_samples_out(alone, data, limits_for(kind), draft);
  }
}

}  // namespace

void print_first_recipe(const std::string& model_name, const fs::path& data) {
  const ModelFile file = locate_named_model(model_name, fs::absolute(model_name), {});
  const Model model = load_model(file);
  std::error_code ignored;
  if (!data.empty() && !fs::exists(data, ignored)) {
    throw InputError("{}: there is no such file or folder; check the path", data.string());
  }
  // The recipe may be saved anywhere, so its paths are absolute. A name in the cache stays one.
  const std::string path = fs::absolute(model_name);
  Draft draft{.model = file.path.native().starts_with(path) ? path : model_name};
  if (fs::exists(path, ignored)) draft.model = path;
  draft_step(file, model, !data.empty(), draft);

  Team alone(make_single_process_communicator());
  try {
    if (!data.empty()) draft_data(alone, file, model, fs::absolute(data), draft);
    rehearse_draft(alone, draft);
  } catch (const InputError& error) {
    print_output(draft.text());
    throw InputError("the recipe needs a change before it runs: {}", error.what());
  }
  print_output(draft.text());
}

}  // namespace wring
