#include "compression/effect/gradient_passes.h"

#include <cmath>

#include "compression/effect/fidelity.h"
#include "core/base/random.h"
#include "core/runtime/taps.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// The factor for a judged tensor, by its position, in a batch.
using Emphasis = std::function<double(size_t judged, const Tensor& values, const Batch& batch)>;

// The judged tensors times random signs, added up.
TappedModel::Loss projection(const Batch& batch, uint64_t seed, const Emphasis& emphasis) {
  return [&batch, seed, &emphasis](const std::vector<MarkedTensor>& outputs) {
    Tensor total = Tensor::scalar(0.0F);
    for (size_t at = 0; at < outputs.size(); ++at) {
      if (!is_tracked(outputs[at].value) || outputs[at].value.size() == 0) continue;
      const auto [y, valid] = without_repeats(outputs[at], batch);
      const double factor = emphasis(at, judged_values(detach(y), detach(y), valid), batch);
      if (!std::isnormal(factor)) continue;
      const uint64_t own_seed = random_bits(random_bits(seed, batch.index), at);
      const Tensor signs =
          map(MapOp::kSign, random_uniform(y.shape(), own_seed, y.device()) + -0.5);
      const Tensor terms =
          cast(y, DType::kFloat32) * judged_values(signs * factor, detach(y), valid);
      total = total + reduce(ReduceOp::kSum, terms, all_axes(terms), false);
    }
    return total;
  };
}

enum EffectSum : uint8_t { kNoise, kOtherNoise, kVisits, kEffectSums };

// Those of the sites that ran, and that no finite gradient reached.
std::vector<size_t> add_up_effects(const Model& floats, const std::vector<RoundingSite>& sites,
                                   const std::vector<JudgedTensor>& judged,
                                   const std::vector<double>& importance,
                                   const ProbeSamples& samples, EffectLook look,
                                   const StepContext& context, std::vector<SiteEffect>& effects) {
  const bool is_brief = look == EffectLook::kBrief;
  const std::unique_ptr<Dataset> data = is_brief ? samples.first_look() : samples.for_effects();
  const int64_t projections = is_brief ? 1 : samples.projections_for(*data);
  const TappedSites tapped = tap_errors(floats, sites);
  const TappedModel model(giving(tapped.model, judged), tapped.taps, context.worker.device());
  const PaddingFinder padding(floats);
  const Emphasis emphasis = [&](size_t at, const Tensor&, const Batch&) {
    return std::sqrt(importance[at]);
  };
  std::vector<Shape> shapes;
  for (size_t site = 0; site < sites.size(); ++site) shapes.insert(shapes.end(), {{}, {}, {2}});

  const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
    const auto on_tap = [&](size_t tap, const Tensors& inputs, const Tensor& /*marks*/) {
      const size_t site = tapped.sites[tap];
      add(site * kEffectSums + kVisits, Tensor::of(std::vector{1.0, 0.0}));
      // They wait for the way back, and need few digits.
      Tensors errors;
      for (const Tensor& other : std::span(inputs).subspan(1)) {
        errors.push_back(cast(other - inputs[0], DType::kBFloat16));
      }
      return [&, site, errors](const Tensor& gradient) {
        const SiteEffect effect = estimate_effect(sites[site], errors, gradient, batch.rows);
        if (!std::isfinite(effect.noise + effect.other_noise)) return;
        add(site * kEffectSums + kNoise, Tensor::scalar(effect.noise));
        add(site * kEffectSums + kOtherNoise, Tensor::scalar(effect.other_noise));
        add(site * kEffectSums + kVisits, Tensor::of(std::vector{0.0, 1.0}));
      };
    };
    for (int64_t number = 0; number < projections; ++number) {
      model.run(batch.inputs, padding.trace(batch), on_tap,
                projection(batch, random_bits(context.seed, number), emphasis));
    }
  };
  const Tensors totals =
      context.worker.sum("measuring effects", *data, shapes, DType::kFloat64, process);

  std::vector<size_t> unreached;
  const auto count = static_cast<double>(data->sample_count() * projections);
  for (size_t site = 0; site < sites.size(); ++site) {
    const Tensor* own = &totals[site * kEffectSums];
    effects[site] = {own[kNoise].item<double>() / count, own[kOtherNoise].item<double>() / count};
    const std::vector<double> visits = own[kVisits].to_vector<double>();
    if (visits[0] > 0 && visits[1] == 0) unreached.push_back(site);
  }
  return unreached;
}

}  // namespace

