#include "core/runtime/fusion.h"

#include <algorithm>

#include "core/graph/layer.h"
#include "core/graph/quantizer.h"
#include "core/runtime/operators/products.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

const Tensor* float_constant(const Match& match, const std::string& name) {
  const Tensor* value = match.index().constant(name);
  return value != nullptr && value->dtype() == DType::kFloat32 ? value : nullptr;
}

// Gelu, SiLU or HardSwish, spelled out in several nodes.
std::optional<Fusion> fuse_activation(const Match& start) {
  Match match = start;
  const std::optional<ActivationMatch> found = match_activation(match);
  if (!found || match.size() == 1) return std::nullopt;
  return Fusion{&match.root(), {{found->input}}, [activation = found->activation](Tensors& inputs) {
                  return single(map(activation.op, std::move(inputs[0]), activation.scalars));
                }};
}

// A Conv, Gemm or MatMul, and what is added to its result.
struct Product {
  const Node* node;
  std::vector<Source> inputs;
  std::vector<std::string> addends;
};

// The weight and bias of a Conv, if they are constants and nothing has yet been added to its
// result.
std::optional<std::pair<Tensor, Tensor>> conv_constants(const Match& match, const Product& conv) {
  if (conv.node->op != "Conv" || !conv.addends.empty()) return std::nullopt;
  const auto value = [&](const Source& source) {
    return source.constant.defined() ? &source.constant : float_constant(match, source.name);
  };
  const Tensor* weight = value(conv.inputs[1]);
  if (weight == nullptr || weight->rank() < 3) return std::nullopt;
  const Shape channels = {weight->dim(0)};
  if (conv.inputs.size() < 3 ||
      (conv.inputs[2].name.empty() && !conv.inputs[2].constant.defined())) {
    return std::pair(*weight, full(channels, 0, DType::kFloat32));
  }
  const Tensor* bias = value(conv.inputs[2]);
  if (bias == nullptr || bias->shape() != channels) return std::nullopt;
  return std::pair(*weight, *bias);
}

bool fold_batch_norm(const Match& match, const Node& norm, Product& conv) {
  const auto constants = conv_constants(match, conv);
  if (!constants || norm.integer("training_mode", 0) != 0 || norm.outputs.size() != 1) return false;
  const auto& [weight, bias] = *constants;
  Tensors statistics;
  for (size_t i = 1; i <= 4; ++i) {
    const Tensor* value = float_constant(match, norm.input(i));
    if (value == nullptr || value->shape() != bias.shape()) return false;
    statistics.push_back(*value);
  }
  const Tensor gain =
      statistics[0] / map(MapOp::kSqrt, statistics[3] + norm.real("epsilon", 1e-5F));
  conv.inputs = {conv.inputs[0],
                 {.constant = weight * along_axis(gain, 0, weight.rank())},
                 {.constant = (bias - statistics[2]) * gain + statistics[1]}};
  return true;
}

bool fold_channel_bias(const Match& match, const std::string& addend, Product& conv) {
  const Tensor* value = float_constant(match, addend);
  const auto constants = value != nullptr ? conv_constants(match, conv) : std::nullopt;
  if (!constants) return false;
  const auto& [weight, bias] = *constants;
  Shape per_channel(weight.rank(), 1);
  per_channel[1] = bias.size();
  if (value->shape() != per_channel &&
      value->shape() != Shape(per_channel.begin() + 1, per_channel.end())) {
    return false;
  }
  conv.inputs.resize(2);
  conv.inputs.push_back({.constant = bias + reshape(*value, bias.shape())});
  return true;
}

// The product that `node`, which is in the match, is or follows by at most `reach` nodes.
std::optional<Product> trace_product(const Match& match, const Node* node, int reach) {
  if (node == nullptr) return std::nullopt;
  if (node->op == "Conv" || node->op == "Gemm" || node->op == "MatMul") {
    return Product{node, sources(node->inputs)};
  }
  const bool is_add = node->op == "Add" && node->input(0) != node->input(1);
  if (reach == 0 || (!is_add && node->op != "BatchNormalization")) return std::nullopt;
  for (size_t side = 0; side < (is_add ? 2 : 1); ++side) {
    Match grown = match;
    const Node* before = grown.absorb(node->input(side));
    std::optional<Product> product = trace_product(grown, before, reach - 1);
    if (!product) continue;
    if (!is_add) return fold_batch_norm(match, *node, *product) ? product : std::nullopt;
    const std::string& addend = node->input(1 - side);
    if (!fold_channel_bias(match, addend, *product)) product->addends.push_back(addend);
    if (product->addends.size() <= (product->node->op == "MatMul" ? 2 : 1)) return product;
  }
  return std::nullopt;
}

