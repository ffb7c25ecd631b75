// ONNX Runtime's MultiHeadAttention. What its inputs mean depends on their ranks, which may be
// known only as it runs, so it has a kernel where the other fused operators have definitions.
#include "core/runtime/operators/attention.h"

#include <array>
#include <cmath>
#include <limits>

#include "core/base/error.h"
#include "core/runtime/registry.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Whether each query may see each key, as [rows, 1, queries or 1, keys].
Tensor visible_keys(const Tensor& mask, int64_t rows, int64_t queries, int64_t keys) {
  if (mask.shape() == Shape{rows}) {
    return map(MapOp::kLess, iota(keys), reshape(cast(mask, DType::kInt64), {rows, 1, 1, 1}));
  }
  if (mask.shape() != Shape{rows, keys} && mask.shape() != Shape{rows, queries, keys}) {
    throw InputError("the mask has shape {}, but must be [{}], [{}, {}] or [{}, {}, {}]",
                     to_string(mask.shape()), rows, rows, keys, rows, queries, keys);
  }
  return map(MapOp::kLess, full({}, 0, mask.dtype()),
             reshape(mask, {rows, 1, mask.rank() == 2 ? 1 : queries, keys}));
}

class MultiHeadAttention {
 public:
  explicit MultiHeadAttention(NodeReader& node)
      : heads_(node.require<int64_t>("num_heads")),
        scale_(node.get("scale", 0.0F)),
        masked_score_(node.get("mask_filter_value", -10000.0F)),
        is_causal_(node.flag("unidirectional", false)) {
    if (heads_ < 1) node.refuse("num_heads", "must be at least 1");
    if (!node.has_input(attention::kKey) || !node.has_input(attention::kValue)) {
      throw InputError("queries, keys and values packed in one input are not supported");
    }
    for (size_t input = attention::kPastValue + 1; input < node.node().inputs.size(); ++input) {
      if (node.has_input(input)) throw InputError("a cache in a shared buffer is not supported");
    }
    if (node.wants_output(3)) throw InputError("the output of scores is not supported");
  }

  Tensors operator()(Tensors& inputs) const {
    using namespace attention;
    const auto [query, key, value] = split_heads(inputs);
    const Tensor keys = after_past(optional_input(inputs, kPastKey), key);
    const Tensor values = after_past(optional_input(inputs, kPastValue), value);
    const double scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<double>(query.dim(3)));
    // A mask's value overflows the 16-bit types.
    Tensor scores =
        matmul(cast(query, DType::kFloat32) * scale, swap_axes(cast(keys, DType::kFloat32), 2, 3));
    if (const Tensor bias = optional_input(inputs, kScoreBias); bias.defined()) {
      const Tensor addend = broadcast_to(cast(bias, DType::kFloat32), scores.shape());
      scores = std::move(scores) + addend;
    }
    scores = masked(std::move(scores), optional_input(inputs, kMask), keys.dim(2) - key.dim(2));
    const Tensor mixed = matmul(cast(softmax(scores, 3), values.dtype()), values);
    return {reshape(swap_axes(mixed, 1, 2), {query.dim(0), query.dim(2), heads_ * values.dim(3)}),
            keys, values};
  }

 private:
  // Queries, keys and values, each with its bias, as [rows, heads, positions, features].
  std::array<Tensor, 3> split_heads(const Tensors& inputs) const {
    const Tensor bias = optional_input(inputs, attention::kBias);
    std::array<Tensor, 3> parts;
    int64_t start = 0;
    for (size_t part = 0; part < parts.size(); ++part) {
      Tensor x = inputs[part];
      // Keys and values that come by head are from a cache, and have had their bias.
      if (part > 0 && x.rank() == 4 && x.dim(1) == heads_) {
        parts[part] = x;
        continue;
      }
      if (x.rank() != 3 || x.dim(2) % heads_ != 0) {
        throw InputError("input {} must be [rows, positions, features], for {} heads", part,
                         heads_);
      }
      if (bias.defined()) x = x + slice(bias, 0, start, x.dim(2));
      start += x.dim(2);
      parts[part] = swap_axes(reshape(x, {x.dim(0), x.dim(1), heads_, x.dim(2) / heads_}), 1, 2);
    }
    return parts;
  }

  static Tensor after_past(const Tensor& past, const Tensor& x) {
    return past.defined() ? concatenate({past, x}, 2) : x;
  }

  Tensor masked(Tensor scores, const Tensor& mask, int64_t past) const {
    const int64_t queries = scores.dim(2);
    const int64_t keys = scores.dim(3);
    if (!mask.defined() && (!is_causal_ || queries == 1)) return scores;
    Tensor addend = Tensor::scalar(0.0F);
    if (mask.defined()) {
      addend = map(MapOp::kSelect, visible_keys(mask, scores.dim(0), queries, keys), addend,
                   Tensor::scalar(masked_score_));
    }
    if (is_causal_ && queries > 1) {
      const Tensor own = unsqueeze(iota(queries) + Tensor::scalar(past), 1);
      addend = map(MapOp::kSelect, map(MapOp::kLess, own, iota(keys)),
                   Tensor::scalar(std::numeric_limits<float>::lowest()), addend);
    }
    return std::move(scores) + addend;
  }

  int64_t heads_;
  float scale_;  // 0 for the usual one
  float masked_score_;
  bool is_causal_;
};

}  // namespace

OperatorTable attention_operators() {
  return {{attention::kOp, [](NodeReader& node) { return MultiHeadAttention(node); }}};
}

}  // namespace wring
