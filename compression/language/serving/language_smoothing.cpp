#include "compression/language/serving/language_smoothing.h"

#include <algorithm>
#include <cmath>

#include "compression/language/serving/activation_sums.h"
#include "compression/language/sizes/text_pieces.h"
#include "core/files/language/architecture.h"
#include "core/graph/index.h"
#include "core/graph/pieces.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using language::Architecture;
using language::LanguageModel;
using language::Part;
using language::Weight;

constexpr int64_t kSmoothingTokens = 2048;
constexpr double kUsualAlpha = 0.6;
// Over the median: a channel that was small by chance is not stretched further than this.
constexpr float kLeastChannel = 1.0F / 8;
constexpr double kMostOctaves = 6;

// Channels that one module makes, and that only some layers read.
struct ChannelSite {
  std::string source;
  int64_t first = 0;    // of the source's rows
  int64_t sharing = 1;  // heads that read each head of values
  bool is_norm = false;
  std::vector<std::string> readers;
};

// Absent unless a factor can move from the part's input to what makes that.
std::optional<ChannelSite> site_before(const Architecture& model, const Weight& weight) {
  using enum Part;
  const auto at = [&](Part part, int64_t first = 0, int64_t sharing = 1) {
    return ChannelSite{language::numbered(model.names.at(part), weight.block), first, sharing,
                       part == kAttentionNorm || part == kFeedNorm};
  };
  if (weight.part >= kQuery && weight.part <= kQueryKeyValue) return at(kAttentionNorm);
  if (weight.part == kOutput) {
    const int64_t sharing = model.heads / model.key_heads;
    if (model.has(kValue)) return at(kValue, 0, sharing);
    return at(kQueryKeyValue, (model.heads + model.key_heads) * model.head_width, sharing);
  }
  if (weight.part == kDown && model.has(kGateUp)) return at(kGateUp, model.inner_width);
  if (weight.part == kDown) return model.has(kGate) ? std::optional(at(kUp)) : std::nullopt;
  // Too few tokens reach one expert to judge its own channels by.
  if (weight.part >= kGate && weight.part != kExpertDown) return at(kFeedNorm);
  return std::nullopt;
}

// Those with a reader among `layers`, whose weights are all floats.
std::vector<ChannelSite> find_channel_sites(
    const LanguageModel& model, const std::map<std::string, ActivationRounding>& layers) {
  std::vector<ChannelSite> sites;
  for_each_weight(model.architecture, [&](const Weight& weight) {
    const auto site =
        weight.shape.size() == 2 ? site_before(model.architecture, weight) : std::nullopt;
    if (!site) return;
    if (sites.empty() || sites.back().source != site->source) sites.push_back(*site);
    sites.back().readers.push_back(weight.module());
  });
  const auto is_rounded = [&](const std::string& module) { return layers.contains(module); };
  const auto is_packed = [&](const std::string& module) {
    return model.packed.contains(module + ".weight");
  };
  std::erase_if(sites, [&](const ChannelSite& site) {
    return std::ranges::none_of(site.readers, is_rounded) || is_packed(site.source) ||
           std::ranges::any_of(site.readers, is_packed);
  });
  return sites;
}

// A fourth moment weighs outliers as a range does, but no one token decides it. With a scale for
// each token, only its channels' sizes beside each other matter.
Tensor fourth_powers(const Tensor& x, bool is_by_token) {
  Tensor squares = map(MapOp::kSquare, x);
  if (is_by_token) squares = squares / (mean(squares, {1}) + 1e-30);
  return sum_of_squares(std::move(squares), {0}, false);
}

// Over their median.
std::vector<float> relative_sizes(std::vector<float> sizes) {
  std::vector<float> sorted = sizes;
  const auto median = sorted.begin() + std::ssize(sorted) / 2;
  std::ranges::nth_element(sorted, median);
  for (float& size : sizes) size = *median > 0 ? std::max(size / *median, kLeastChannel) : 1;
  return sizes;
}

class ChannelMover {
 public:
  ChannelMover(LanguageModel& model, double alpha) : model_(model), alpha_(alpha) {}

  // `powers` are the sums of fourth_powers().
  void smooth(const ChannelSite& site, const Tensor& powers) {
    Tensor factors = choose_factors(site, powers);
    if (site.is_norm && model_.architecture.norm == language::Norm::kRmsPlusOne) {
      factors = divide_gain_less_one(site.source + ".weight", factors);
    } else {
      for (const char* suffix : {".weight", ".bias"})
        divide_rows(site.source + suffix, site.first, factors);
    }
    const int64_t run = run_of(site, factors.size());
    const Tensor of_columns = reshape(
        broadcast_to(reshape(factors, {-1, 1, run}), {factors.size() / run, site.sharing, run}),
        {-1});
    for (const std::string& reader : site.readers) {
      change(reader + ".weight",
             [&](const Tensor& rows, int64_t /*first*/) { return rows * of_columns; });
    }
  }

 private:
  int64_t run_of(const ChannelSite& site, int64_t channels) const {
    return site.sharing > 1 ? model_.architecture.head_width : channels;
  }