// Runs a product, whose own inputs are followed by the addends. Shapes are known only now, so what
// does not fit the epilogue is applied afterwards.
class FusedProduct {
 public:
  FusedProduct(const Product& product, int64_t opset, std::optional<Activation> activation)
      : node_(*product.node), input_count_(product.inputs.size()), activation_(activation) {
    node_.inputs.resize(input_count_);
    for (size_t i = 0; i < input_count_; ++i) {
      if (product.inputs[i].constant.defined()) node_.inputs[i] = "folded";
    }
    NodeReader reader(node_, opset);
    kernel_ = build_product(reader);
  }

  Tensors operator()(Tensors& inputs) const {
    Tensors addends(std::make_move_iterator(inputs.begin() + input_count_),
                    std::make_move_iterator(inputs.end()));
    inputs.resize(input_count_);
    auto addend = addends.begin();
    Epilogue epilogue;
    if (const std::optional<Shape> least = least_result_shape(inputs[0], inputs[1])) {
      if (addend != addends.end() && node_.op == "MatMul" &&
          addend->shape() == Shape{least->back()}) {
        epilogue.bias = std::move(*addend++);
      }
      if (addend != addends.end() && cannot_enlarge(addend->shape(), *least)) {
        epilogue.residual = std::move(*addend++);
      }
      if (addend == addends.end()) epilogue.activation = activation_;
    }
    const bool activates_after = activation_ && !epilogue.activation;
    Tensor result = kernel_(inputs, std::move(epilogue));
    for (; addend != addends.end(); ++addend) result = std::move(result) + std::move(*addend);
    if (activates_after) result = map(activation_->op, std::move(result), activation_->scalars);
    return single(std::move(result));
  }

 private:
  static bool cannot_enlarge(const Shape& addend, const Shape& least) {
    const auto fits = [](int64_t size, int64_t bound) { return size == 1 || bound > 1; };
    return addend.size() <= least.size() &&
           std::equal(addend.rbegin(), addend.rend(), least.rbegin(), fits);
  }

  // The result's shape, but with a Conv's spatial sizes as they would be without padding. Absent
  // for operands that get no epilogue.
  std::optional<Shape> least_result_shape(const Tensor& a, const Tensor& b) const {
    if (a.dtype() != DType::kFloat32 || a.rank() < 2 || b.rank() < 2) return std::nullopt;
    if (node_.op == "Gemm") {
      return Shape{a.dim(transposes_operand(node_, 0) ? 1 : 0),
                   b.dim(transposes_operand(node_, 1) ? 0 : 1)};
    }
    if (node_.op == "MatMul") {
      Shape shape = broadcast_shapes({a.shape().begin(), a.shape().end() - 2},
                                     {b.shape().begin(), b.shape().end() - 2});
      shape.insert(shape.end(), {a.dim(-2), b.dim(-1)});
      return shape;
    }
    if (a.rank() != b.rank()) return std::nullopt;
    std::vector<int64_t> strides = node_.integers("strides");
    std::vector<int64_t> dilations = node_.integers("dilations");
    strides.resize(a.rank() - 2, 1);
    dilations.resize(a.rank() - 2, 1);
    Shape shape = {a.dim(0), b.dim(0)};
    for (int64_t axis = 2; axis < a.rank(); ++axis) {
      const int64_t room = a.dim(axis) - 1 - (b.dim(axis) - 1) * dilations[axis - 2];
      shape.push_back(room / std::max<int64_t>(strides[axis - 2], 1) + 1);
    }
    return shape;
  }

  Node node_;
  size_t input_count_;
  std::optional<Activation> activation_;
  ProductKernel kernel_;
};

