#pragma once

#include <map>
#include <string>

#include "core/graph/graph.h"

namespace wring {

using NameMap = std::map<std::string, std::string>;

// `model`, computing in float32, with its batch norms and dropouts set for inference.
Model as_teacher(Model model);

// Takes the input away, and computes it as `value` in every element. If its shape is not fixed, it
// takes that of the first other input with the same fixed sizes. Throws InputError.
void make_input_constant(Model& teacher, const std::string& input, double value);

// Gives `student` an input of any shape, with the element type of the teacher's `input`, and
// returns its name. Throws InputError if there is no such input.
std::string add_input_for(Model& student, const Model& teacher, const std::string& prefix,
                          const std::string& input);

// Appends the teacher's nodes and constants to `student`, whose inputs and outputs stay as they
// are, and returns the new name of each of the teacher's tensors. Names gain `prefix`, and a number
// if they are taken even so. The result has the higher of the two opsets.
//
// Each input of the teacher reads the student's that `inputs` gives for it, or else the one of its
// own name, or else the only one. A Cast is added where their types differ. Throws InputError if
// there is no such input.
NameMap merge_teacher(Model& student, Model teacher, const std::string& prefix,
                      const NameMap& inputs = {});

// `student`, as it was before any merge, with the values that its constants have in `merged`.
Model without_teachers(Model student, const Model& merged);

}  // namespace wring
