// Operators that round onto a grid of integer codes, and back.
#include "core/runtime/operators/quantization.h"

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/fused_domain.h"
#include "core/files/onnx.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/graph/packed/activation_rounding.h"
#include "core/graph/packed/bit_rows.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/pieces.h"
#include "core/graph/quantizer.h"
#include "core/graph/row_rounding.h"
#include "core/runtime/registry.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Which elements share a scale and zero point: all, a slice along `axis`, or a block along it.
struct Granularity {
  int64_t axis;
  int64_t block_size = 0;

  // A scale or zero point as float32 that broadcasts to `x`; zero if it is absent.
  Tensor spread(const Tensor& parameter, const Tensor& x) const {
    return parameter.defined() ? spread_over(x, parameter, axis, block_size) : Tensor::scalar(0.0F);
  }
};

Granularity read_granularity(NodeReader& node) {
  const Granularity granularity{node.get<int64_t>("axis", 1), node.get<int64_t>("block_size", 0)};
  if (granularity.block_size < 0) node.refuse("block_size", "is negative");
  return granularity;
}

std::optional<DType> read_type(NodeReader& node, const std::string& attribute) {
  const auto code = node.get<int64_t>(attribute, 0);
  return code == 0 ? std::nullopt : std::optional(dtype_from_onnx(code));
}

Tensor quantize(Tensor x, Tensor scale, Tensor zero_point, DType code_type) {
  return cast(map(MapOp::kQuantize, cast(std::move(x), DType::kFloat32), std::move(scale),
                  std::move(zero_point), bounds_of(range_of(code_type))),
              code_type);
}

Kernel build_quantize_linear(NodeReader& node) {
  const Granularity granularity = read_granularity(node);
  const DType default_type = read_type(node, "output_dtype").value_or(DType::kUInt8);
  const std::optional<DType> precision = read_type(node, "precision");
  const bool saturates = node.flag("saturate", true);
  return [=](Tensors& inputs) {
    Tensor x = std::move(inputs[0]);
    const Tensor zero_point = optional_input(inputs, 2);
    Tensor scale = granularity.spread(inputs[1], x);
    Tensor zero = granularity.spread(zero_point, x);
    const DType quotient_type = precision.value_or(inputs[1].dtype());
    if (is_floating(quotient_type) && quotient_type != DType::kFloat32) {
      x = cast(std::move(x), quotient_type) / cast(std::move(scale), quotient_type);
      scale = Tensor::scalar(1.0F);
    }
    const DType type = zero_point.defined() ? zero_point.dtype() : default_type;
    if (is_small_float(type)) {
      return single(narrowed(cast(std::move(x), DType::kFloat32) / scale + zero, type, saturates));
    }
    return single(quantize(std::move(x), std::move(scale), std::move(zero), type));
  };
}

Tensor dequantize(Tensor codes, Grids grids) {
  return map(MapOp::kDequantize, std::move(codes), std::move(grids.scale),
             std::move(grids.zero_point));
}

Kernel build_dequantize_linear(NodeReader& node) {
  const Granularity granularity = read_granularity(node);
  const std::optional<DType> output_type = read_type(node, "output_dtype");
  return [=](Tensors& inputs) {
    const DType dtype = output_type.value_or(inputs[1].dtype());
    const Grids grids{inputs[1], optional_input(inputs, 2)};
    if (granularity.block_size > 0 && !is_tracked(grids.scale)) {
      return single(over_grids(inputs[0], grids, granularity.axis, granularity.block_size, dtype,
                               dequantize));
    }
    Tensor x = cast(std::move(inputs[0]), DType::kFloat32);
    Grids spread{granularity.spread(grids.scale, x), granularity.spread(grids.zero_point, x)};
    return single(cast(dequantize(std::move(x), std::move(spread)), dtype));
  };
}

// The scale, and the zero point as float32, that DynamicQuantizeLinear gives `x`.
std::pair<Tensor, Tensor> dynamic_grid(const Tensor& x) {
  const float lowest = std::min(reduce(ReduceOp::kMin, x, all_axes(x)).item<float>(), 0.0F);
  const float highest = std::max(reduce(ReduceOp::kMax, x, all_axes(x)).item<float>(), 0.0F);
  const Tensor scale = Tensor::scalar(highest == lowest ? 1.0F : (highest - lowest) / 255.0F);
  return {scale, cast(quantize(Tensor::scalar(-lowest), scale, Tensor::scalar(0.0F), DType::kUInt8),
                      DType::kFloat32)};
}

Kernel build_dynamic_quantize_linear(NodeReader& /*node*/) {
  return [](Tensors& inputs) {
    const auto [scale, zero] = dynamic_grid(inputs[0]);
    return Tensors{quantize(std::move(inputs[0]), scale, zero, DType::kUInt8), scale,
                   cast(zero, DType::kUInt8)};
  };
}

Kernel build_quantizer(NodeReader& node) {
  const Granularity granularity{node.get<int64_t>("axis", 0), node.get<int64_t>("block_size", 0)};
  // These concern only writing.
  node.flag("weight_only", false);
  node.flag("unfused", false);
  const NumberFormat format =
      format_of({.codes = {node.require<int64_t>("lowest"), node.require<int64_t>("highest")},
                 .axis = granularity.axis,
                 .format = node.get<std::string>("format", "")});
  const bool is_dynamic =
      static_cast<Ranging>(node.get<int64_t>("ranging", 0)) == Ranging::kDynamic;
  return [=](Tensors& inputs) {
    const DType dtype = inputs[0].dtype();
    Tensor x = cast(std::move(inputs[0]), DType::kFloat32);
    auto [scale, zero] =
        is_dynamic ? dynamic_grid(x)
                   : std::pair(granularity.spread(inputs[1], x), granularity.spread(inputs[2], x));
    return single(cast(format.round(std::move(x), {std::move(scale), std::move(zero)}), dtype));
  };
}