// A product, then a bias, a batch norm, a residual and an activation, each optional.
std::optional<Fusion> fuse_product(const Match& start) {
  Match match = start;
  constexpr int kReach = 3;
  const std::optional<ActivationMatch> found = match_activation(match);
  const Node* last = found ? match.absorb(found->input) : &match.root();
  const std::optional<Product> product = trace_product(match, last, kReach);
  if (!product || product->node == &match.root()) return std::nullopt;
  const auto activation = found ? std::optional(found->activation) : std::nullopt;
  Fusion fusion{product->node, product->inputs,
                FusedProduct(*product, match.model().opset, activation)};
  for (const std::string& addend : product->addends) fusion.inputs.push_back({addend});
  return fusion;
}

// The grid of a QuantizeLinear or DequantizeLinear, if it is constant, float32 and not in blocks.
std::optional<Quantizer> read_grid(const Match& match, const Node& node) {
  const Tensor* scale = float_constant(match, node.input(1));
  const Tensor* zero_point = match.index().constant(node.input(2));
  if (scale == nullptr || zero_point == nullptr || size_of(zero_point->dtype()) > 2 ||
      is_small_float(zero_point->dtype())) {
    return std::nullopt;
  }
  if (node.integer("block_size", 0) != 0 || node.integer("precision", 0) != 0 ||
      (node.op == "DequantizeLinear" && node.integer("output_dtype", 0) != 0)) {
    return std::nullopt;
  }
  return Quantizer{*scale, cast(*zero_point, DType::kFloat32), range_of(zero_point->dtype()),
                   scale->size() == 1 ? 0 : node.integer("axis", 1)};
}

bool is_same_grid(const std::optional<Quantizer>& a, const std::optional<Quantizer>& b) {
  return a && b && a->axis == b->axis && a->codes == b->codes &&
         a->scale.to_vector<float>() == b->scale.to_vector<float>() &&
         a->zero_point.to_vector<float>() == b->zero_point.to_vector<float>();
}

Kernel build_kernel(const Node& node, int64_t opset) {
  NodeReader reader(node, opset);
  return find_operator(node)->build(reader);
}

// A DequantizeLinear that repeats an earlier one.
std::optional<Fusion> fuse_repeated_dequantize(const Match& match) {
  const Node& root = match.root();
  if (root.op != "DequantizeLinear") return std::nullopt;
  for (const auto& [twin, input] : match.index().uses(root.input(0))) {
    if (twin == &root) break;
    if (twin->op == root.op && input == 0 &&
        match.index().scope(twin->outputs[0]) == match.index().scope(root.outputs[0]) &&
        is_same_grid(read_grid(match, *twin), read_grid(match, root))) {
      return Fusion{
          &root, {{twin->outputs[0]}}, build_kernel({.op = "Identity"}, match.model().opset)};
    }
  }
  return std::nullopt;
}

// False unless the bounds of an integer Clip are constant.
bool narrow_codes(const Match& match, const Node& clip, IntegerRange& codes) {
  for (const auto& [input, bound] : {std::pair(1, &codes.lowest), std::pair(2, &codes.highest)}) {
    if (clip.input(input).empty()) continue;
    const Tensor* value = match.index().constant(clip.input(input));
    if (value == nullptr || value->size() != 1) return false;
    *bound = value->item<int64_t>();
  }
  return codes.lowest <= codes.highest;
}

// QuantizeLinear, perhaps a Clip of the codes, and DequantizeLinear on the same grid. The codes may
// have other readers; they are computed only if one of those needs them.
std::optional<Fusion> fuse_fake_quantize(const Match& match) {
  const Node& root = match.root();
  if (root.op != "DequantizeLinear") return std::nullopt;
  const Node* clip = match.producer(root.input(0), "Clip");
  const Node* quantize =
      match.producer((clip != nullptr ? *clip : root).input(0), "QuantizeLinear");
  std::optional<Quantizer> grid = read_grid(match, root);
  if (quantize == nullptr || !is_same_grid(grid, read_grid(match, *quantize)) ||
      (clip != nullptr && !narrow_codes(match, *clip, grid->codes))) {
    return std::nullopt;
  }
  const Node quantizer{.op = kQuantizerOp,
                       .attributes = {{"lowest", grid->codes.lowest},
                                      {"highest", grid->codes.highest},
                                      {"axis", grid->axis}},
                       .domain = kWringDomain};
  return Fusion{quantize,
                {{quantize->input(0)}, {.constant = grid->scale}, {.constant = grid->zero_point}},
                [kernel = build_kernel(quantizer, match.model().opset)](Tensors& inputs) {
                  inputs[0] = cast(std::move(inputs[0]), DType::kFloat32);
                  return kernel(inputs);
                }};
}