  // From the readers' columns to the source's rows.
  Tensor by_source(const ChannelSite& site, const Tensor& sums) const {
    return reshape(
        reduce(ReduceOp::kSum, reshape(sums, {-1, site.sharing, run_of(site, sums.size())}), {1}),
        {-1});
  }

  Tensor choose_factors(const ChannelSite& site, const Tensor& powers) const {
    Tensor energies = full(powers.shape(), 0, DType::kFloat32);
    for (const std::string& reader : site.readers) {
      const Tensor& matrix = model_.weights.at(reader + ".weight");
      for_each_piece(matrix, 0, [&](int64_t first, int64_t count) {
        const Tensor rows = cast(slice(matrix, 0, first, count), DType::kFloat32);
        energies = energies + sum_of_squares(rows, {0}, false);
      });
    }
    const auto root = [](const Tensor& x) { return map(MapOp::kSqrt, x); };
    std::vector<float> factors =
        relative_sizes(root(root(by_source(site, powers))).to_vector<float>());
    const std::vector<float> weights =
        relative_sizes(root(by_source(site, energies)).to_vector<float>());
    for (size_t at = 0; at < factors.size(); ++at) {
      const double octaves =
          alpha_ * std::log2(factors[at]) - (1 - alpha_) * std::log2(weights[at]);
      factors[at] = static_cast<float>(
          std::exp2(std::round(std::clamp(octaves, -kMostOctaves, kMostOctaves))));
    }
    return Tensor::of(factors);
  }

  // Such a gain cannot be halved exactly in 16 bits. Returns the factors that were met.
  Tensor divide_gain_less_one(const std::string& name, const Tensor& factors) {
    const Tensor& given = model_.weights.at(name);
    const Tensor stored = cast(cast((given + 1) / factors + -1, DType::kBFloat16), DType::kFloat32);
    const Tensor stays = map(MapOp::kOr, map(MapOp::kEqual, factors, Tensor::scalar(1.0F)),
                             map(MapOp::kEqual, stored, Tensor::scalar(-1.0F)));
    Tensor met = map(MapOp::kSelect, stays, Tensor::scalar(1.0F), (given + 1) / (stored + 1));
    model_.weights[name] = map(MapOp::kSelect, stays, given, stored);
    return met;
  }

  void divide_rows(const std::string& name, int64_t start, const Tensor& factors) {
    if (!model_.weights.contains(name)) return;
    const int64_t after = model_.weights.at(name).dim(0) - start - factors.size();
    const Tensor all = pad(factors, {start}, {after}, Tensor::scalar(1.0F));
    change(name, [&](const Tensor& rows, int64_t first) {
      return rows / along_axis(slice(all, 0, first, rows.dim(0)), 0, rows.rank());
    });
  }

  // `changed` is given some rows in float32, and the number of the first.
  void change(const std::string& name, const auto& changed) {
    Tensor& weight = model_.weights.at(name);
    const Tensor result = Tensor::empty(weight.shape(), weight.dtype());
    for_each_piece(weight, 0, [&](int64_t first, int64_t count) {
      assign(slice(result, 0, first, count),
             changed(cast(slice(weight, 0, first, count), DType::kFloat32), first));
    });
    spill_.move_out({&(weight = result)});
  }

  LanguageModel& model_;
  double alpha_;
  Spill spill_;
};

}  // namespace

void smooth_language_model(Model& model, const std::map<std::string, ActivationRounding>& layers,
                           std::optional<double> alpha, const Dataset& text, Worker& worker) {
  LanguageModel read = language::read_graph(model);
  const std::vector<ChannelSite> sites = find_channel_sites(read, layers);
  const GraphIndex index(model.graph);
  std::vector<std::string> tensors;
  std::vector<Shape> shapes;
  for (const ChannelSite& site : sites) {
    tensors.push_back(index.producer(site.readers.front())->input(0));
    shapes.push_back({read.weights.at(site.readers.front() + ".weight").dim(1)});
  }
  const auto term = [&](const Batch& /*batch*/, size_t at, const Tensor& x) {
    const auto rounding = layers.find(sites[at].readers.back());
    return fourth_powers(x, rounding == layers.end() ||
                                rounding->second.scaling != ActivationRounding::Scaling::kStatic);
  };
  const Tensors powers =
      sum_over_activations("smoothing", model, tensors, shapes, term,
                           *spread_tokens(text, input_specs(model), kSmoothingTokens), worker);

  ChannelMover mover(read, alpha.value_or(kUsualAlpha));
  for (size_t at = 0; at < sites.size(); ++at) mover.smooth(sites[at], powers[at]);
  model = build_graph(read);
}

int64_t count_smoothed_bytes(const Model& model,
                             const std::map<std::string, ActivationRounding>& layers) {
  const LanguageModel read = language::read_graph(model);
  const auto bytes_of = [&](const std::string& module) {
    return read.weights.at(module + ".weight").byte_count();
  };
  int64_t bytes = 0;
  for (const ChannelSite& site : find_channel_sites(read, layers)) {
    bytes += bytes_of(site.source);
    for (const std::string& reader : site.readers) bytes += bytes_of(reader);
  }
  return bytes;
}

}  // namespace wring
