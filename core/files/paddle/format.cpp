#include <algorithm>

#include "core/base/context.h"
#include "core/base/mapped_file.h"
#include "core/files/file_format.h"
#include "core/files/paddle/import.h"
#include "core/files/paddle/save.h"

namespace wring {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOlderProgram = "__model__";

bool is_file(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent);
}

bool is_folder(const fs::path& path) {
  std::error_code absent;
  return fs::is_directory(path, absent);
}

fs::path with_extension(fs::path path, const char* extension) {
  return path.replace_extension(extension);
}

// Paddle 1's users also named the pair `model` and `params`.
bool is_named_as_program(const fs::path& file) {
  if (file.filename() == "model") {
    return is_file(file.parent_path() / "params") || is_file(file.parent_path() / "__params__");
  }
  return file.extension() == ".pdmodel" || file.extension() == ".json" ||
         file.filename() == kOlderProgram;
}

// Where Paddle 3 has saved both forms of a program, they share their parameters. A folder is taken
// for a prefix only beside parameters, since a JSON file of its name may be anything.
fs::path program_of_prefix(const fs::path& prefix) {
  if (is_folder(prefix) && !is_file(prefix.string() + ".pdiparams")) return {};
  for (const char* extension : {".pdmodel", ".json"}) {
    if (fs::path file = prefix.string() + extension; is_file(file)) return file;
  }
  return {};
}

// A folder holds other JSON files too: a program has the usual name, or parameters beside it.
bool is_program_in_folder(const fs::path& file) {
  if (file.extension() != ".json") return is_named_as_program(file);
  return (file.stem() == "inference" || file.stem() == kOlderProgram ||
          is_file(with_extension(file, ".pdiparams"))) &&
         !is_file(with_extension(file, ".pdmodel"));
}

// The program's folder, if no file holds them all.
fs::path parameters_beside(const fs::path& program) {
  const fs::path folder = program.parent_path();
  fs::path usual = with_extension(program, ".pdiparams");
  if (program.has_extension() && (program.stem() != kOlderProgram || is_file(usual))) return usual;
  for (const char* name : {"__params__", "params"}) {
    if (is_file(folder / name)) return folder / name;
  }
  return (folder.empty() ? "." : folder) / "";
}

paddle::Program read_program(const fs::path& path) {
  const MappedFile file(path);
  paddle::Program program;
  in_context(path.string(), [&] {
    program = paddle::is_pir(file.bytes()) ? paddle::parse_pir(file.bytes())
                                           : paddle::parse_program(file.bytes());
  });
  return program;
}

// The variables that each file holds.
using ParameterFiles = std::map<fs::path, std::vector<const paddle::Variable*>>;

ParameterFiles parameter_files(const ModelFile& model, const paddle::Program& program) {
  const bool is_one_file = model.params.has_filename() && !is_folder(model.params);
  ParameterFiles files;
  for (const paddle::Variable* variable : paddle::parameters_of(program)) {
    const fs::path name = fs::path(variable->name).lexically_normal();
    if (!is_one_file && (name.is_absolute() || name.empty() || *name.begin() == "..")) {
      throw InputError("{}: the variable '{}' names no file inside {}; export the model again",
                       model.path.string(), variable->name, model.params.string());
    }
    files[is_one_file ? model.params : model.params / name].push_back(variable);
  }
  return files;
}

// Whether some node needs sizes that only the inputs' declarations would settle.
bool depends_on_sizes(const Model& model) {
  bool depends = false;
  for_each_node(model.graph, [&](const Node& node) {
    if (node.op != "Flatten" && node.op != "Reshape" && node.op != "MatMul") return;
    const std::optional<Shape> shape = known_shape(model, node.inputs[0]);
    depends = depends || !shape ||
              std::ranges::count(*shape, -1) > (shape->empty() || shape->front() >= 0 ? 0 : 1);
  });
  return depends;
}

Model import_at(InputSizes sizes, paddle::Program program, const NamedTensors& parameters) {
  if (sizes == InputSizes::kFree) paddle::free_input_sizes(program);
  if (sizes != InputSizes::kFreeIfSure)
    return paddle::import_program(std::move(program), parameters);
  Model declared = paddle::import_program(program, parameters);
  if (!paddle::free_input_sizes(program)) return declared;
  try {
    Model freed = paddle::import_program(std::move(program), parameters);
    const bool is_same = freed.graph.nodes.size() == declared.graph.nodes.size();
    return is_same && !depends_on_sizes(freed) ? freed : declared;
  } catch (const InputError&) {  // some operator cannot be translated without the sizes
    return declared;
  }
}

Model load_paddle(const ModelFile& source, InputSizes sizes) {
  paddle::Program program = read_program(source.path);
  NamedTensors parameters;
  for (const auto& [path, variables] : parameter_files(source, program)) {
    if (!is_file(path)) {
      throw InputError(
          "{}: there is no such file for the variable '{}' of {}; name the parameters' file with "
          "`params` in a recipe, or --params",
          path.string(), variables[0]->name, source.path.filename().string());
    }
    const auto file = std::make_shared<const MappedFile>(path);
    in_context(path.string(),
               [&] { parameters.merge(paddle::parse_parameters(file->bytes(), file, variables)); });
  }
  Model model;
  in_context(source.path.string(),
             [&] { model = import_at(sizes, std::move(program), parameters); });
  return model;
}

std::optional<ModelFile> locate_paddle(const fs::path& path, const fs::path& params) {
  ModelFile model{&paddle_format(), path, params};
  if (path.extension() == ".pdiparams" && params.empty()) {
    model.path = program_of_prefix(with_extension(path, ""));
    model.params = path;
    if (model.path.empty()) model.path = with_extension(path, ".pdmodel");
  } else if (const fs::path program = program_of_prefix(path); !is_file(path) && !program.empty()) {
    model.path = program;
  } else if (is_folder(path) || path.extension() == ".onnx") {
    return std::nullopt;
  } else if (path.extension() == ".pdparams") {
    throw InputError(
        "{}: this is a checkpoint, which has weights but no graph; save an inference model with "
        "paddle.jit.save",
        path.string());
  }
  if (!is_named_as_program(model.path) && model.params.empty()) return std::nullopt;
  if (model.params.empty()) model.params = parameters_beside(model.path);
  return model;
}

std::vector<fs::path> paddle_files(const ModelFile& file) {
  const paddle::Program program = read_program(file.path);
  std::vector<fs::path> files{file.path};
  for (const auto& [path, variables] : parameter_files(file, program)) files.push_back(path);
  return files;
}

}  // namespace

const FileFormat& paddle_format() {
  static const FileFormat kFormat{
      .name = "paddle",
      .title = "Paddle's",
      .locate = locate_paddle,
      .is_model_in_folder = is_program_in_folder,
      .load = load_paddle,
      .files = paddle_files,
      .may_free_input_sizes = true,
      .usual_file = "inference.pdmodel",
      .usual_target = "paddle",
      .usual_params = usual_params_path,
      .needs_plain_graph = true,  // its CPU kernels compute in neither half precision
      .ignores_zero_points = true,
      .require_form =
          [](const Model& model, const WriteOptions& options) {
            require_paddle_form(model, options.weight_form);
          },
      .save =
          [](const Model& model, const ModelFile& file, const WriteOptions& options) {
            save_paddle(model, file, options.weight_form);
            return std::vector{file.path, file.params};
          }};
  return kFormat;
}

}  // namespace wring
