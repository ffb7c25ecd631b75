#include <algorithm>
#include <array>
#include <utility>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/files/onnx/proto.h"

namespace wring {
namespace {

using onnx::TensorProto;

constexpr std::array<std::pair<TensorProto::DataType, DType>, 17> kTypes{{
    {TensorProto::FLOAT, DType::kFloat32},
    {TensorProto::DOUBLE, DType::kFloat64},
    {TensorProto::FLOAT16, DType::kFloat16},
    {TensorProto::BFLOAT16, DType::kBFloat16},
    {TensorProto::INT64, DType::kInt64},
    {TensorProto::INT32, DType::kInt32},
    {TensorProto::INT16, DType::kInt16},
    {TensorProto::INT8, DType::kInt8},
    {TensorProto::INT4, DType::kInt4},
    {TensorProto::UINT64, DType::kUInt64},
    {TensorProto::UINT32, DType::kUInt32},
    {TensorProto::UINT16, DType::kUInt16},
    {TensorProto::UINT8, DType::kUInt8},
    {TensorProto::UINT4, DType::kUInt4},
    {TensorProto::BOOL, DType::kBool},
    {TensorProto::FLOAT8E4M3FN, DType::kFloat8},
    {TensorProto::FLOAT4E2M1, DType::kFloat4},
}};

}  // namespace

std::optional<DType> find_dtype(int64_t onnx_code) {
  for (const auto& [code, dtype] : kTypes) {
    if (code == onnx_code) return dtype;
  }
  return std::nullopt;
}

DType dtype_from_onnx(int64_t code) {
  if (const std::optional<DType> dtype = find_dtype(code)) return *dtype;
  const bool has_name = std::in_range<int>(code) && TensorProto::DataType_IsValid(int(code));
  throw InputError("the type {} is not supported; use bool, or a standard float or integer type",
                   has_name ? std::string(TensorProto::DataType_Name(code)) : std::to_string(code));
}

int64_t dtype_to_onnx(DType dtype) {
  return std::ranges::find(kTypes, dtype, &decltype(kTypes)::value_type::second)->first;
}

}  // namespace wring
