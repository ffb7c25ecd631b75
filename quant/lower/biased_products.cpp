#include "quant/lower/biased_products.h"

#include <algorithm>

#include "quant/lower/dynamic.h"
#include "quant/lower/rewriting.h"

namespace wring {
namespace {

// A narrower layer's Add costs little more than the node that hides its scale.
constexpr int64_t kFewestBiasedColumns = 128;

// What the DequantizeLinear that makes `tensor` reads, if its grid is constant, float32 and of that
// type.
std::optional<Integers> integers_behind(const std::string& tensor, DType type,
                                        const GraphIndex& index) {
  const Node* node = index.producer(tensor);
  if (node == nullptr || node->op != "DequantizeLinear" || !node->domain.empty()) return {};
  const Tensor* scale = index.constant(node->input(1));
  const Tensor* zero_point = index.constant(node->input(2));
  if (scale == nullptr || zero_point == nullptr || scale->dtype() != DType::kFloat32 ||
      zero_point->dtype() != type || node->integer("block_size", 0) != 0) {
    return std::nullopt;
  }
  const bool is_by_column = type == DType::kInt8 && node->integer("axis", 1) == 1;
  if (scale->rank() > (is_by_column ? 1 : 0)) return std::nullopt;
  return Integers{node->input(0), node->input(1), node->input(2)};
}

bool has_wide_bias(const Node& product, const Tensor* codes, const GraphIndex& index) {
  const Node* add = index.sole_consumer(product.outputs[0]);
  if (codes == nullptr || codes->rank() != 2 || codes->dim(1) < kFewestBiasedColumns ||
      add == nullptr || add->op != "Add") {
    return false;
  }
  return std::ranges::any_of(add->inputs, [&](const std::string& input) {
    const Tensor* bias = index.constant(input);
    return bias != nullptr && bias->shape() == Shape{codes->dim(1)};
  });
}

}  // namespace

void fuse_product_biases(Model& model) {
  rewrite_nodes(model, [](Node& node, const GraphIndex& before, Writer& writer) {
    if (node.op != "MatMul" || !node.domain.empty()) return;
    std::optional<Integers> data = integers_behind(node.input(0), DType::kUInt8, before);
    const std::optional<Integers> weights = integers_behind(node.input(1), DType::kInt8, before);
    if (!data || !weights || !has_wide_bias(node, before.constant(weights->codes), before)) return;
    // The pattern needs the Mul of the two scales, which the runtime would fold if both were
    // constants. It folds no DequantizeLinear.
    const std::string one = writer.constant(node.name + "/one", Tensor::scalar<uint8_t>(1));
    data->scale = writer.node("DequantizeLinear", {one, data->scale},
                              writer.fresh(node.name + "/input_scale"));
    write_integer_product(node, *data, *weights, "", writer);
  });
}

}  // namespace wring
