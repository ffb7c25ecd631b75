#include "quant/pack/packing_plan.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

// An error in the head reaches the logits undiluted; one in a table, every layer.
constexpr double kFewestBitsOfHead = 6;
constexpr double kFewestBitsOfTable = 4;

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

  Tensor matrix_of_layer(const Node& node) const {
    const Tensor& stored = *index_.constant(weight_constant(node, index_));
    return node.op == "Gather" || output_axis(node) == 0 ? stored : swap_axes(stored, 0, 1);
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
    if (layer.role == LayerRole::kRouter) return kWhyRoutersStayFloat;
    if (layer.role == LayerRole::kPositions) return "it is a table of positions";
    const Tensor matrix = matrix_of_layer(*layer.node);
    if (!is_finite(matrix)) return "its weights are not finite";
    if (best_type(target_, 0, matrix.dim(1)) != nullptr) return "";
    return fmt::format("no type's blocks divide its {} inputs", matrix.dim(1));
  }

  // Returns why it is not the type that was asked for, or "".
  std::string choose_type(LayerToPack& layer) const {
    const int64_t columns = layer.weight.dim(1);
    if (layer.settings.format == nullptr) {
      layer.is_open = true;
      layer.settings.format = fitting_types(target_, columns).front();
      return " or larger, as the budget allows";
    }
    const PackedFormat& asked = *layer.settings.format;
    const bool is_usual = layer.settings.is_usual;
    double fewest = 0;
    if (is_usual && layer.role == LayerRole::kHead) fewest = kFewestBitsOfHead;
    if (is_usual && layer.role == LayerRole::kTable) fewest = kFewestBitsOfTable;
    if (asked.bits_per_weight() < fewest) {
      layer.settings.format = best_type(target_, fewest, columns);
      return layer.role == LayerRole::kHead ? ", to protect the logits" : ", to protect the table";
    }
    if (asked.fits(columns)) return "";
    layer.settings.format = best_type(target_, asked.bits_per_weight(), columns);
    return fmt::format(", since {}'s blocks of {} do not divide its {} inputs", asked.name,
                       asked.scheme.block, columns);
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
                      .weight = matrix_of_layer(node),
                      .tied = twin != nullptr ? twin->name : "",
                      .sum = found.sum != nullptr ? found.sum->name : "",
                      .settings = selection_.settings(decider),
                      .outcome = plan_.outcomes.size()};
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
  PackingPlan plan_;
};

}  // namespace

std::vector<const PackedFormat*> fitting_types(const Target& target, int64_t columns) {
  std::vector<const PackedFormat*> types;
  for (const std::string& name : target.packed_types) {
    const PackedFormat& format = find_packed_format(name);
    if (format.fits(columns)) types.push_back(&format);
  }
  std::ranges::stable_sort(types, {}, &PackedFormat::bits_per_weight);
  return types;
}

const PackedFormat* best_type(const Target& target, double bits, int64_t columns) {
  const PackedFormat* found = nullptr;
  for (const std::string& name : target.best_packed_types) {
    const PackedFormat& format = find_packed_format(name);
    if (!format.fits(columns)) continue;
    found = &format;
    if (format.bits_per_weight() >= bits) break;
  }
  return found;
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
