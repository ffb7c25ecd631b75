#include "quant/pack/packing_plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/graph/row_rounding.h"
#include "core/tensor/finite.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

// An error in a table reaches every layer.
constexpr double kFewestBitsOfTable = 4;

// An expert's number is the last in its name that stands by itself.
std::string for_all_experts(std::string name) {
  for (size_t end = name.size(); end != 0 && end != std::string::npos;) {
    const size_t start = name.find_last_of("./", end - 1) + 1;
    if (start < end && name.find_first_not_of("0123456789", start) >= end) {
      return name.replace(start, end - start, "*");
    }
    end = start - 1;
  }
  return name;
}

// With the same elements, and at least as many bits.
const PackedFormat* nearest_kin(const PackedFormat& asked, const Target& target, int64_t columns) {
  const PackedFormat* found = nullptr;
  for (const std::string& name : target.packing.types) {
    const PackedFormat& format = find_packed_format(name);
    if (asked.bits_in_files > 0 && format.scheme.element == asked.scheme.element &&
        format.fits(columns) && format.bits_per_weight() >= asked.bits_per_weight() &&
        (found == nullptr || format.bits_per_weight() < found->bits_per_weight())) {
      found = &format;
    }
  }
  return found;
}

class PackingPlanner {
 public:
  PackingPlanner(const Model& model, const PackingOptions& options, const Target& target)
      : options_(options),
        target_(target),
        selection_(model, options),
        index_(model.graph),
        layers_(find_language_layers(model.graph, index_)) {}

  PackingPlan plan() && {
    for (const LanguageLayer& layer : layers_) {
      int64_t& unit = units_[fusion_of(layer)];
      unit = std::gcd(unit, columns_of(*layer.node));
      heights_[fusion_of(layer)].push_back(shape_of(*layer.node)[0]);
    }
    for (const LanguageLayer& layer : layers_) {
      const Node* twin = twin_of(layer);
      if (layer.role == LayerRole::kTable && twin != nullptr) continue;
      if (options_.takes_only_tables && layer.role != LayerRole::kTable && twin == nullptr)
        continue;
      add(layer, twin);
    }
    return std::move(plan_);
  }

 private:
  // A table's tied head, or a head's tied table; or null.
  const Node* twin_of(const LanguageLayer& layer) const {
    if (layer.role != LayerRole::kTable && layer.role != LayerRole::kHead) return nullptr;
    const auto twin = std::ranges::find_if(layers_, [&](const LanguageLayer& other) {
      return other.node != layer.node &&
             weight_constant(*other.node, index_) == weight_constant(*layer.node, index_);
    });
    return twin == layers_.end() ? nullptr : twin->node;
  }

  Shape shape_of(const Node& node) const {
    const auto packed = packed_weights(node, index_);
    return packed ? packed->shape() : weight_rows(node, index_).shape();
  }

  int64_t columns_of(const Node& node) const { return shape_of(node)[1]; }

  const std::string& input_of(const Node& node) const {
    const Node* before = index_.producer(node.input(0));
    return (before != nullptr && rounds_activations(*before) ? *before : node).input(0);
  }

  std::string fusion_of(const LanguageLayer& layer) const {
    const bool fuses = target_.packing.fuses_layers;
    if (layer.role != LayerRole::kExpert) {
      return fuses && layer.role == LayerRole::kBody ? "of " + input_of(*layer.node)
                                                     : layer.node->name;
    }
    const std::string pattern = for_all_experts(layer.node->name);
    return fuses ? pattern.substr(0, pattern.find('*')) : pattern;
  }

  bool has_rounded_rows(const Node& lookup) const {
    const Node* reader = index_.sole_consumer(lookup.outputs[0]);
    if (reader != nullptr && reader->op == "Cast") return has_rounded_rows(*reader);
    return reader != nullptr && is_row_rounding(*reader);
  }

