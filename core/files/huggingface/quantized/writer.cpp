#include "core/files/huggingface/quantized/writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/huggingface/quantized/schemes.h"
#include "core/graph/packed/bit_rows.h"
#include "core/graph/packed/unpack_node.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::huggingface {
namespace {

using language::LanguageModel;
using language::Part;
using language::Weight;

std::optional<ActivationRounding> unscaled_rounding(const LanguageModel& model,
                                                    const std::string& name) {
  const auto found = model.roundings.find(name);
  if (found == model.roundings.end()) return std::nullopt;
  ActivationRounding rounding = found->second;
  rounding.scale = 1;
  return rounding;
}

// Absent for float weights.
std::optional<LayerScheme> layer_scheme(const LanguageModel& model, const Weight& weight) {
  const auto packed = model.packed.find(weight.name);
  if (packed == model.packed.end()) return std::nullopt;
  if (model.architecture.stores_inputs_first) {
    throw InputError(
        "compressed-tensors quantizes only Linear modules, and a {} model has none; set `format: "
        "gguf` or `format: onnx`",
        model.architecture.family);
  }
  if (!packed->second->scheme.element) {
    throw InputError("'{}' is {}, which compressed-tensors does not have; set `format: gguf`",
                     weight.name, packed->second->name);
  }
  return LayerScheme{WeightScheme::of(packed->second->scheme),
                     unscaled_rounding(model, weight.module())};
}

// The first of the parts that vLLM runs as one layer.
Part fused_with(Part part) {
  if (part == Part::kKey || part == Part::kValue) return Part::kQuery;
  if (language::is_of_expert(part)) return Part::kExpertGate;
  return part == Part::kUp ? Part::kGate : part;
}

// transformers and vLLM have names of their own for a block's experts and its router.
std::string target_of(const Weight& weight) {
  if (weight.part < Part::kRouter) return weight.module();
  return fmt::format(R"(re:.*layers\.{}\.\w+\.{})", weight.block,
                     weight.part == Part::kRouter ? "gate$" : "experts.*");
}

void add_once(std::vector<std::string>& names, const std::string& name) {
  if (names.empty() || names.back() != name) names.push_back(name);
}

DType type_of_scales(const Tensor& scales, DType half) {
  const bool is_exact = cast(scales, half).to_vector<float>() == scales.to_vector<float>();
  return is_exact ? half : DType::kFloat32;
}

TensorToStore stored_number(const std::string& name, float value, DType half) {
  const auto make = [value] { return Tensor::of(std::vector{value}); };
  return {name, {1}, type_of_scales(make(), half), make};
}

// `prefix` ends in `input`, `k` or `v`.
void add_activation_scale(const LanguageModel& model, const std::string& name,
                          const std::string& prefix, DType half,
                          std::vector<TensorToStore>& tensors) {
  const auto found = model.roundings.find(name);
  if (found == model.roundings.end() || !found->second.needs_calibration()) return;
  const float scale = found->second.scale;
  tensors.push_back(found->second.scaling == ActivationRounding::Scaling::kStatic
                        ? stored_number(prefix + "_scale", scale, half)
                        : stored_number(prefix + "_global_scale", 1 / scale, DType::kFloat32));
}

class ModuleWriter {
 public:
  ModuleWriter(PackedMatrix matrix, LayerScheme scheme, std::string module)
      : matrix_(std::move(matrix)),
        scheme_(scheme),
        module_(std::move(module)),
        shape_(matrix_.shape()),
        grid_(scheme.weights.shape_of_scales(shape_)) {}

  TensorToStore codes() const {
    const int bits = scheme_.weights.bits;
    if (scheme_.has_whole_bytes() && !scheme_.weights.is_float) {
      const auto centred = [](const BlockCodes& coded) {
        return cast(coded.codes, DType::kFloat32) + -128;
      };
      return part("weight", shape_, DType::kInt8, centred, &PackedFormat::unpack);
    }
    const DType of_floats = bits == 8 ? DType::kFloat8 : DType::kUInt8;
    const DType word = scheme_.weights.is_float ? of_floats : DType::kInt32;
    const auto size = static_cast<int64_t>(size_of(word));
    return part(
        word == DType::kFloat8 ? "weight" : "weight_packed",
        {shape_[0], divide_up(shape_[1] * bits, 8 * size)}, word,
        [=](const BlockCodes& coded) {
          return reinterpret_rows(pack_bit_rows(coded.codes, bits, size), word);
        },
        &PackedFormat::unpack);
  }

