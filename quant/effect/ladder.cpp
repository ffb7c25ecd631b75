#include "quant/effect/ladder.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace wring {
namespace {

constexpr int kUsualBits = 8;
// Even a tiny float layer breaks a run of integer kernels, so each costs this much of the mean.
constexpr double kFixedCost = 0.25;
// Of one more bit for all the weights.
constexpr double kCostOfBit = 1.0 / 16;
// What error feedback leaves of the effect of rounding to the nearest code, as a rule.
constexpr double kNoiseAfterFeedback = 0.25;
// An effect may be missed, so each site counts for at least this much of the mean.
constexpr double kLeastEffect = 1e-9;

double share_of(const std::map<std::string, double>& shares, const std::string& node) {
  const auto found = shares.find(node);
  return found == shares.end() ? 0 : found->second;
}

double limit_of(int bits) { return std::exp2(bits - 1) - 1; }

}  // namespace

class Ladder::Builder {
 public:
  Builder(const Diagnosed& model, const Target& target, const LadderRules& rules)
      : in_(model), target_(target), rules_(rules), effects_(model.effects) {
    double total = 0;
    for (const SiteEffect& effect : effects_) total += effect.noise;
    const double least = kLeastEffect * (total + 1e-30) / static_cast<double>(effects_.size());
    for (size_t site = 0; site < effects_.size(); ++site) {
      effects_[site] = {effects_[site].noise + least, effects_[site].other_noise + least};
      add_site(site);
    }
    for (const State& node : nodes_) products_ += node.is_integer && node.work > 0 ? 1 : 0;
    fixed_cost_ = kFixedCost / std::max(products_, 1);
  }

  std::vector<Rung> build() && {
    rungs_.push_back({.noise = total_noise()});
    if (rules_.overrules_keys) climb(Fineness::kEightBits);
    climb(Fineness::kFloat);
    return std::move(rungs_);
  }

 private:
  struct State {
    std::string name;
    LayerSettings settings;
    double work;
    double weights;
    Fineness highest;
    bool is_integer = false;
    Fineness precision = Fineness::kAsGiven;
    std::vector<size_t> sites;
    std::vector<size_t> moves;
  };

  // Raises some nodes to one precision.
  struct Move {
    std::vector<size_t> nodes;
    Fineness precision;
    double worth = 0;  // its gain over its cost; 0 if it may not be made
  };

  Fineness highest_for(const std::string& name, const LayerSettings& settings) const {
    if (rules_.overrules_keys) return Fineness::kFloat;
    // Float activations go with weights of 8 bits, rounded to the nearest, by channel.
    const bool has_own_weights =
        settings.type != NumberType::kInt8 || settings.weight_bits < kUsualBits ||
        !settings.per_channel || settings.clip_weights ||
        (settings.given.rounding && settings.rounding != RoundingMethod::kNearest);
    const bool must_round = settings.given.activations && settings.ranges != Ranges::kNone;
    if (must_round || has_own_weights || in_.pinned.contains(name)) return Fineness::kAsGiven;
    return settings.given.weight_bits ? Fineness::kFloatActivations : Fineness::kFloat;
  }

  size_t node_of(const std::string& name) {
    const auto [place, is_new] = places_.try_emplace(name, nodes_.size());
    if (is_new) {
      const LayerSettings& settings = in_.layers.at(name);
      nodes_.push_back({name, settings, share_of(in_.work, name), share_of(in_.weights, name),
                        highest_for(name, settings)});
    }
    return place->second;
  }

  void add_site(size_t place) {
    const RoundingSite& site = in_.sites[place];
    std::vector<size_t>& nodes = nodes_at_.emplace_back();
    if (site.is_copy) return;
    for (const std::string& reader : site.readers) nodes.push_back(node_of(reader));
    const std::vector<size_t> readers = nodes;
    if (!site.maker.empty()) nodes.push_back(node_of(site.maker));
    for (const size_t node : nodes) {
      nodes_[node].sites.push_back(place);
      nodes_[node].is_integer |= !site.is_weight();
    }
    if (rules_.overrules_keys) add_move({readers, Fineness::kEightBits});
    add_move({nodes, Fineness::kFloatActivations});
    if (!site.is_weight()) return;
    if (target_.folds_scaled_codes) add_move({nodes, Fineness::kWideWeights});
    add_move({nodes, Fineness::kFloat});
  }

