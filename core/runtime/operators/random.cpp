// Random operators. A node draws the same numbers on every run, so that no result depends on which
// rank runs which batch.
#include "core/base/random.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/runtime/registry.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Draws float32 values of a shape.
using Distribution = std::function<Tensor(const Shape&, Device&)>;

uint64_t key_of(const std::string& text) {
  uint64_t key = 0;
  for (const unsigned char letter : text) key = random_bits(key, letter);
  return key;
}

// The `seed` attribute, or else the node's name.
uint64_t read_seed(NodeReader& node) {
  const auto seed = node.find<float>("seed");
  return key_of(seed ? fmt::to_string(*seed) : node.node().name);
}

std::optional<DType> read_dtype(NodeReader& node) {
  const auto code = node.find<int64_t>("dtype");
  return code ? std::optional(dtype_from_onnx(*code)) : std::nullopt;
}

Distribution read_uniform(NodeReader& node) {
  const uint64_t seed = read_seed(node);
  const double low = node.get<float>("low", 0);
  const double high = node.get<float>("high", 1);
  return [=](const Shape& shape, Device& device) {
    return map(MapOp::kAffine, random_uniform(shape, seed, device), {high - low, low});
  };
}

// By the Box-Muller transform.
Distribution read_normal(NodeReader& node) {
  const uint64_t seed = read_seed(node);
  const MapScalars spread = {node.get<float>("scale", 1), node.get<float>("mean", 0)};
  return [=](const Shape& shape, Device& device) {
    Tensor above_zero = map(MapOp::kAffine, random_uniform(shape, seed, device), {-1, 1});
    Tensor radius = map(MapOp::kSqrt, map(MapOp::kLog, std::move(above_zero)) * -2.0);
    Tensor angle = random_uniform(shape, seed + 1, device) * (2 * std::numbers::pi);
    return map(MapOp::kAffine, std::move(radius) * map(MapOp::kCos, std::move(angle)), spread);
  };
}

template <Distribution (*read_distribution)(NodeReader&)>
Kernel build_shaped(NodeReader& node) {
  const Distribution sample = read_distribution(node);
  const auto shape = node.require<Shape>("shape");
  const DType dtype = read_dtype(node).value_or(DType::kFloat32);
  return [=](Tensors& /*inputs*/) { return single(cast(sample(shape, host()), dtype)); };
}

template <Distribution (*read_distribution)(NodeReader&)>
Kernel build_like(NodeReader& node) {
  const Distribution sample = read_distribution(node);
  const std::optional<DType> dtype = read_dtype(node);
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    return single(cast(sample(x.shape(), x.device()), dtype.value_or(x.dtype())));
  };
}

Kernel build_bernoulli(NodeReader& node) {
  const uint64_t seed = read_seed(node);
  const std::optional<DType> dtype = read_dtype(node);
  return [=](Tensors& inputs) {
    const Tensor& chance = inputs[0];
    Tensor drawn = map(MapOp::kLess, random_uniform(chance.shape(), seed, chance.device()),
                       cast(chance, DType::kFloat32));
    return single(cast(std::move(drawn), dtype.value_or(chance.dtype())));
  };
}

Kernel build_multinomial(NodeReader& node) {
  const uint64_t seed = read_seed(node);
  const auto draws = node.get<int64_t>("sample_size", 1);
  const DType dtype = read_dtype(node).value_or(DType::kInt32);
  return [=](Tensors& inputs) {
    const Tensor logits = cast(inputs[0], DType::kFloat64);
    if (logits.rank() != 2 || logits.dim(1) == 0) throw InputError("expected [batch, classes]");
    const Shape shape = {logits.dim(0), draws};
    const auto chances = random_uniform(shape, seed).to_vector<double>();
    auto weights =
        map(MapOp::kExp, logits - reduce(ReduceOp::kMax, logits, {1})).to_vector<double>();
    std::vector<int64_t> classes;
    for (auto row = weights.begin(); row != weights.end(); row += logits.dim(1)) {
      const auto last = std::partial_sum(row, row + logits.dim(1), row) - 1;
      for (int64_t draw = 0; draw < draws; ++draw) {
        classes.push_back(std::upper_bound(row, last, chances[classes.size()] * *last) - row);
      }
    }
    return single(cast(Tensor::of(shape, classes), dtype));
  };
}

// NumPy's legacy stream, which ONNX's reference uses for a Dropout with a seed.
Tensor twister_uniform(const Shape& shape, uint32_t seed) {
  std::mt19937 twister(seed);
  Tensor result = Tensor::empty(shape, DType::kFloat64);
  for (double& value : result.mutable_values<double>()) {
    const uint64_t high = twister() >> 5U;
    value = static_cast<double>((high << 26U) | (twister() >> 6U)) * 0x1p-53;
  }
  return result;
}

Kernel build_dropout(NodeReader& node) {
  const auto seed = node.find<int64_t>("seed");
  const uint64_t key = key_of(node.node().name);
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const Tensor training = optional_input(inputs, 2);
    if (!training.defined() || !training.item<bool>()) {
      return Tensors{x, broadcast_to(Tensor::scalar(true), x.shape())};
    }
    const Tensor given = optional_input(inputs, 1);
    const float ratio = given.defined() ? given.item<float>() : 0.5F;
    if (ratio < 0 || ratio >= 1) throw InputError("the ratio must be in [0, 1), got {}", ratio);
    const Tensor draws =
        seed ? twister_uniform(x.shape(), *seed) : random_uniform(x.shape(), key, x.device());
    const Tensor kept = map(MapOp::kLessEqual, full({}, ratio, draws.dtype()), draws);
    return Tensors{x * cast(kept, x.dtype()) * (1 / (1.0 - ratio)), kept};
  };
}

}  // namespace

OperatorTable random_operators() {
  constexpr bool kRandom = true;
  return {
      {"Bernoulli", build_bernoulli, kRandom},
      {"Dropout", build_dropout, kRandom},
      {"Multinomial", build_multinomial, kRandom},
      {"RandomNormal", build_shaped<read_normal>, kRandom},
      {"RandomNormalLike", build_like<read_normal>, kRandom},
      {"RandomUniform", build_shaped<read_uniform>, kRandom},
      {"RandomUniformLike", build_like<read_uniform>, kRandom},
  };
}

}  // namespace wring
