#include <algorithm>
#include <map>
#include <utility>

#include "core/files/fused_domain.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/layer.h"
#include "core/graph/packed/bit_rows.h"
#include "core/graph/packed/packing.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kOpsetWithBlocks = 21;
constexpr int64_t kInputsInBytes = 4;  // MatMulNBits' `accuracy_level` for its fast kernels

// Whether it computes just what MatMulNBits would.
bool is_plain_product(const Node& node, const PackedMatrix& matrix, const GraphIndex& index) {
  if (node.op == "MatMul") return true;
  const Tensor* bias = index.constant(node.input(2));
  return !transposes_operand(node, 0) && node.real("alpha", 1) == 1 && node.real("beta", 1) == 1 &&
         (node.input(2).empty() || (bias != nullptr && bias->shape() == Shape{matrix.shape()[0]}));
}

class PackedLowering {
 public:
  PackedLowering(Model& model, bool fuses)
      : model_(model),
        original_(model.graph),
        index_(original_),
        names_(original_),
        fuses_(fuses) {}

  void lower() && {
    model_.graph.nodes.clear();
    for (const Node& node : original_.nodes) {
      const bool is_layer = node.op == "Gather" || is_product(node);
      const auto matrix = is_layer ? packed_weights(node, index_) : std::nullopt;
      if (!matrix) {
        if (!is_unpacking(node) && !reads_packed(node)) model_.graph.nodes.push_back(node);
      } else if (node.op == "Gather") {
        write_lookup(node, *matrix);
      } else {
        write_product(node, *matrix);
      }
    }
    remove_unused(model_);
  }

 private:
  // The constants of one matrix, or the tensors that stand for them.
  struct Parts {
    std::string codes;
    std::string scales;
    std::string zero_points;  // or ""
  };

  bool reads_packed(const Node& node) const {
    const Node* source = index_.producer(node.input(0));
    return turns_matrix(node) && source != nullptr && is_unpacking(*source) &&
           index_.constant(source->input(0)) != nullptr;
  }

  Node& add(const std::string& stem, const std::string& op, std::vector<std::string> inputs) {
    while (inputs.back().empty()) inputs.pop_back();
    const std::string name = names_.make(stem + "/" + op);
    return model_.graph.nodes.emplace_back(name, op, std::move(inputs), std::vector{name});
  }

  std::string constant(const std::string& name, Tensor values) {
    const bool is_placeholder = values.strides().back() == 0;
    if (!is_placeholder) spill_.move_out({&(values = row_major(values))});
    values.freeze();
    return model_.graph.constants.emplace(names_.make(name), values).first->first;
  }

  // Fused operators take unsigned codes, packed into bytes; DequantizeLinear takes numbers.
  Parts store(const std::string& name, const PackedMatrix& matrix, bool is_fused) {
    const BlockScheme& scheme = matrix.format->scheme;
    const int bits = scheme.code_bits();
    const int64_t rows = matrix.bytes.dim(0);
    // One row of zeros is enough to show what a placeholder's parts are like.
    const BlockCodes coded = matrix.format->unpack(
        matrix.is_placeholder() ? slice(matrix.bytes, 0, 0, 1) : matrix.bytes);
    const auto keep = [&](const char* part, const Tensor& values) {
      Shape shape = values.shape();
      shape.front() = rows;
      const Tensor zeros = broadcast_to(full({}, 0, values.dtype()), shape);
      return constant(name + part, matrix.is_placeholder() ? zeros : values);
    };
    const auto as_stored = [&](const Tensor& codes) {
      if (is_fused) return pack_bit_rows(cast(codes, DType::kUInt8), bits);
      return cast(cast(codes, DType::kFloat32) + scheme.levels.front(), *scheme.element);
    };

    const Tensor codes = as_stored(coded.codes);
    const Shape by_block{codes.dim(0), coded.factors.dim(1), -1};
    Parts parts{keep("/codes", is_fused ? reshape(codes, by_block) : codes)};
    const Tensor halves = cast(coded.factors, DType::kFloat16);
    if (halves.to_vector<float>() == coded.factors.to_vector<float>()) {
      Node& widening = add(name, "Cast", {keep("/scales", halves)});
      widening.attributes["to"] = dtype_to_onnx(DType::kFloat32);
      parts.scales = widening.name;
    } else {
      parts.scales = keep("/scales", coded.factors);
    }
    if (scheme.has_zero_points)
      parts.zero_points = keep("/zeros", as_stored(coded.offset_multiples));
    return parts;
  }