  // A block of rows may not lie across two layers that are run as one.
  bool would_straddle(const PackedFormat& format, const LayerToPack& layer) const {
    const int64_t span = format.scheme.shared ? format.scheme.shared->rows : 1;
    const std::vector<int64_t>& heights = heights_.at(layer.fused);
    return span != FactorSpan::kAll && heights.size() > 1 &&
           std::ranges::any_of(heights, [&](int64_t rows) { return rows % span != 0; });
  }

  static std::string describe_inputs(int64_t columns, int64_t unit) {
    return fmt::format("its {} inputs{}", columns,
                       unit < columns ? " and those of the layers that are run with it" : "");
  }

  std::string objection_to(const LanguageLayer& layer, const Node* twin) const {
    for (const Node* node : {layer.node, twin}) {
      if (node != nullptr && !selection_.exclusion(*node).empty()) {
        return selection_.exclusion(*node);
      }
    }
    if (const auto packed = packed_weights(*layer.node, index_)) {
      return "it is already " + packed->format->name;
    }
    if (has_rounded_rows(*layer.node)) return "an earlier step quantized it";
    if (layer.role == LayerRole::kRouter) return kWhyRoutersStayFloat;
    if (layer.role == LayerRole::kPositions) return "it is a table of positions";
    if (!target_.packing.takes_tables &&
        (layer.role == LayerRole::kTable || layer.role == LayerRole::kHead)) {
      return fmt::format("{} keeps the head and the table in floats", target_.name);
    }
    const Tensor matrix = weight_rows(*layer.node, index_);
    if (compute_type(matrix.dtype()) != DType::kFloat32) return "it does not compute in float32";
    if (!is_finite(matrix)) return "its weights are not finite";
    const int64_t unit = units_.at(fusion_of(layer));
    const bool is_open = selection_.settings(*layer.node).format == nullptr;
    if (is_open ? !fitting_types(target_, unit).empty() : best_type(target_, 0, unit) != nullptr)
      return "";
    return fmt::format("no type's blocks divide {}",
                       describe_inputs(columns_of(*layer.node), unit));
  }

  // Returns why it is not the type that was asked for, or "".
  std::string choose_type(LayerToPack& layer) const {
    const int64_t columns = layer.unit;
    if (layer.settings.format == nullptr) {
      layer.is_open = true;
      layer.settings.format = fitting_types(target_, columns).front();
      return " or larger, as the budget allows";
    }
    const PackedFormat& asked = *layer.settings.format;
    const bool is_usual = layer.settings.is_usual;
    double fewest = 0;
    if (is_usual && layer.role == LayerRole::kHead) fewest = target_.packing.fewest_bits_of_head;
    if (is_usual && layer.role == LayerRole::kTable) fewest = kFewestBitsOfTable;
    if (asked.bits_per_weight() < fewest) {
      layer.settings.format = best_type(target_, fewest, columns);
      return layer.role == LayerRole::kHead ? ", to protect the logits" : ", to protect the table";
    }
    if (asked.fits(columns) && would_straddle(asked, layer)) {
      layer.settings.format = nearest_kin(asked, target_, asked.scheme.block);
      return fmt::format(
          ", since {}'s blocks do not divide the outputs of the layers that are run as one",
          asked.name);
    }
    if (asked.fits(columns)) return "";
    const PackedFormat* kin = nearest_kin(asked, target_, columns);
    layer.settings.format =
        kin != nullptr ? kin : best_type(target_, asked.bits_per_weight(), columns);
    return fmt::format(", since {}'s blocks of {} do not divide {}", asked.name,
                       std::max(asked.scheme.block, asked.scheme.columns_of_scale()),
                       describe_inputs(layer.weight.dim(1), columns));
  }

