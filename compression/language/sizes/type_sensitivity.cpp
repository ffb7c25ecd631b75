// A pass forward finds what the solver leaves of rounding errors in each layer. A pass back finds
// the Fisher information of each row of weights along such errors. The rest needs no data.
#include "compression/language/sizes/type_sensitivity.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "compression/effect/segmented_taps.h"
#include "compression/language/sizes/text_pieces.h"
#include "compression/layerwise/layer_moments.h"
#include "compression/shared_statistics.h"
#include "core/base/error.h"
#include "core/base/random.h"
#include "core/graph/packed/packing.h"
#include "core/graph/pieces.h"
#include "core/graph/spill.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/pack/type_costs.h"
#include "worker/pass/resumable.h"

namespace wring {
namespace {

// On fewer tokens than it has columns, a Gram matrix would promise far too much of feedback.
constexpr int64_t kGramTokensPerColumn = 2;
constexpr int64_t kFewestGramTokens = 4096;
constexpr int64_t kFisherTokens = 2048;

constexpr size_t kLayersOfSegment = 7;
constexpr size_t kStopsProbedTogether = 4;  // enough to be worth spilling
constexpr int64_t kProbingBytesInMemory = int64_t{16} << 20U;
constexpr double kBitsOfProbes = 4.5;

Tensor as_token_rows(const Tensor& x) { return reshape(cast(x, DType::kFloat32), {-1, x.dim(-1)}); }

// A gradient at the logits whose covariance is their Fisher information, diag(p) - p p^T. So is
// that of the log-likelihood of a token drawn from p, but this one varies far less.
Tensor fisher_gradient(const Tensor& logits, uint64_t seed) {
  const Tensor rows = as_token_rows(logits);
  const Tensor gradient = Tensor::empty(rows.shape(), DType::kFloat32, rows.device());
  for_each_piece(rows, 0, [&](int64_t first, int64_t count) {
    const Tensor p = softmax(slice(rows, 0, first, count), 1);
    const Tensor draws = random_uniform(p.shape(), random_bits(seed, first), p.device());
    const Tensor roots = map(MapOp::kSqrt, p) * map(MapOp::kSign, draws + -0.5);
    assign(slice(gradient, 0, first, count), roots - p * reduce(ReduceOp::kSum, roots, {1}));
  });
  return reshape(gradient, logits.shape());
}

// `changes` is [rows, probes]: of the loss, were that row off by that probe's errors.
Tensor mean_square_changes(Tensor changes) {
  return mean(map(MapOp::kSquare, std::move(changes)), {1}, false);
}

class TypeSurvey {
 public:
  TypeSurvey(const Model& model, const std::vector<LayerToPack>& layers,
             const SolverOptions& options, const Dataset& data, const StepContext& context)
      : model_(model),
        index_(model.graph),
        layers_(layers),
        options_(options),
        data_(data),
        context_(context) {
    for (const Node& node : model.graph.nodes) nodes_[node.name] = &node;
  }

  // `groups` has each layer's.
  Tensors measure(const std::vector<const TypeGroup*>& groups) && {
    probe_layers();
    const Tensors sensitivity = measure_rows();
    const auto price = [&](int64_t place, Worker& /*alone*/) {
      return Tensors{Tensor::of(
          estimate_costs(layers_[place].weight, sensitivity[place], groups[place]->types))};
    };
    Tensors costs;
    for (Tensors& own : context_.worker.map("trying types", std::ssize(layers_), price)) {
      costs.push_back(std::move(own.front()));
    }
    return costs;
  }

 private:
  const Node& node_of(size_t place) const { return *nodes_.at(layers_[place].name); }

  std::unique_ptr<Dataset> some_tokens(int64_t tokens) const {
    return spread_tokens(data_, input_specs(model_), tokens);
  }

