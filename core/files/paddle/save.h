#pragma once

#include "core/files/model_file.h"
#include "core/files/paddle/weight_form.h"

namespace wring {

// Where Paddle's users, and locate_model, look for a program's parameters.
std::filesystem::path usual_params_path(std::filesystem::path program);

// Writes a program for Paddle 2.6 and later, and its parameters. The model holds only ONNX's own
// operators, and whatever they take as a setting, such as axes, is a constant. Equal models give
// equal bytes. Throws one InputError that names every node that Paddle cannot express.
void save_paddle(const Model& model, const ModelFile& file, paddle::WeightForm form = {});

// Throws as save_paddle would, or if the result could not be read back. Writes nothing.
void require_paddle_form(const Model& model, paddle::WeightForm form = {});

}  // namespace wring