  void add(const LanguageLayer& found, const Node* twin) {
    const Node& node = *found.node;
    if (const std::string objection = objection_to(found, twin); !objection.empty()) {
      plan_.outcomes.push_back({node.name, node.op, false, objection});
      return;
    }
    const bool follows_twin =
        twin != nullptr && !selection_.is_overridden(node) && selection_.is_overridden(*twin);
    const Node& decider = follows_twin ? *twin : node;
    LayerToPack layer{.name = node.name,
                      .role = found.role,
                      .weight = weight_rows(node, index_),
                      .tied = twin != nullptr ? twin->name : "",
                      .sum = found.sum != nullptr ? found.sum->name : "",
                      .settings = selection_.settings(decider),
                      .outcome = plan_.outcomes.size(),
                      .input = input_of(node),
                      .fused = fusion_of(found),
                      .unit = units_.at(fusion_of(found))};
    if (found.role == LayerRole::kTable) layer.settings.rounding = RoundingMethod::kNearest;
    const std::string reason = choose_type(layer);
    plan_.outcomes.push_back({node.name, node.op, true, layer.settings.format->name + reason});
    if (twin != nullptr) plan_.outcomes.back().detail += "; tied to " + twin->name;
    plan_.layers.push_back(std::move(layer));
  }

  const PackingOptions& options_;
  const Target& target_;
  Selection<PackingSettings> selection_;
  GraphIndex index_;
  std::vector<LanguageLayer> layers_;
  std::map<std::string, int64_t> units_;                 // by fusion
  std::map<std::string, std::vector<int64_t>> heights_;  // likewise
  PackingPlan plan_;
};

}  // namespace

std::string pattern_of(const LayerToPack& layer) {
  return layer.role == LayerRole::kExpert ? for_all_experts(layer.name) : layer.name;
}

std::vector<const PackedFormat*> fitting_types(const Target& target, int64_t columns) {
  const PackingRules& rules = target.packing;
  std::vector<const PackedFormat*> types;
  for (const std::string& name : rules.for_budgets.empty() ? rules.types : rules.for_budgets) {
    const PackedFormat& format = find_packed_format(name);
    if (format.fits(columns)) types.push_back(&format);
  }
  std::ranges::stable_sort(types, {}, &PackedFormat::bits_per_weight);
  return types;
}

const PackedFormat* best_type(const Target& target, double bits, int64_t columns) {
  const PackedFormat* found = nullptr;
  for (const std::string& name : target.packing.best) {
    const PackedFormat& format = find_packed_format(name);
    if (!format.fits(columns)) continue;
    found = &format;
    if (format.bits_per_weight() >= bits) break;
  }
  return found;
}

std::optional<ActivationRounding> rounding_beside(const PackedFormat& format, Ranges ranges) {
  using enum ActivationRounding::Scaling;
  const BlockScheme& scheme = format.scheme;
  const bool is_static = ranges == Ranges::kCalibrated;
  if (scheme.element == DType::kFloat4) {
    if (is_static) return std::nullopt;
    return ActivationRounding{DType::kFloat4, scheme.shared ? kTwoLevels : kPowerOfTwo,
                              scheme.group};
  }
  if (!scheme.shared || scheme.code_bits() != 8) return std::nullopt;
  if (!is_static) return ActivationRounding{*scheme.element, kDynamic, scheme.columns_of_scale()};
  if (scheme.columns_of_scale() > 0) return std::nullopt;
  return ActivationRounding{*scheme.element, kStatic};
}

PackingPlan plan_packing(const Model& model, const PackingOptions& options, const Target& target) {
  return PackingPlanner(model, options, target).plan();
}

void apply_packing(Model& model, const std::vector<LayerToPack>& layers, const Tensors& bytes) {
  std::map<std::string, PackedMatrix> packed;
  for (size_t at = 0; at < layers.size(); ++at) {
    packed[layers[at].name] = {layers[at].settings.format, bytes[at]};
    if (!layers[at].tied.empty()) packed[layers[at].tied] = packed[layers[at].name];
  }
  set_packed_weights(model, packed);
}

Tensors placeholder_bytes(const std::vector<LayerToPack>& layers) {
  Tensors bytes;
  for (const LayerToPack& layer : layers) {
    const int64_t row = layer.settings.format->row_bytes(layer.weight.dim(1));
    bytes.push_back(broadcast_to(full({}, 0, DType::kUInt8), {layer.weight.dim(0), row}));
  }
  return bytes;
}

}  // namespace wring