  void probe_layers() {
    std::vector<Stop> stops;  // of neighbours with one input
    int64_t tokens = kFewestGramTokens;
    for (size_t place = 0; place < layers_.size(); ++place) {
      if (place == 0 || node_of(place).inputs[0] != node_of(place - 1).inputs[0]) {
        stops.emplace_back();
      }
      stops.back().push_back(layers_[place].name);
      tokens = std::max(tokens, kGramTokensPerColumn * layers_[place].weight.dim(1));
    }
    const std::unique_ptr<Dataset> text = some_tokens(tokens);
    Sweep sweep("probing", model_, nullptr, stops, *text, context_.worker, kProbingBytesInMemory);
    Spill spill;
    const auto put_away = [&](Tensors& tensors) {
      std::vector<Tensor*> all;
      for (Tensor& each : tensors) all.push_back(&each);
      spill.move_out(all);
    };
    for (size_t first = 0; first < stops.size(); first += kStopsProbedTogether) {
      const auto probe = [&] {
        Tensors found;
        const size_t end = std::min(first + kStopsProbedTogether, stops.size());
        for (size_t stop = first; stop < end; ++stop) {
          const size_t place = probes_.size() + found.size() / 2;
          for (const Tensors& own : probe_stop(sweep, stop, place, stops[stop].size())) {
            found.insert(found.end(), own.begin(), own.end());
          }
        }
        return found;
      };
      const Tensors found = recall(context_.worker.journal(), "probed layers", probe, put_away);
      for (size_t at = 0; at < found.size(); at += 2) probes_.push_back({found[at], found[at + 1]});
    }
  }

  std::vector<Tensors> probe_stop(Sweep& sweep, size_t stop, size_t first, size_t count) const {
    const auto is_solved = [](const LayerToPack& layer) {
      return layer.settings.rounding != RoundingMethod::kNearest;
    };
    LayerMoments moments;
    if (std::ranges::any_of(std::span(layers_).subspan(first, count), is_solved)) {
      const Shape stored = as_read_by(node_of(first), layers_[first].weight).shape();
      const MomentsRequest request{
          .layer = layers_[first].name, .weight_shape = stored, .takes_every_row = true};
      moments = gather_moments(sweep, sweep.move_to(stop), {request}, context_.seed)[0];
    }
    const auto probe = [&](int64_t at, Worker& /*alone*/) {
      const LayerToPack& layer = layers_[first + at];
      const ErrorProbes probes = probe_errors(
          layer.weight, *best_type(context_.target, kBitsOfProbes, layer.weight.dim(1)),
          is_solved(layer) ? moments : LayerMoments(),
          index_.constant(node_of(first + at).input(2)) != nullptr, options_);
      return Tensors{probes.errors, probes.shifts};
    };
    return context_.worker.map("probing", static_cast<int64_t>(count), probe);
  }

  // The head is wide, and gets a segment to itself.
  std::vector<std::string> segment_starts() const {
    const std::vector<LanguageLayer> all = find_language_layers(model_.graph, index_);
    std::vector<std::string> starts;
    for (size_t at = 1; at + 1 < all.size(); at += kLayersOfSegment) {
      starts.push_back(all[at].node->name);
    }
    starts.push_back(all.back().node->name);
    return starts;
  }

