#include "core/files/paddle/save.h"

#include "core/files/onnx.h"
#include "core/files/output_file.h"
#include "core/files/paddle/import.h"
#include "core/files/paddle/write/builder.h"

namespace wring {
namespace {

// From here on, axes are inputs and not attributes, so definitions meet one form.
constexpr int64_t kOpset = 18;

paddle::writing::Translation translate(Model model, paddle::WeightForm form) {
  infer_types(model);
  raise_opset(model, kOpset);
  return paddle::writing::Builder(model, form).translate();
}

}  // namespace

std::filesystem::path usual_params_path(std::filesystem::path program) {
  return program.has_extension() ? program.replace_extension(".pdiparams")
                                 : program.replace_filename("__params__");
}

void save_paddle(const Model& model, const ModelFile& file, paddle::WeightForm form) {
  const paddle::writing::Translation result = translate(model, form);
  OutputFile params(file.params);
  OutputFile program(file.path);
  paddle::write_parameters(params.stream(), result.parameters);
  params.close();
  program.stream() << paddle::serialize_program(result.program);
  program.close();
  params.commit();
  program.commit();
}

// A run's figures come from reading its file back.
void require_paddle_form(const Model& model, paddle::WeightForm form) {
  paddle::writing::Translation result = translate(model, form);
  paddle::import_program(std::move(result.program), result.parameters);
}

}  // namespace wring
