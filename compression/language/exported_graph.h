#pragma once

#include <string>

#include "core/graph/graph.h"

namespace wring {

// Makes a language model that was exported to ONNX fit to be packed: it computes in float32, and a
// head that is a copy of the table reads the table. Throws InputError, beginning with `where`, if
// its main graph has no such head and table. A graph that wring built stays as it is.
void prepare_exported_graph(Model& model, const std::string& where);

}  // namespace wring