Kernel build_row_rounding(NodeReader& node) {
  for (const auto& [name, value] : node.node().attributes) {
    std::visit([&]<typename T>(const T&) { node.find<T>(name); }, value);
  }
  return [table = row_rounding_of(node.node())](Tensors& inputs) {
    const Tensor rows = cast(detach(inputs[0]), DType::kFloat32);
    const Tensor rounded = cast(table.format.round(rows, table.grids(rows)), inputs[0].dtype());
    return single(with_gradient(rounded, inputs, single));  // straight through
  };
}

Kernel build_unpack(NodeReader& node) {
  return [&format = find_packed_format(node.require<std::string>("format"))](Tensors& inputs) {
    return single(format.decode(inputs[0]));
  };
}

Kernel build_round_activations(NodeReader& node) {
  for (const char* name : {"element", "scaling", "group"}) node.find<int64_t>(name);
  node.find<float>("scale");
  return [rounding = activation_rounding_of(node.node())](Tensors& inputs) {
    return single(cast(rounding.round(cast(inputs[0], DType::kFloat32)), inputs[0].dtype()));
  };
}

// Gives the elements and their blocks' scales, from the values and the tensor's scale.
Kernel build_nvfp4_quantize(NodeReader& node) {
  const auto axis = node.get<int64_t>("axis", -1);
  if (node.get("block_size", kNvfp4Block) != kNvfp4Block) node.refuse("block_size", "must be 16");
  if (read_type(node, "scale_type").value_or(DType::kFloat8) != DType::kFloat8) {
    node.refuse("scale_type", "must be FLOAT8E4M3FN");
  }
  return [axis](Tensors& inputs) {
    const Tensor scale = reshape(cast(inputs[1], DType::kFloat32), {});
    const auto [elements, scales] = nvfp4_codes(cast(inputs[0], DType::kFloat32) / scale, axis);
    return Tensors{cast(elements, DType::kFloat4), cast(scales, DType::kFloat8)};
  };
}

// Of a matrix, whose rows are looked up, and have blocks. As bytes, its codes are unsigned and
// packed, and their zero point is the middle one unless it is given.
Kernel build_gather_blocks(NodeReader& node) {
  const auto bits = static_cast<int>(node.get<int64_t>("bits", 4));
  const auto block = node.get<int64_t>("block_size", 128);
  if (bits != 2 && bits != 4 && bits != 8) node.refuse("bits", "must be 2, 4 or 8");
  if (block < 1) node.refuse("block_size", "must be positive");
  if (node.get<int64_t>("gather_axis", 0) != 0) node.refuse("gather_axis", "must be 0");
  if (std::abs(node.get<int64_t>("quantize_axis", 1)) != 1)
    node.refuse("quantize_axis", "must be 1");
  return [=](Tensors& inputs) {
    const Tensor& table = inputs[0];
    if (table.rank() != 2) throw InputError("the table must be a matrix");
    const bool is_packed = table.dtype() == DType::kUInt8;
    const int64_t columns = is_packed ? table.dim(1) * 8 / bits : table.dim(1);
    const auto rows_of = [&, wanted = reshape(inputs[1], {-1})](const Tensor& all) {
      return to_device(take(reshape(all, {table.dim(0), -1}), wanted, 0), host());
    };
    const auto codes_of = [&](const Tensor& all, int64_t count) {
      const Tensor rows = rows_of(all);
      if (is_packed && rows.dim(1) * 8 < count * bits) throw InputError("zero points are missing");
      return cast(is_packed ? unpack_bit_rows(rows, bits, count) : rows, DType::kFloat32);
    };
    const Tensor codes = codes_of(table, columns);
    const Tensor zeros = optional_input(inputs, 3).defined()
                             ? codes_of(inputs[3], divide_up(columns, block))
                             : Tensor::scalar<float>(is_packed ? 1 << (bits - 1) : 0);
    const Tensor values = dequantize(codes, {spread_over(codes, rows_of(inputs[2]), 1, block),
                                             spread_over(codes, zeros, 1, block)});
    Shape shape = inputs[1].shape();
    shape.push_back(columns);
    return single(reshape(to_device(cast(values, inputs[2].dtype()), table.device()), shape));
  };
}

}  // namespace

Tensor narrowed(Tensor x, DType dtype, bool saturates) {
  if (dtype != DType::kFloat8 || saturates) return cast(std::move(x), dtype);
  constexpr float kHalfwayBeyondLargest = 464;
  x = cast(std::move(x), DType::kFloat32);
  const Tensor is_beyond =
      map(MapOp::kLess, Tensor::scalar(kHalfwayBeyondLargest), map(MapOp::kAbs, x));
  return cast(map(MapOp::kSelect, is_beyond, Tensor::scalar(NAN), x), dtype);
}

Tensor round_dynamically(const Tensor& x) {
  auto [scale, zero] = dynamic_grid(x);
  return map(MapOp::kFakeQuantize, x, std::move(scale), std::move(zero),
             bounds_of(range_of(DType::kUInt8)));
}

OperatorTable quantization_operators() {
  return {
      {"DequantizeLinear", build_dequantize_linear},
      {"DynamicQuantizeLinear", build_dynamic_quantize_linear},
      {"QuantizeLinear", build_quantize_linear},
      {kQuantizerOp, build_quantizer},
      {kRowRoundingOp, build_row_rounding},
      {kUnpackOp, build_unpack},
      {kRoundActivationsOp, build_round_activations},
      {kNvfp4QuantizeOp, build_nvfp4_quantize},
      {"GatherBlockQuantized", build_gather_blocks},
  };
}

}  // namespace wring
