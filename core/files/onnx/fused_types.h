#pragma once

#include <onnx/defs/schema.h>

#include <string>

namespace wring {

// For one of ONNX Runtime's fused operators, a schema that only infers types. Null for any other.
const onnx::OpSchema* find_fused_schema(const std::string& op, const std::string& domain);

}  // namespace wring