  const Parts& fused_parts(const Node& layer, const PackedMatrix& matrix) {
    const std::string name = weight_constant(layer, index_);
    if (!fused_.contains(name)) fused_[name] = store(name, matrix, true);
    return fused_.at(name);
  }

  // Float32 [outputs, columns].
  const std::string& dequantized(const Node& layer, const PackedMatrix& matrix) {
    const std::string name = weight_constant(layer, index_);
    if (!dequantized_.contains(name)) {
      const auto [codes, scales, zero_points] = store(name, matrix, false);
      Node& node = add(name, "DequantizeLinear", {codes, scales, zero_points});
      node.attributes = {{"axis", int64_t{1}}, {"block_size", matrix.format->scheme.block}};
      dequantized_[name] = node.name;
    }
    return dequantized_.at(name);
  }

  void write_fused(const Node& layer, const std::string& op, std::vector<std::string> inputs,
                   const std::string& output, const BlockScheme& scheme) {
    while (inputs.back().empty()) inputs.pop_back();
    model_.graph.nodes.push_back(
        {.name = layer.name,
         .op = op,
         .inputs = std::move(inputs),
         .outputs = {output},
         .attributes = {{"bits", int64_t{scheme.code_bits()}}, {"block_size", scheme.block}},
         .domain = kFusedDomain});
  }

  void write_lookup(Node layer, const PackedMatrix& matrix) {
    const std::string& output = index_.sole_consumer(layer.outputs[0])->outputs[0];
    model_.types.erase(layer.outputs[0]);
    if (!fuses_) {
      layer.inputs[0] = dequantized(layer, matrix);
      layer.outputs = {output};
      model_.graph.nodes.push_back(std::move(layer));
      return;
    }
    const auto [codes, scales, zero_points] = fused_parts(layer, matrix);
    const std::string shape =
        constant(codes + "/shape", Tensor::of(Shape{matrix.bytes.dim(0), -1}));
    const std::string table = add(codes, "Reshape", {codes, shape}).name;
    write_fused(layer, "GatherBlockQuantized", {table, layer.inputs[1], scales, zero_points},
                output, matrix.format->scheme);
  }

  void write_product(Node layer, const PackedMatrix& matrix) {
    if (!fuses_ || !is_plain_product(layer, matrix, index_)) {
      const std::string& weights = layer.inputs[1] = dequantized(layer, matrix);
      if (layer.op == "MatMul") layer.inputs[1] = add(weights, "Transpose", {weights}).name;
      model_.graph.nodes.push_back(std::move(layer));
      return;
    }
    const auto [codes, scales, zero_points] = fused_parts(layer, matrix);
    write_fused(layer, "MatMulNBits",
                {layer.inputs[0], codes, scales, zero_points, "", layer.input(2)}, layer.outputs[0],
                matrix.format->scheme);
    model_.graph.nodes.back().attributes.insert(
        {{"N", matrix.shape()[0]}, {"K", matrix.shape()[1]}, {"accuracy_level", kInputsInBytes}});
  }

  Model& model_;
  const Graph original_;
  const GraphIndex index_;
  NameMaker names_;
  bool fuses_;
  Spill spill_;
  // By packed constant.
  std::map<std::string, Parts> fused_;
  std::map<std::string, std::string> dequantized_;
};

}  // namespace

void lower_packed_weights(Model& model, bool fuses) {
  if (packed_constants(model.graph).empty()) return;
  const GraphIndex index(model.graph);
  const auto stays_unfused = [&](const Node& node) {
    const auto matrix = is_product(node) ? packed_weights(node, index) : std::nullopt;
    return matrix && !is_plain_product(node, *matrix, index);
  };
  if (!fuses || std::ranges::any_of(model.graph.nodes, stays_unfused)) {
    raise_opset(model, kOpsetWithBlocks);
  }
  PackedLowering(model, fuses).lower();
}

}  // namespace wring