  void add_move(Move move) {
    for (const size_t node : move.nodes) nodes_[node].moves.push_back(moves_.size());
    moves_.push_back(std::move(move));
  }

  int weight_bits(const State& node) const {
    constexpr int kFloatBits = 32;
    const bool is_stored =
        node.precision < Fineness::kFloatActivations || target_.folds_scaled_codes;
    return node.precision == Fineness::kFloat || !is_stored
               ? kFloatBits
               : raised_to(node.precision, node.settings, rules_).weight_bits;
  }

  double weight_noise(size_t site) const {
    const State& node = nodes_[nodes_at_[site].front()];
    const bool is_float = node.precision >= Fineness::kFloatActivations;
    const LayerSettings now = raised_to(node.precision, node.settings, rules_);
    const double solved =
        !is_float && now.rounding != RoundingMethod::kNearest ? kNoiseAfterFeedback : 1;
    if (!is_float && now.weight_bits == node.settings.weight_bits) {
      return effects_[site].noise * solved;
    }
    if (node.precision == Fineness::kFloat) return 0;
    const double limit = std::min(limit_of(weight_bits(node)),
                                  is_float ? HUGE_VAL : static_cast<double>(target_.weight_limit));
    const double ratio = static_cast<double>(in_.sites[site].quantizer().codes.highest) / limit;
    return (is_float ? effects_[site].other_noise : effects_[site].noise) * ratio * ratio;
  }

  double site_noise(size_t site) const {
    if (nodes_at_[site].empty()) return 0;
    if (in_.sites[site].is_weight()) return weight_noise(site);
    const auto [lowest, highest] = std::ranges::minmax(
        nodes_at_[site], {}, [&](size_t node) { return nodes_[node].precision; });
    if (nodes_[lowest].precision >= Fineness::kFloatActivations) return 0;
    const IntegerRange codes = in_.sites[site].quantizer().codes;
    const double ratio = static_cast<double>(codes.highest - codes.lowest + 1) / 256;
    const bool is_widened = rules_.overrules_keys && nodes_[highest].precision > Fineness::kAsGiven;
    return effects_[site].noise * (is_widened ? ratio * ratio : 1);
  }

  double total_noise() const {
    double total = 0;
    for (size_t site = 0; site < effects_.size(); ++site) total += site_noise(site);
    return total;
  }

  bool has_left_integers(const State& node) const {
    return node.is_integer && node.precision >= Fineness::kFloatActivations;
  }

  // What the move's nodes, and the sites that they touch, count for now.
  struct Tally {
    double noise = 0;
    double cost = 0;
    double float_work = 0;
    int float_products = 0;
  };
  Tally tally(const Move& move) const {
    Tally sum;
    std::set<size_t> sites;
    for (const size_t place : move.nodes) {
      const State& node = nodes_[place];
      sites.insert(node.sites.begin(), node.sites.end());
      sum.cost += node.weights * weight_bits(node) * kCostOfBit;
      if (node.precision > Fineness::kAsGiven) sum.cost += fixed_cost_;
      if (!has_left_integers(node)) continue;
      sum.float_work += node.work;
      sum.float_products += node.work > 0 ? 1 : 0;
    }
    for (const size_t site : sites) sum.noise += site_noise(site);
    sum.cost += sum.float_work;
    return sum;
  }

  // Makes the move, and returns what that adds.
  Tally make(const Move& move) {
    const Tally before = tally(move);
    for (const size_t node : move.nodes) {
      nodes_[node].precision = std::max(nodes_[node].precision, move.precision);
    }
    const Tally after = tally(move);
    return {after.noise - before.noise, after.cost - before.cost,
            after.float_work - before.float_work, after.float_products - before.float_products};
  }

