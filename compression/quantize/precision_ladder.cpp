#include "compression/quantize/precision_ladder.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/runtime/cost.h"

namespace wring {
namespace {

constexpr int kWidestBits = 8;
// Raising even a tiny layer breaks a run of integer kernels, so each costs this much of the mean.
constexpr double kFixedCost = 0.25;

std::map<std::string, double> as_shares(const std::map<std::string, int64_t>& amounts) {
  double total = 0;
  for (const auto& [layer, amount] : amounts) total += static_cast<double>(amount);
  std::map<std::string, double> shares;
  for (const auto& [layer, amount] : amounts) {
    shares[layer] = static_cast<double>(amount) / std::max(total, 1.0);
  }
  return shares;
}

double share_of(const std::map<std::string, double>& shares, const std::string& layer) {
  return shares.contains(layer) ? shares.at(layer) : 0;
}

// The number of the override that decides for the layer, counting from 1; 0 if none does.
size_t source_of_settings(const std::string& layer, const QuantizeOptions& options) {
  const std::optional<size_t> entry = deciding_override(layer, options.overrides);
  return entry ? *entry + 1 : 0;
}

const LayerSettings& settings_at(size_t source, const QuantizeOptions& options) {
  return source == 0 ? options.settings : options.overrides[source - 1].settings;
}

LayerSettings widened(LayerSettings settings) {
  if (settings.weight_bits < kWidestBits) {
    settings.clip_weights = false;
    settings.rounding = RoundingMethod::kNearest;
  }
  settings.weight_bits = settings.activation_bits = kWidestBits;
  return settings;
}

std::string count_raised(int layers, const char* level, double share, const char* whole) {
  return fmt::format("{} raised to {} ({:.1f}% of the {})", count_of(layers, "layer"), level,
                     100 * share, whole);
}

}  // namespace

PrecisionLadder::PrecisionLadder(const Model& model, QuantizeOptions options, const Dataset& data)
    : model_(model),
      options_(std::move(options)),
      multiply_add_shares_(as_shares(count_multiply_adds(model, data.read(0).inputs))) {}

void PrecisionLadder::rank(std::vector<Rung>& rungs) {
  const double fixed_cost = kFixedCost / static_cast<double>(rungs.size());
  std::ranges::stable_sort(rungs, std::greater(), [=](const Rung& rung) {
    return rung.noise / (rung.share + fixed_cost);
  });
}

void PrecisionLadder::add_wider(const std::vector<LayerSensitivity>& layers) {
  const GraphIndex index(model_.graph);
  std::map<std::string, int64_t> weights;
  for_each_node(model_.graph, [&](const Node& node) {
    if (const auto layer = find_layer(node, index)) weights[node.name] = layer->weight.size();
  });
  const std::map<std::string, double> shares = as_shares(weights);

  std::vector<Rung> rungs;
  for (const LayerSensitivity& layer : layers) {
    const size_t source = source_of_settings(layer.name, options_);
    const LayerSettings& now = settings_at(source, options_);
    const bool has_narrow_weights = now.weight_bits < kWidestBits && shares.contains(layer.name);
    if (!has_narrow_weights && now.activation_bits == kWidestBits) continue;
    rungs.push_back({layer.name, source, share_of(shares, layer.name), layer.output_noise});
  }
  rank(rungs);
  rungs_.insert(rungs_.end(), rungs.begin(), rungs.end());
}

void PrecisionLadder::add_float(const std::vector<LayerSensitivity>& layers, double most_share) {
  std::vector<Rung> rungs;
  rungs.reserve(layers.size());
  for (const LayerSensitivity& layer : layers) {
    rungs.push_back(
        {layer.name, {}, share_of(multiply_add_shares_, layer.name), layer.output_noise});
  }
  rank(rungs);
  auto products = std::ranges::count_if(rungs, [](const Rung& rung) { return rung.share > 0; });
  double share = 0;
  for (const Rung& rung : rungs) {
    if (share + rung.share > most_share || (rung.share > 0 && products == 1)) continue;
    share += rung.share;
    products -= rung.share > 0 ? 1 : 0;
    rungs_.push_back(rung);
  }
}

bool PrecisionLadder::add_next(Changes& raised, size_t count) const {
  Changes lacking;
  std::ranges::set_difference(first_changes(size()), raised, std::back_inserter(lacking));
  lacking.resize(std::min(count, lacking.size()));
  raised.insert(raised.end(), lacking.begin(), lacking.end());
  std::ranges::sort(raised);
  return !lacking.empty();
}

QuantizeOptions PrecisionLadder::options(const Changes& raised) const {
  QuantizeOptions options = options_;
  std::vector<Override> wider(options.overrides.size() + 1);  // by the settings that they widen
  for (const size_t position : raised) {
    const Rung& rung = rungs_[position];
    if (!rung.widens) {
      options.exclude.push_back({rung.layer});
      continue;
    }
    Override& alike = wider[*rung.widens];
    alike.settings = widened(settings_at(*rung.widens, options_));
    alike.patterns.push_back({rung.layer});
  }
  std::ranges::copy_if(wider, std::back_inserter(options.overrides),
                       [](const Override& entry) { return !entry.patterns.empty(); });
  return options;
}

std::string PrecisionLadder::describe(const Changes& raised) const {
  std::vector<std::string> parts;
  for (const bool is_float : {false, true}) {
    int layers = 0;
    double share = 0;
    for (const size_t position : raised) {
      if (rungs_[position].widens.has_value() == is_float) continue;
      ++layers;
      share += rungs_[position].share;
    }
    if (layers == 0) continue;
    parts.push_back(is_float ? count_raised(layers, "float", share, "multiply-adds")
                             : count_raised(layers, "8 bits", share, "weights"));
  }
  return parts.empty() ? "no layer raised" : join(parts);
}

OutcomeTable PrecisionLadder::table(const Changes& raised) const {
  OutcomeTable table{"raised", {"layer", "to", "multiply_add_share"}};
  for (const size_t position : raised) {
    const Rung& rung = rungs_[position];
    table.rows.push_back({rung.layer, std::string(rung.widens ? "8 bits" : "float"),
                          share_of(multiply_add_shares_, rung.layer)});
  }
  return table;
}

}  // namespace wring
