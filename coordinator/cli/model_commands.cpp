#include <algorithm>

#include "coordinator/commands.h"
#include "coordinator/hardware.h"
#include "coordinator/job/inputs.h"
#include "coordinator/job/model_writing.h"
#include "coordinator/output/own_files.h"
#include "core/base/context.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/printable.h"
#include "core/base/text.h"
#include "core/data/input_binding.h"
#include "core/data/npz.h"
#include "core/files/file_format.h"
#include "core/files/onnx.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/packing.h"
#include "core/graph/weight_bytes.h"
#include "core/runtime/executor.h"
#include "core/tensor/device.h"
#include "core/tensor/math.h"
#include "quant/target.h"
#include "worker/decoder_inputs.h"
#include "worker/worker.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

// Floats may be rounded to other floats. Any other conversion must keep every value.
Tensor convert_input(const Tensor& array, DType wanted, const std::string& where) {
  if (array.dtype() == wanted) return array;
  Tensor converted = cast(array, wanted);
  if (is_floating(array.dtype()) && is_floating(wanted)) return converted;
  if (converted.to_vector<double>() != array.to_vector<double>()) {
    throw InputError(
        "{0} is {1}, with values that the model's {2} input cannot hold; save it as {2}", where,
        name_of(array.dtype()), name_of(wanted));
  }
  return converted;
}

// A decoder that is given no cache is made to start with an empty one.
NamedTensors read_inputs(Model& model, const fs::path& path) {
  NamedTensors arrays = read_npz(path);
  std::vector<std::string> names;
  for (const auto& [name, array] : arrays) names.push_back(name);
  supply_first_call(model, names);

  NamedTensors inputs;
  for (const std::string& name : model.graph.inputs) {
    const auto array = arrays.extract(name);
    if (array.empty()) {
      throw InputError(
          "{}: no array for the model's input '{}'; it holds [{}], so name each array "
          "after its input",
          path.string(), name, join(names));
    }
    inputs[name] = convert_input(array.mapped(), model.types.at(name).dtype,
                                 fmt::format("{}: the array '{}'", path.string(), name));
  }
  for (const auto& [name, array] : arrays) {
    log_warning(fmt::format("{}: the array '{}' is not used, since the model has no such input",
                            path.string(), name));
  }
  return inputs;
}

// Only wring's own earlier output may be replaced, and not while it is being read.
void require_replaceable(const fs::path& output, const InputWatch& inputs) {
  std::error_code absent;
  if (!output.has_filename() || fs::is_directory(output, absent)) {
    throw InputError("{}: this is a folder; name a file", output.string());
  }
  for (const fs::path& input : inputs.named_files()) {
    if (!fs::equivalent(input, output, absent)) continue;
    throw InputError("{}: the outputs would overwrite this input; name another file",
                     input.string());
  }
  require_absent_or_own(output);
}

fs::path resolved(const fs::path& path) {
  std::error_code hidden;
  const fs::path real = fs::weakly_canonical(fs::absolute(path), hidden);
  return hidden ? path : real;
}

// Absent unless `path` is that of a Hugging Face folder's weights, or the model is a language model
// and `path` is no file of Paddle's.
std::optional<fs::path> name_model_folder(const ModelFile& input, const fs::path& path) {
  const fs::path& weights = hugging_face_format().usual_file;
  if (path.filename() == weights) return path.has_parent_path() ? path.parent_path() : ".";
  if (path.extension() == weights.extension()) {
    throw InputError("{}: weights need their config beside them; name a folder", path.string());
  }
  const bool is_language_model = input.format->read_language_model != nullptr;
  if (is_language_model && path.extension() != ".pdmodel") return path;
  return std::nullopt;
}

// A name that is neither a folder's nor a program's is a prefix, unless `params` is given too.
ModelFile name_output(const ModelFile& input, fs::path path, const fs::path& params) {
  if (path.empty()) throw InputError("the output's name is empty; name a file or a folder");
  for (const FileFormat* format : {&onnx_format(), &gguf_format()}) {
    if (!format->is_model_in_folder(path)) continue;
    if (params.empty()) return {format, path};
    throw InputError("{}: such a file holds its own weights; leave --output-params out",
                     path.string());
  }
  if (const std::optional<fs::path> folder = name_model_folder(input, path)) {
    if (params.empty()) return {&hugging_face_format(), *folder};
    throw InputError("{}: such a folder holds its own weights; leave --output-params out",
                     folder->string());
  }
  if (path.extension() == ".json" || path.extension() == ".pdiparams") {
    throw InputError("{}: name a .pdmodel file, which Paddle 3 loads too", path.string());
  }
  if (std::error_code absent; !path.has_filename() || fs::is_directory(path, absent)) {
    path /= paddle_format().usual_file;
  } else if (params.empty() && path.extension() != ".pdmodel" && path.filename() != "__model__") {
    path += ".pdmodel";
  }
  if (!params.empty() && resolved(path) == resolved(params)) {
    throw InputError("{}: the program has this name too; change --output-params", path.string());
  }
  return {&paddle_format(), path, params.empty() ? paddle_format().usual_params(path) : params};
}