  double worth_of(const Move& move) {
    std::vector<Fineness> earlier;
    for (const size_t node : move.nodes) {
      if (move.precision > nodes_[node].highest) return 0;
      earlier.push_back(nodes_[node].precision);
    }
    const Tally added = make(move);
    for (size_t at = earlier.size(); at-- > 0;) nodes_[move.nodes[at]].precision = earlier[at];
    const bool takes_all = added.float_products > 0 && added.float_products == products_;
    if ((rules_.keeps_a_product && takes_all) ||
        (added.float_work > 0 && float_work_ + added.float_work > rules_.most_float + 1e-9)) {
      return 0;
    }
    return std::max(-added.noise, 0.0) / std::max(added.cost, fixed_cost_ / 1000);
  }

  void climb(Fineness ceiling) {
    const auto reconsider = [&](Move& move) {
      move.worth = move.precision <= ceiling ? worth_of(move) : 0;
    };
    std::ranges::for_each(moves_, reconsider);
    while (!moves_.empty()) {
      Move& best = *std::ranges::max_element(moves_, {}, &Move::worth);
      if (best.worth == 0) return;
      // Moves elsewhere may have used up the share that may be float.
      reconsider(best);
      if (best.worth == 0) continue;
      take(best);
      for (const size_t move : moves_near(best)) reconsider(moves_[move]);
    }
  }

  void take(const Move& move) {
    const Tally added = make(move);
    float_work_ += added.float_work;
    products_ -= added.float_products;
    Rung rung{
        {}, move.precision, rungs_.back().noise + added.noise, rungs_.back().cost + added.cost};
    // Little is left of a difference of sums that span many orders of magnitude.
    if (rung.noise < 1e-6 * last_sum_) rung.noise = last_sum_ = total_noise();
    for (const size_t node : move.nodes) rung.nodes.push_back(nodes_[node].name);
    rungs_.push_back(std::move(rung));
  }

  std::set<size_t> moves_near(const Move& move) const {
    std::set<size_t> moves;
    for (const size_t node : move.nodes) {
      for (const size_t site : nodes_[node].sites) {
        for (const size_t other : nodes_at_[site]) {
          moves.insert(nodes_[other].moves.begin(), nodes_[other].moves.end());
        }
      }
    }
    return moves;
  }

  const Diagnosed& in_;
  const Target& target_;
  const LadderRules& rules_;
  std::vector<SiteEffect> effects_;
  std::vector<State> nodes_;
  std::map<std::string, size_t> places_;
  std::vector<std::vector<size_t>> nodes_at_;  // by site
  std::vector<Move> moves_;
  std::vector<Rung> rungs_;
  double fixed_cost_ = 0;
  double float_work_ = 0;
  double last_sum_ = HUGE_VAL;
  int products_ = 0;  // that are still in integers
};

Ladder::Ladder(const Diagnosed& model, const Target& target, const LadderRules& rules)
    : rungs_(Builder(model, target, rules).build()) {}

size_t Ladder::reaching(double noise) const {
  const auto found = std::ranges::find_if(rungs_, [&](auto& rung) { return rung.noise <= noise; });
  return std::min(static_cast<size_t>(found - rungs_.begin()), size());
}

std::map<std::string, Fineness> Ladder::precisions(size_t count) const {
  std::map<std::string, Fineness> raised;
  for (const Rung& rung : std::span(rungs_).first(count + 1)) {
    for (const std::string& node : rung.nodes)
      raised[node] = std::max(raised[node], rung.precision);
  }
  return raised;
}

LayerSettings raised_to(Fineness precision, LayerSettings settings, const LadderRules& rules) {
  if (precision == Fineness::kAsGiven) return settings;
  if (rules.overrules_keys && settings.weight_bits < kUsualBits) {
    settings.weight_bits = kUsualBits;
    settings.clip_weights = false;
    settings.rounding = RoundingMethod::kNearest;
  }
  settings.activation_bits = kUsualBits;
  if (precision >= Fineness::kFloatActivations) {
    settings.ranges = Ranges::kNone;
    settings.per_channel = true;
    settings.clip_weights = false;
    settings.rounding = RoundingMethod::kNearest;
  }
  if (precision == Fineness::kWideWeights) settings.weight_bits = kWideWeightBits;
  return settings;
}

}  // namespace wring
