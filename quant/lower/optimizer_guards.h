#pragma once

#include "core/graph/graph.h"

namespace wring {

// Rewrites the parts of a QDQ model that ONNX Runtime's optimizer would leave float or unfused, or
// turn into something that it cannot load. No value changes.
void guard_against_optimizer(Model& model);

}  // namespace wring
