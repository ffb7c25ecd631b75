#include "core/files/huggingface/quantized/schemes.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/graph/number_formats/small_floats.h"

namespace wring::huggingface {
namespace {

using Scaling = ActivationRounding::Scaling;
constexpr int64_t kAll = FactorSpan::kAll;
constexpr int64_t kMxGroup = 32;

bool has_float_elements(const Config& keys) {
  const std::string type = keys.text("type", "int");
  if (type != "int" && type != "float") keys.refuse("type", "has only int and float");
  const int64_t bits = keys.count("num_bits", 8, 2, 8);
  if (type == "float" && bits != 4 && bits != 8)
    keys.refuse("num_bits", "has floats of 4 and 8 bits");
  return type == "float";
}

std::string read_strategy(const Config& keys) {
  const int64_t group = keys.count("group_size", 0, -1);
  return keys.text("strategy", group > 0 ? "group" : group < 0 ? "channel" : "tensor");
}

FactorSpan read_span(const Config& keys) {
  const std::string strategy = read_strategy(keys);
  if (strategy == "tensor") return {kAll, kAll};
  if (strategy == "channel") return {1, kAll};
  if (strategy == "group" || strategy == "tensor_group") return {1, keys.count("group_size")};
  if (strategy != "block") keys.refuse("strategy", "has no such scales for weights");
  const std::vector<float> sizes = keys.positives("block_structure", 2);
  const auto whole = [](float size) { return std::llround(std::clamp(size, 1.0F, 0x1p24F)); };
  return {whole(sizes[0]), whole(sizes[1])};
}

WeightScheme read_weights(const Config& keys) {
  return {has_float_elements(keys), static_cast<int>(keys.count("num_bits", 8)),
          !keys.flag("symmetric", true), read_span(keys), read_strategy(keys) == "tensor_group"};
}

ActivationRounding read_activations(const Config& keys) {
  const bool is_float = has_float_elements(keys);
  const bool is_narrow = keys.count("num_bits", 8) < 8;
  if (!keys.flag("symmetric", true)) keys.refuse("symmetric", "has no zero points for activations");
  if (is_narrow && !is_float) keys.refuse("num_bits", "has integer activations of only 8 bits");
  const DType element = is_narrow ? DType::kFloat4 : is_float ? DType::kFloat8 : DType::kInt8;
  const std::string strategy = read_strategy(keys);
  const int64_t group = keys.count("group_size", 0, -1);
  const bool is_dynamic = keys["dynamic"] == true;
  const bool is_mx = keys["scale_dtype"] == "torch.uint8";
  if (is_narrow && strategy == "tensor_group" && group == kNvfp4Block) {
    return {element, Scaling::kTwoLevels, group};
  }
  if (is_narrow && is_dynamic && group == kMxGroup) return {element, Scaling::kPowerOfTwo, group};
  if (!is_narrow && !is_mx && strategy == "tensor" && !is_dynamic)
    return {element, Scaling::kStatic};
  if (!is_narrow && !is_mx && is_dynamic && (strategy == "token" || strategy == "group")) {
    return {element, Scaling::kDynamic, std::max<int64_t>(group, 0)};
  }
  keys.refuse("strategy", "has no such scales for activations");
}

// Rotations that are folded into the weights leave nothing to compute.
void refuse_transforms_at_run_time(const Config& keys) {
  for (const Json& group : member(keys["transform_config"], "config_groups")) {
    for (const Json& use : member(group, "apply")) {
      const Json& place = member(use, "location");
      if (place == "weight_input" || place == "weight_output") continue;
      keys.refuse("transform_config", "does not rotate activations");
    }
  }
}

Json describe_numbers(bool is_float, int bits, const char* strategy) {
  return {{"type", is_float ? "float" : "int"},
          {"num_bits", bits},
          {"strategy", strategy},
          {"symmetric", true},
          {"dynamic", false}};
}

// Of either kind of 4-bit float.
void describe_scales(Json& keys, int64_t group) {
  keys["group_size"] = group;
  if (keys["type"] != "float" || keys["num_bits"] != 4) return;
  keys["scale_dtype"] = group == kMxGroup ? "torch.uint8" : "torch.float8_e4m3fn";
  if (group != kMxGroup) keys["strategy"] = "tensor_group";
}

Json describe_weights(const WeightScheme& scheme) {
  const auto [rows, columns] = scheme.span;
  const char* in_rows = columns == kAll ? "channel" : "group";
  Json keys = describe_numbers(scheme.is_float, scheme.bits,
                               rows == 1      ? in_rows
                               : rows == kAll ? "tensor"
                                              : "block");
  keys["symmetric"] = !scheme.has_zero_points;
  if (keys["strategy"] == "block") keys["block_structure"] = {rows, columns};
  if (keys["strategy"] == "group") describe_scales(keys, columns);
  return keys;
}

Json describe_activations(const ActivationRounding& rounding) {
  const char* dynamic = rounding.group > 0 ? "group" : "token";
  Json keys =
      describe_numbers(is_small_float(rounding.element), is_four_bits(rounding.element) ? 4 : 8,
                       rounding.scaling == Scaling::kStatic ? "tensor" : dynamic);
  keys["dynamic"] = rounding.scaling != Scaling::kStatic;
  if (rounding.scaling == Scaling::kTwoLevels) keys["dynamic"] = "local";
  if (rounding.group > 0) describe_scales(keys, rounding.group);
  return keys;
}

const char* storage_of(const LayerScheme& scheme) {
  const WeightScheme& weights = scheme.weights;
  if (scheme.has_whole_bytes()) return weights.is_float ? "float-quantized" : "int-quantized";
  if (!weights.is_float) return "pack-quantized";
  return weights.has_global_scale ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized";
}

}  // namespace

WeightScheme WeightScheme::of(const BlockScheme& scheme) {
  const bool has_own_scales = !scheme.shared || scheme.has_multiples();
  return {is_small_float(*scheme.element), scheme.code_bits(), scheme.has_zero_points,
          has_own_scales ? FactorSpan{1, scheme.group} : *scheme.shared, scheme.has_multiples()};
}

Shape WeightScheme::shape_of_scales(const Shape& weights) const {
  if (span == FactorSpan{kAll, kAll}) return {1};
  return {divide_up(weights[0], span.rows), divide_up(weights[1], span.columns)};
}

QuantizationConfig::QuantizationConfig(const Config& keys) {
  if (keys["quant_method"] != "compressed-tensors") {
    keys.fail("quant_method",
              "wring reads only float weights and compressed-tensors; start from the model as it "
              "was before it was quantized");
  }
  refuse_transforms_at_run_time(keys);
  if (keys.has("kv_cache_scheme")) cache_ = read_activations(keys.section("kv_cache_scheme"));

  const Config groups = keys.section("config_groups");
  for (const std::string& name : groups.keys()) {
    const Config group = groups.section(name);
    if (group.has("output_activations")) group.refuse("output_activations", "rounds no outputs");
    if (!group.has("weights")) group.refuse("weights", "rounds activations only beside weights");
    for (const Json& target : group["targets"]) {
      if (!target.is_string()) group.fail("targets", "it must be a list of names");
      const auto& text = target.get_ref<const std::string&>();
      named_.try_emplace(text, schemes_.size());
      if (!text.starts_with("re:")) continue;
      patterns_.emplace_back(TextPattern::at_start(text.substr(3)), schemes_.size());
    }
    LayerScheme& scheme = schemes_.emplace_back(read_weights(group.section("weights")));
    if (!group.has("input_activations")) continue;
    scheme.inputs = read_activations(group.section("input_activations"));
  }
}

const LayerScheme& QuantizationConfig::scheme_of(const std::string& module, bool is_table) const {
  if (schemes_.size() == 1) return schemes_.front();
  if (named_.contains(module)) return schemes_[named_.at(module)];
  for (const auto& [pattern, place] : patterns_) {
    bool matches = false;
    pattern.divide(module, [&](size_t, size_t, bool is_match) { matches = matches || is_match; });
    if (matches) return schemes_[place];
  }
  const auto by_class = named_.find(is_table ? "Embedding" : "Linear");
  if (by_class != named_.end()) return schemes_[by_class->second];
  throw InputError(
      "it has scales, but config.json gives it no scheme; check that the two belong together");
}

Json write_quantization(const std::vector<SchemeGroup>& groups,
                        const std::vector<std::string>& ignored,
                        const std::optional<ActivationRounding>& cache) {
  Json config{{"quant_method", "compressed-tensors"},
              {"quantization_status", "compressed"},
              {"format", groups.empty() ? "dense" : storage_of(groups.front().scheme)},
              {"config_groups", Json::object()},
              {"ignore", ignored},
              {"kv_cache_scheme", cache ? describe_activations(*cache) : Json()}};
  for (size_t at = 0; at < groups.size(); ++at) {
    const auto& [scheme, targets] = groups[at];
    config["config_groups"][fmt::format("group_{}", at)] = {
        {"targets", groups.size() == 1 ? std::vector<std::string>{"Linear"} : targets},
        {"format", storage_of(scheme)},
        {"weights", describe_weights(scheme.weights)},
        {"input_activations", scheme.inputs ? describe_activations(*scheme.inputs) : Json()},
        {"output_activations", Json()}};
    if (config["format"] != storage_of(scheme)) config["format"] = "mixed-precision";
  }
  return config;
}

}  // namespace wring::huggingface
