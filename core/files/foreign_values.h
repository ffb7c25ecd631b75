#pragma once

#include <map>
#include <string>

#include "core/graph/graph.h"

// Values that no TensorType describes: strings, 8-bit floats, sequences, maps and optionals. An
// ONNX model may have them as outputs. Model::types then holds a placeholder, and the file's header
// the declared type, which saving restores.
namespace wring {

// From a value's name to a word for its type: "string", "sequence".
using ForeignValues = std::map<std::string, std::string>;

ForeignValues foreign_outputs(const Model& model);

// Those, and all others of the main graph that inference finds.
ForeignValues foreign_values(const Model& model);

}  // namespace wring
