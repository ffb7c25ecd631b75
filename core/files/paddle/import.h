#pragma once

#include <string_view>

#include "core/files/paddle/program.h"
#include "core/graph/graph.h"

// From Paddle's programs to the one graph. Faults are InputErrors, without the file's name.
namespace wring::paddle {

// Whether a program's file is Paddle 3's JSON, and the program that such a file holds. Its
// operators' types begin with "pd_op.", and their operands are put in the older format's slots.
bool is_pir(std::string_view bytes);
Program parse_pir(std::string_view bytes);

// Parameters keep their names. A node is named after the variable that it writes.
Model import_program(Program program, const NamedTensors& parameters);

// Makes the inputs' heights, widths and lengths dynamic. Returns whether any was fixed.
bool free_input_sizes(Program& program);

}  // namespace wring::paddle
