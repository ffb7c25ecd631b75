#include "compression/language/solving/shared_factoring.h"

#include <map>
#include <ranges>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/round/error_feedback.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

// The curvatures of several inputs, which are factored side by side.
class Factoring {
 public:
  Factoring(const Pass& pass, const Seating& seating) : pass_(pass), seating_(seating) {}

  // `factor` receives its strips.
  void add(const HeldInput& input, StripFactor& factor) {
    const int64_t columns = std::ssize(input.order);
    const int64_t height = strip_height(columns, *input.scheme);
    factor = {input.order, {}, pass_.precision};
    for (int64_t first = 0; first < columns; first += height) {
      const int64_t end = std::min(first + height, columns);
      bands_.push_back({&input.values,
                        {first, end},
                        &input.values,
                        {0, end},
                        seating_.owner(std::ssize(bands_))});
      places_.push_back({&input, &factor, first / height});
    }
  }

  void sum(const BandSums& sums, const SolverOptions& options, double extra_damping) {
    strips_ = sums.sum(bands_);
    for_own_strips(0, [&](size_t at) {
      const HeldInput& input = *places_[at].input;
      const Conditioning conditioning(std::ssize(input.order), input.rows, options);
      Tensor& strip = strips_[at] = std::move(strips_[at]) * input.scale;
      assign(diagonal_of_strip(strip),
             conditioning.raised(diagonal_of_strip(strip)) + extra_damping);
      if (places_[at].number == 0) strip = finish_strip(strip);
    });
  }

  // In each step the ranks learn one more strip of each factor, and take it out of their own. The
  // next is finished at once, while other threads go on with the rest.
  void factor() {
    for (int64_t step = 0;; ++step) {
      std::map<const StripFactor*, Tensor> finished;
      for (size_t at = 0; at < bands_.size(); ++at) {
        if (places_[at].number != step) continue;
        Tensor strip = is_own(at) ? std::exchange(strips_[at], {})
                                  : Tensor::empty(finished_shape(bands_[at].shape()),
                                                  DType::kFloat32, pass_.device);
        pass_.team.broadcast(strip, bands_[at].owner);
        places_[at].factor->strips.emplace_back(strip, pass_.precision);
        finished[places_[at].factor] = std::move(strip);
      }
      if (finished.empty()) return;
      for_own_strips(step + 1, [&](size_t at) {
        eliminate(strips_[at], finished.at(places_[at].factor));
        if (places_[at].number == step + 1) strips_[at] = finish_strip(strips_[at]);
      });
    }
  }

 private:
  struct Place {
    const HeldInput* input;
    StripFactor* factor;
    int64_t number;  // among its strips
  };

  bool is_own(size_t strip) const { return bands_[strip].owner == pass_.team.rank(); }

  void for_own_strips(int64_t from_number, const std::function<void(size_t)>& work) const {
    std::vector<size_t> own;
    for (size_t at = 0; at < bands_.size(); ++at) {
      if (is_own(at) && places_[at].number >= from_number) own.push_back(at);
    }
    pass_.run_own_tasks("factoring", std::ssize(own), [&](int64_t at) { work(own[at]); });
  }

  const Pass& pass_;
  const Seating& seating_;
  // By strip.
  std::vector<Band> bands_;
  std::vector<Place> places_;
  Tensors strips_;  // this rank's own
};

bool is_factored(const StripFactor& factor) {
  return !factor.strips.empty() && std::ranges::all_of(factor.strips, &FactorStrip::is_sound);
}

}  // namespace

std::vector<StripFactor> factor_inputs(const std::vector<HeldInput>& inputs, const BandSums& sums,
                                       const SolverOptions& options, const Pass& pass,
                                       const Seating& seating, std::function<void()> meanwhile) {
  std::vector<StripFactor> factors(inputs.size());
  const auto is_settled = [&](size_t at) {
    return inputs[at].rows == 0 || is_factored(factors[at]);
  };
  damp_until_factored([&](double extra) {
    Factoring factoring(pass, seating);
    for (size_t at = 0; at < inputs.size(); ++at) {
      if (!is_settled(at)) factoring.add(inputs[at], factors[at]);
    }
    factoring.sum(sums, options, extra);
    if (meanwhile) std::exchange(meanwhile, nullptr)();
    factoring.factor();
    return std::ranges::all_of(std::views::iota(size_t{0}, inputs.size()), is_settled);
  });
  return factors;
}

}  // namespace wring