  // For each row of each layer: the divergence that errors with a mean square of 1 would cause.
  Tensors measure_rows() const {
    std::vector<NodeTap> taps;
    std::vector<size_t> places;  // of each tap's layer
    std::vector<Shape> shapes;
    for (size_t place = 0; place < layers_.size(); ++place) {
      for (const std::string& name : {layers_[place].name, layers_[place].tied}) {
        if (name.empty()) continue;
        taps.push_back({name, nodes_.at(name)->op == "Gather" ? size_t{1} : size_t{0}});
        places.push_back(place);
      }
      shapes.push_back({layers_[place].weight.dim(0)});
    }
    shapes.emplace_back();  // of the count of tokens
    const SegmentedTaps tapped(model_, segment_starts(), taps, context_.worker.device());

    const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
      const auto on_tap = [&](size_t tap, const Tensors& shown, const Tensor& /*marks*/) {
        return taps[tap].input == 0 ? watch_product(places[tap], shown[1], add)
                                    : watch_table(places[tap], shown[1], add);
      };
      tapped.run(batch.inputs, on_tap, [&](const Tensor& logits) {
        const Shape tokens(logits.shape().begin(), logits.shape().end() - 1);
        const bool is_padded = batch.mask.defined() && batch.mask.shape() == tokens;
        const Tensor counts =
            is_padded ? cast(batch.mask, DType::kFloat32) : full(tokens, 1, DType::kFloat32);
        add(layers_.size(), reduce(ReduceOp::kSum, counts, all_axes(counts), false));
        return fisher_gradient(logits, random_bits(context_.seed, batch.index)) *
               unsqueeze(counts, -1);
      });
    };
    Tensors sums = context_.worker.sum("measuring sensitivity", *some_tokens(kFisherTokens), shapes,
                                       DType::kFloat32, process);
    const double tokens = std::max(sums.back().item<double>(), 1.0);
    sums.pop_back();
    for (size_t place = 0; place < sums.size(); ++place) {
      sums[place] = sums[place] * (0.5 / tokens);
      if (std::isfinite(reduce(ReduceOp::kSum, sums[place], {0}).item<double>())) continue;
      throw InputError(
          "the model's values are not finite around '{}', so its sensitivity cannot be measured; "
          "check the model's files",
          layers_[place].name);
    }
    return sums;
  }

  TappedModel::OnGradient watch_product(size_t place, const Tensor& input,
                                        const Worker::AddTerm& add) const {
    const auto& [errors, shifts] = probes_[place];
    return [&add, place,
            misses = matmul(as_token_rows(input), errors) + shifts](const Tensor& gradient) {
      add(place, mean_square_changes(matmul(swap_axes(as_token_rows(gradient), 0, 1), misses)));
    };
  }

  TappedModel::OnGradient watch_table(size_t place, const Tensor& tokens,
                                      const Worker::AddTerm& add) const {
    return [this, &add, place, tokens](const Tensor& gradient) {
      const Tensor changes = matmul(as_token_rows(gradient), probes_[place].errors);
      const Shape by_row{layers_[place].weight.dim(0), changes.dim(1)};
      const Tensor rows = broadcast_to(reshape(tokens, {-1, 1}), changes.shape());
      add(place, mean_square_changes(
                     scatter(ScatterOp::kAdd, full(by_row, 0, DType::kFloat32), rows, changes, 0)));
    };
  }

  const Model& model_;
  GraphIndex index_;
  std::unordered_map<std::string, const Node*> nodes_;
  const std::vector<LayerToPack>& layers_;
  const SolverOptions& options_;
  const Dataset& data_;
  const StepContext& context_;
  std::vector<ErrorProbes> probes_;  // by layer
};

}  // namespace

TypePrices price_types(const Model& model, const std::vector<LayerToPack>& layers,
                       const std::vector<TypeGroup>& groups, const SolverOptions& options,
                       const Dataset& data, const StepContext& context) {
  std::vector<const TypeGroup*> of_layers(layers.size());
  std::string request = fmt::format("{} {} {} {} {}", data.sample_count(), context.target.name,
                                    context.seed, options.damping, options.shrinkage);
  for (const TypeGroup& group : groups) {
    for (const size_t place : group.layers) {
      of_layers[place] = &group;
      request += fmt::format("\n{:?}{}", layers[place].name,
                             fmt::underlying(layers[place].settings.rounding));
    }
    for (const PackedFormat* type : group.types) request += " " + type->name;
  }
  const auto measure = [&] {
    return TypeSurvey(model, layers, options, data, context).measure(of_layers);
  };
  return {layers, groups,
          context.statistics != nullptr
              ? context.statistics->measure(context.worker, model, request, measure)
              : recall(context.worker.journal(), "the costs of types", measure)};
}

}  // namespace wring