  TensorToStore scales(DType half) const {
    const BlockScheme& scheme = matrix_.format->scheme;
    if (scheme.has_multiples()) {
      return part("weight_scale", grid_, DType::kFloat8, std::mem_fn(&BlockCodes::multiples));
    }
    if (scheme.factor_type == FactorType::kPowerOfTwo) {
      return part("weight_scale", grid_, DType::kUInt8, [](const BlockCodes& coded) {
        return reinterpret_rows(coded.factors, DType::kInt32) / Tensor::scalar<int32_t>(1 << 23);
      });
    }
    const auto of_spans = [span = scheme_.weights.span,
                           block = scheme.block](const BlockCodes& coded) {
      const auto firsts = [](const Tensor& x, int64_t axis, int64_t step) {
        return slice(x, axis, 0, divide_up(x.dim(axis), step), std::min(step, x.dim(axis)));
      };
      return firsts(firsts(coded.factors, 0, span.rows), 1, span.columns / block);
    };
    TensorToStore tensor = part("weight_scale", grid_, half, of_spans);
    if (!matrix_.is_placeholder()) tensor.dtype = type_of_scales(tensor.values(), half);
    return tensor;
  }

  TensorToStore global_scale() const {
    return part("weight_global_scale", {1}, DType::kFloat32, [](const BlockCodes& coded) {
      return Tensor::scalar(1 / coded.factors.values<float>().front());
    });
  }

  // They are packed down the rows.
  TensorToStore zero_points() const {
    const int bits = scheme_.weights.bits;
    return part(
        "weight_zero_point", {divide_up(grid_[0] * bits, 32), grid_[1]}, DType::kInt32,
        [bits](const BlockCodes& coded) {
          const Tensor turned = cast(swap_axes(coded.offset_multiples, 0, 1), DType::kUInt8);
          return swap_axes(reinterpret_rows(pack_bit_rows(turned, bits, 4), DType::kInt32), 0, 1);
        });
  }

  TensorToStore shape() const {
    return {
        module_ + ".weight_shape", {2}, DType::kInt64, [own = shape_] { return Tensor::of(own); }};
  }

 private:
  using Unpack = BlockCodes (PackedFormat::*)(const Tensor&) const;

  TensorToStore part(const char* name, Shape shape, DType dtype,
                     std::function<Tensor(const BlockCodes&)> make,
                     Unpack unpack = &PackedFormat::unpack_scales) const {
    return {module_ + "." + name, std::move(shape), dtype,
            [matrix = matrix_, make = std::move(make), unpack] {
              return make((matrix.format->*unpack)(matrix.bytes));
            }};
  }

  PackedMatrix matrix_;
  LayerScheme scheme_;
  std::string module_;
  Shape shape_;
  Shape grid_;
};

}  // namespace

Json quantization_of(const LanguageModel& model) {
  const auto cache = unscaled_rounding(model, cache_names(model.architecture, 0)[0]);
  if (model.packed.empty() && !cache) return {};
  std::vector<SchemeGroup> groups;
  std::vector<std::string> ignored;
  if (!model.architecture.has(Part::kHead)) ignored.emplace_back("lm_head");
  std::map<std::pair<int64_t, Part>, Weight> firsts;
  for_each_weight(model.architecture, [&](const Weight& weight) {
    if (weight.shape.size() != 2) return;
    const std::optional<LayerScheme> scheme = layer_scheme(model, weight);
    const Weight& first =
        firsts.try_emplace({weight.block, fused_with(weight.part)}, weight).first->second;
    if (scheme != layer_scheme(model, first)) {
      throw InputError(
          "vLLM runs '{}' and '{}' as one layer, but they are quantized differently; make "
          "`overrides` and `exclude` match all of a block's queries, keys and values, its gate and "
          "up, or its experts, or none of them",
          first.module(), weight.module());
    }
    if (!scheme) {
      if (weight.part > Part::kPositions) add_once(ignored, target_of(weight));
      return;
    }
    auto group = std::ranges::find(groups, *scheme, &SchemeGroup::scheme);
    if (group == groups.end()) group = groups.insert(group, {*scheme});
    add_once(group->targets, target_of(weight));
  });
  return write_quantization(groups, ignored, cache);
}

std::vector<TensorToStore> quantized_tensors(const LanguageModel& model, const Weight& weight,
                                             DType half) {
  const LayerScheme scheme = *layer_scheme(model, weight);
  const ModuleWriter writer({model.packed.at(weight.name), model.weights.at(weight.name)}, scheme,
                            weight.module());
  std::vector<TensorToStore> tensors{writer.codes(), writer.scales(half)};
  if (scheme.weights.has_global_scale) tensors.push_back(writer.global_scale());
  if (scheme.weights.has_zero_points) tensors.push_back(writer.zero_points());
  if (tensors.front().dtype == DType::kInt32) tensors.push_back(writer.shape());
  add_activation_scale(model, weight.module(), weight.module() + ".input", half, tensors);
  return tensors;
}

std::vector<TensorToStore> cache_scales(const LanguageModel& model, int64_t block, DType half) {
  std::vector<TensorToStore> tensors;
  for (const std::string& name : cache_names(model.architecture, block)) {
    add_activation_scale(model, name, name, half, tensors);
  }
  return tensors;
}

}  // namespace wring::huggingface
