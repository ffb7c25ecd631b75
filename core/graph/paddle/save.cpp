#include "core/graph/paddle/save.h"

#include <cerrno>
#include <cstring>
#include <fstream>

#include "core/base/error.h"
#include "core/graph/onnx.h"
#include "core/graph/paddle/import.h"
#include "core/graph/paddle/write/builder.h"

namespace wring {
namespace {

// From here on, axes are inputs and not attributes, so definitions meet one form.
constexpr int64_t kOpset = 18;

paddle::writing::Translation translate(Model model) {
  infer_types(model);
  raise_opset(model, kOpset);
  return paddle::writing::Builder(model).translate();
}

void write_file(const std::filesystem::path& path,
                const std::function<void(std::ostream&)>& write) {
  std::ofstream file(path, std::ios::binary);
  write(file);
  file.close();
  if (!file) throw Error("{}: cannot write the file ({})", path.string(), std::strerror(errno));
}

}  // namespace

std::filesystem::path usual_params_path(std::filesystem::path program) {
  return program.has_extension() ? program.replace_extension(".pdiparams")
                                 : program.replace_filename("__params__");
}

void save_paddle(const Model& model, const ModelFile& file) {
  const paddle::writing::Translation result = translate(model);
  write_file(file.params,
             [&](std::ostream& out) { paddle::write_parameters(out, result.parameters); });
  write_file(file.path,
             [&](std::ostream& out) { out << paddle::serialize_program(result.program); });
}

// A run's figures come from reading its file back.
void require_paddle_form(const Model& model) {
  paddle::writing::Translation result = translate(model);
  paddle::import_program(std::move(result.program), result.parameters);
}

}  // namespace wring