void make_folder_of(const fs::path& file) {
  std::error_code failure;
  fs::create_directories(fs::absolute(file).parent_path(), failure);
  if (failure)
    throw InputError("{}: cannot make its folder ({})", file.string(), failure.message());
}

// What an earlier model left, and this one does not replace, would be read as part of it.
Paths write_model_folder(const ModelFile& input, const ModelFile& folder, const InputWatch& files) {
  Model model = load_model(input);
  const std::vector<std::string>& kept = find_target(folder.format->usual_target).packing.types;
  warn_of_lost_forms(model, input, kept, /*keeps_rounding=*/true);
  unpack_to_floats(model, kept);
  std::vector<std::string> names;
  in_context(input.path.string(), [&] { names = folder.format->files_in_folder(model, {input}); });
  for (const std::string& name : names) require_replaceable(folder.path / name, files);
  make_folder_of(folder.path / names.front());
  Paths written = folder.format->save(model, folder, {input});
  for (const std::string& name : names) {
    if (std::ranges::count(written, folder.path / name) == 0) fs::remove(folder.path / name);
  }
  return written;
}

Paths write_converted(const ModelFile& input, const ModelFile& file, const InputWatch& files) {
  require_replaceable(file.path, files);
  if (!file.params.empty()) require_replaceable(file.params, files);
  Model model = load_model(input, InputSizes::kFreeIfSure);
  const FileFormat& format = *file.format;
  require_source_for(format, input);
  const Target& target = find_target(format.usual_target);
  // ONNX's kernels for packed weights round their inputs, and converting loses nothing.
  const auto kept =
      target.takes_packed_weights() ? target.packing.types : std::vector<std::string>();
  warn_of_lost_forms(model, input, kept, /*keeps_rounding=*/false);
  unpack_to_floats(model, kept);
  remove_activation_rounding(model);
  if (format.external_data != nullptr && weight_bytes(model) > kMostInlineModelBytes) {
    require_replaceable(format.external_data(file.path), files);
  }
  prepare_for(format, model);
  if (format.require_form != nullptr) {
    in_context(input.path.string(), [&] { format.require_form(model, {input}); });
  }
  make_folder_of(file.path);
  if (!file.params.empty()) make_folder_of(file.params);
  return format.save(model, file, {input});
}

}  // namespace

void predict(const ModelFile& file, const fs::path& input_path, const fs::path& output_path,
             const std::string& device, int threads) {
  InputWatch files;
  files.watch(model_files(file));
  files.watch({input_path});
  require_replaceable(output_path, files);
  set_cpu_threads(threads);
  Model model = load_model(file);
  const NamedTensors inputs = read_inputs(model, input_path);
  const auto is_fit = [&](const InputSpec& input) {
    return fits(inputs.at(input.name).shape(), input);
  };
  if (!std::ranges::all_of(input_specs(model), is_fit)) model = load_model(file, InputSizes::kFree);
  const DeviceChoice choice = choose_device({.device = device}, 0);
  const Executor executor(model, choice.device());
  Tensors outputs;
  try {
    outputs = executor.run(inputs);
  } catch (const InputError& error) {
    throw InputError("{}: {}; check the arrays against `wring inspect {}`", input_path.string(),
                     error.what(), file.path.string());
  }
  choice.explain();

  NamedTensors arrays;
  for (size_t i = 0; i < outputs.size(); ++i) arrays[model.graph.outputs[i]] = outputs[i];
  files.require_unchanged();
  write_npz(output_path, arrays);
  mark_as_own(output_path);
}

void convert(const ModelFile& input, const fs::path& output, const fs::path& output_params) {
  const ModelFile file = name_output(input, output, output_params);
  InputWatch files;
  files.watch(model_files(input));
  const Paths written = file.format->files_in_folder != nullptr
                            ? write_model_folder(input, file, files)
                            : write_converted(input, file, files);
  for (const fs::path& path : written) mark_as_own(path);
  files.require_unchanged();
  for (const fs::path& path : written) print_output(path.string() + "\n");
}

}  // namespace wring