// The tensor of which `tensor` is the mean over the last axis, or "".
std::string absorb_row_mean(Match& match, const std::string& tensor) {
  const Node* mean = match.absorb(tensor, "ReduceMean");
  if (mean == nullptr || mean->integer("keepdims", 1) == 0) return "";
  const Tensor* given = match.index().constant(mean->input(1));
  const auto axes = given != nullptr ? given->to_vector<int64_t>() : mean->integers("axes");
  const int64_t last = std::ssize(known_shape(match.model(), mean->input(0)).value_or(Shape())) - 1;
  return axes == Shape{-1} || axes == Shape{last} ? mean->input(0) : "";
}

bool is_square(const Match& match, const Node* node, const std::string& x) {
  return node != nullptr && node->input(0) == x &&
         ((node->op == "Mul" && node->input(1) == x) ||
          (node->op == "Pow" && match.scalar(node->input(1), x) == 2.0));
}

// If `node` is an `op` with a constant vector, notes that and steps back to the node before it.
Source peel_vector(Match& match, const Node*& node, std::string_view op) {
  for (size_t side = 0; side < 2 && node != nullptr && node->op == op; ++side) {
    const std::string& name = node->input(side);
    const Tensor* vector = float_constant(match, name);
    if (vector == nullptr || vector->rank() != 1) continue;
    node = match.absorb(node->input(1 - side));
    return {name};
  }
  return {};
}

Tensors normalize_rows(Tensors& inputs, float epsilon) {
  const Tensor& scale = inputs[1];
  const Tensor& bias = inputs[2];
  const auto fits = [&](const Tensor& vector) {
    return !vector.defined() || vector.size() == inputs[0].dim(-1);
  };
  if (fits(scale) && fits(bias)) return single(layer_norm(inputs[0], scale, bias, epsilon));
  Tensor result = layer_norm(inputs[0], {}, {}, epsilon);
  if (scale.defined()) result = std::move(result) * scale;
  return single(bias.defined() ? std::move(result) + bias : std::move(result));
}

// d / sqrt(mean(d^2) + epsilon) * scale + bias, where d = x - mean(x).
std::optional<Fusion> fuse_layer_norm(const Match& start) {
  Match match = start;
  const Node* divide = &match.root();
  const Source bias = peel_vector(match, divide, "Add");
  const Source scale = peel_vector(match, divide, "Mul");
  if (divide == nullptr || divide->op != "Div") return std::nullopt;
  const Node* root = match.absorb(divide->input(1), "Sqrt");
  const Node* sum = root != nullptr ? match.absorb(root->input(0), "Add") : nullptr;
  const auto variance = sum != nullptr ? match.with_scalar(*sum) : std::nullopt;
  if (!variance) return std::nullopt;
  const std::string& centred = divide->input(0);
  if (!is_square(match, match.absorb(absorb_row_mean(match, variance->tensor)), centred)) {
    return std::nullopt;
  }
  const Node* subtract = match.absorb(centred, "Sub");
  if (subtract == nullptr || absorb_row_mean(match, subtract->input(1)) != subtract->input(0)) {
    return std::nullopt;
  }
  return Fusion{divide,
                {{subtract->input(0)}, scale, bias},
                [epsilon = static_cast<float>(variance->scalar)](Tensors& inputs) {
                  return normalize_rows(inputs, epsilon);
                }};
}

}  // namespace

std::vector<Source> sources(const std::vector<std::string>& names) {
  std::vector<Source> list;
  list.reserve(names.size());
  for (const std::string& name : names) list.push_back({name});
  return list;
}

std::optional<Fusion> fuse(const Match& match) {
  for (const auto rule : {fuse_product, fuse_activation, fuse_layer_norm, fuse_repeated_dequantize,
                          fuse_fake_quantize}) {
    if (std::optional<Fusion> fusion = rule(match)) return fusion;
  }
  return std::nullopt;
}

}  // namespace wring