WeightsByTensor weigh_values(const QuantizedModel& sketch,
                             const std::map<std::string, double>& magnitudes,
                             const ProbeSamples& samples, const StepContext& context) {
  const std::vector<JudgedTensor> judged = find_judged_tensors(sketch.float_model);
  std::vector<RoundingSite> sites = find_rounding_sites(sketch);
  std::erase_if(sites, [&](const RoundingSite& site) { return !magnitudes.contains(site.tensor); });
  if (judged.empty() || sites.empty()) return {};
  const TappedSites tapped = tap_values(sketch.float_model, sites);
  const TappedModel model(giving(tapped.model, judged), tapped.taps, context.worker.device());
  const PaddingFinder padding(sketch.float_model);
  const Emphasis emphasis = [&](size_t at, const Tensor& values, const Batch& batch) {
    if (judged.size() == 1) return 1.0;
    return 1 / std::sqrt(judged_energy(judged[at], values, batch.samples));
  };
  const std::vector<Shape> each = ValueWeights::term_shapes();
  std::vector<Shape> shapes;
  for (size_t site = 0; site < sites.size(); ++site) {
    shapes.insert(shapes.end(), each.begin(), each.end());
  }

  const auto process = [&](const Batch& batch, const Worker::AddTerm& add) {
    const auto on_tap = [&](size_t tap, const Tensors& inputs, const Tensor& marks) {
      const Tensor valid = valid_elements(marks);
      return [&, site = tapped.sites[tap],
              x = valid.defined() ? judged_values(inputs[0], inputs[0], valid)
                                  : inputs[0]](const Tensor& gradient) {
        size_t total = site * each.size();
        for (const Tensor& term :
             ValueWeights::terms(x, gradient, magnitudes.at(sites[site].tensor))) {
          add(total++, term);
        }
      };
    };
    model.run(batch.inputs, padding.trace(batch), on_tap,
              projection(batch, context.seed, emphasis));
  };
  const Tensors totals = context.worker.sum("weighing values", *samples.first_look(), shapes,
                                            DType::kFloat64, process);

  WeightsByTensor weights;
  for (auto own = totals.begin(); const RoundingSite& site : sites) {
    weights.try_emplace(site.tensor, Tensors(own, own + std::ssize(each)),
                        magnitudes.at(site.tensor));
    own += std::ssize(each);
  }
  return weights;
}

std::vector<SiteEffect> measure_effects(const Model& floats, const std::vector<RoundingSite>& sites,
                                        const std::vector<JudgedTensor>& judged,
                                        const std::vector<double>& importance,
                                        const ProbeSamples& samples, EffectLook look,
                                        const StepContext& context) {
  std::vector<SiteEffect> effects(sites.size());
  const std::vector<size_t> unreached =
      add_up_effects(floats, sites, judged, importance, samples, look, context, effects);
  if (unreached.empty()) return effects;

  const Fidelity fidelity(floats, judged, samples.first_look());
  const std::vector<Tensors> trials = context.worker.map(
      "trying roundings alone", std::ssize(unreached), [&](int64_t at, Worker& alone) {
        const Departure found = fidelity.measure(with_sites(floats, {sites[unreached[at]]}), alone);
        double noise = 0;
        for (size_t each = 0; each < judged.size(); ++each) {
          noise += found.noises[each] * found.energies[each] * importance[each];
        }
        return Tensors{Tensor::scalar(noise)};
      });
  for (size_t at = 0; at < unreached.size(); ++at) {
    const auto noise = trials[at].front().item<double>();
    effects[unreached[at]] = {noise, noise};
  }
  return effects;
}

}  // namespace wring
