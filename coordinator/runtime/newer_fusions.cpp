#include "coordinator/runtime/newer_fusions.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/files/fused_domain.h"
#include "core/graph/packed/bit_rows.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/lower/rewriting.h"

namespace wring {
namespace {

// The constants behind a DequantizeLinear of [inputs, outputs].
struct QuantizedMatrix {
  Tensor codes;
  Tensor scale;
  Tensor zero_point;  // may be undefined
  int64_t block;      // 0 for a scale for each output

  int bits() const { return is_four_bits(codes.dtype()) ? 4 : 8; }
};

std::optional<QuantizedMatrix> find_unfused_matrix(const Node& layer, const GraphIndex& index) {
  const Node* source = index.producer(layer.input(1));
  if (!is_fusable_product(layer) || transposes_operand(layer) || source == nullptr ||
      source->op != "DequantizeLinear" || index.sole_consumer(layer.inputs[1]) == nullptr ||
      comes_from_quantizer(layer.inputs[0], index)) {
    return std::nullopt;
  }
  const auto own = [&](size_t input) {
    const std::string& name = source->input(input);
    const Tensor* values = index.constant(name);
    return values != nullptr && index.sole_consumer(name) != nullptr ? *values : Tensor();
  };
  const QuantizedMatrix matrix{own(0), own(1), own(2), source->integer("block_size", 0)};
  if (!matrix.codes.defined() || !matrix.scale.defined() ||
      matrix.zero_point.defined() == source->input(2).empty() || matrix.codes.rank() != 2) {
    return std::nullopt;
  }
  const DType type = matrix.codes.dtype();
  const bool has_integers = type == DType::kInt8 || type == DType::kUInt8 || type == DType::kInt4 ||
                            type == DType::kUInt4;
  const int64_t axis = normalize_axis(source->integer("axis", 1), 2);
  const bool has_scales = matrix.block == 0
                              ? axis == 1 && matrix.scale.rank() == 1
                              : axis == 0 && BlockSizes().allowed.contains(matrix.block);
  return has_integers && has_scales ? std::optional(matrix) : std::nullopt;
}

void write_fused_product(Node& layer, const QuantizedMatrix& matrix, Writer& writer) {
  const int64_t inputs = matrix.codes.dim(0);
  const int64_t outputs = matrix.codes.dim(1);
  const int64_t block = matrix.block != 0 ? matrix.block : kUsualFusedBlock;
  const int64_t blocks = divide_up(inputs, block);
  const auto by_output = [](const Tensor& x) { return row_major(swap_axes(x, 0, 1)); };
  const auto packed = [&](const Tensor& codes) {
    const auto lowest = static_cast<double>(range_of(matrix.codes.dtype()).lowest);
    return pack_bit_rows(by_output(cast(cast(codes, DType::kFloat32) + -lowest, DType::kUInt8)),
                         matrix.bits());
  };
  const Tensor filler = full({blocks * block - inputs, outputs}, 0, matrix.codes.dtype());
  const Tensor codes = packed(concatenate({matrix.codes, filler}, 0));
  const Shape grids{blocks, outputs};

  const std::string bias = layer.input(2);
  layer.inputs = {
      layer.inputs[0],
      writer.constant(layer.name + "/codes", reshape(codes, {outputs, blocks, -1})),
      writer.constant(layer.name + "/scales", by_output(broadcast_to(matrix.scale, grids)))};
  if (matrix.zero_point.defined() || range_of(matrix.codes.dtype()).lowest == 0) {
    const Tensor zero = matrix.zero_point.defined() ? matrix.zero_point : Tensor::scalar(0.0F);
    layer.inputs.push_back(
        writer.constant(layer.name + "/zeros", packed(broadcast_to(zero, grids))));
  }
  constexpr int64_t kDefaultAccuracyLevel = 4;
  layer.op = "MatMulNBits";
  layer.domain = kFusedDomain;
  layer.attributes = {{"K", inputs},
                      {"N", outputs},
                      {"bits", int64_t{matrix.bits()}},
                      {"block_size", block},
                      {"accuracy_level", kDefaultAccuracyLevel}};
  if (bias.empty()) return;
  const std::string output = std::exchange(layer.outputs[0], writer.fresh(layer.name + "/product"));
  writer.node("Add", {layer.outputs[0], bias}, output);
}

}  // namespace

int64_t fuse_as_newer_releases(Model& model) {
  int64_t fused = 0;
  rewrite_nodes(model, [&](Node& node, const GraphIndex& before, Writer& writer) {
    const std::optional<QuantizedMatrix> matrix = find_unfused_matrix(node, before);
    if (!matrix) return;
    write_fused_product(node, *matrix, writer);
    ++fused;
  });
  return fused;
}

}  // namespace wring
