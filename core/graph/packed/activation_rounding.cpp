#include "core/graph/packed/activation_rounding.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numbers>
#include <utility>

#include "core/base/error.h"
#include "core/graph/edit.h"
#include "core/graph/number_formats/small_floats.h"
#include "core/graph/quantizer.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using enum ActivationRounding::Scaling;

// MXFP4's: the power of two below a magnitude, or the next one from 1.75 times that, over 4.
Tensor power_of_two_scales(const Tensor& magnitudes) {
  const Tensor exponents = map(MapOp::kAffine, map(MapOp::kLog, cast(magnitudes, DType::kFloat64)),
                               {1 / std::numbers::ln2, 1e-12 - std::log2(1.75) - 1});
  return cast(map(MapOp::kPow, Tensor::scalar(2.0), map(MapOp::kFloor, exponents)),
              DType::kFloat32);
}

Tensor round_groups(const Tensor& x, const ActivationRounding& rounding) {
  const int64_t group = rounding.group > 0 ? rounding.group : x.dim(-1);
  if (const int64_t rest = x.dim(-1) % group; rest != 0 && x.dim(-1) > group) {
    const int64_t whole = x.dim(-1) - rest;
    return concatenate({round_groups(slice(x, -1, 0, whole), rounding),
                        round_groups(slice(x, -1, whole, rest), rounding)},
                       -1);
  }
  const Tensor groups = reshape(x, {-1, std::min(group, x.dim(-1))});
  const Tensor magnitudes = reduce(ReduceOp::kAbsMax, groups, {1});
  const auto [lowest, highest] = range_of(rounding.element);
  const Tensor scales =
      map(MapOp::kMax,
          rounding.scaling == kPowerOfTwo
              ? power_of_two_scales(magnitudes)
              : magnitudes / Tensor::scalar(static_cast<float>(highest - lowest) / 2),
          Tensor::scalar(std::numeric_limits<float>::min()));
  return reshape(nearest_of(rounding.element, groups / scales) * scales, x.shape());
}

Tensor round_values(const Tensor& x, const ActivationRounding& rounding) {
  if (!rounding.needs_calibration()) return round_groups(x, rounding);
  const Tensor scale = Tensor::scalar(rounding.scale);
  if (rounding.scaling == kTwoLevels) return find_number_format(kNvfp4).round(x, {scale});
  return nearest_of(rounding.element, x / scale) * scale;
}

}  // namespace

float ActivationRounding::largest() const {
  return static_cast<float>(scaling == kTwoLevels ? find_number_format(kNvfp4).codes.highest
                                                  : range_of(element).highest);
}

std::string ActivationRounding::description() const {
  if (scaling == kTwoLevels) return kNvfp4;
  if (scaling == kPowerOfTwo) return "mxfp4";
  const std::string type = element == DType::kFloat8 ? kFp8 : name_of(element);
  if (scaling == kStatic) return "static " + type;
  return group == 0 ? type + " by token" : fmt::format("{} in groups of {}", type, group);
}

Tensor ActivationRounding::round(const Tensor& x) const {
  if (x.size() == 0) return x;
  return with_gradient(round_values(detach(x), *this), {x},
                       [](const Tensor& gradient) { return Tensors{gradient}; });
}

bool rounds_activations(const Node& node) {
  return node.op == kRoundActivationsOp && node.domain == kWringDomain;
}

Node activation_rounding_node(const std::string& input, const std::string& output,
                              const ActivationRounding& rounding) {
  return {.name = output,
          .op = kRoundActivationsOp,
          .inputs = {input},
          .outputs = {output},
          .attributes = {{"element", static_cast<int64_t>(rounding.element)},
                         {"scaling", static_cast<int64_t>(rounding.scaling)},
                         {"group", rounding.group},
                         {"scale", rounding.scale}},
          .domain = kWringDomain};
}

ActivationRounding activation_rounding_of(const Node& node) {
  const ActivationRounding rounding{
      static_cast<DType>(node.integer("element", 0)),
      static_cast<ActivationRounding::Scaling>(node.integer("scaling", 0)),
      node.integer("group", 0), node.real("scale", 1)};
  if (rounding.element == DType::kInt8 || is_small_float(rounding.element)) return rounding;
  throw InputError("node '{}' rounds to no type that wring knows", node.name);
}

void remove_activation_rounding(Model& model) {
  std::unordered_map<std::string, std::string> bypassed;
  for (const Node& node : model.graph.nodes) {
    if (rounds_activations(node)) bypassed[node.outputs[0]] = node.inputs[0];
  }
  if (bypassed.empty()) return;
  redirect_inputs(model.graph, bypassed);
  remove_unused(model);
}

}  // namespace wring
