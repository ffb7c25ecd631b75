#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "compression/effect/fidelity.h"
#include "compression/quantize/quantization.h"
#include "quant/effect/ladder.h"

namespace wring {

// How a candidate did, in any one unit of noise.
struct Judgement {
  double noise = 0;
  double allowed = 0;  // the noise that would meet the goal; a guess, but on the right side

  bool holds() const { return noise <= allowed; }
};

// A collective. `trial` says in a few words what is tried.
using JudgeCandidate = std::function<Judgement(const std::string& trial, const Model& candidate)>;

// Treats the roundings that harm a quantized model most, by the cheapest means, until a judge is
// content. The means are tried in the order of these methods, each a collective.
class Repair {
 public:
  // Measures the effects in `start`, which `calibration` made with `options`, and which departs so
  // from the float model. `calibration` must outlive this object.
  Repair(const Calibration& calibration, QuantizeOptions options, QuantizedModel start,
         const Departure& departure, Judgement standing, JudgeCandidate judge, LadderRules rules);

  // Whether smoothing the inputs of convolutions may save enough layers from float to be tried.
  bool might_gain_by_smoothing() const;

  // It costs no time where a target has it, so it is taken wherever it helps.
  void range_dynamically();
  // It costs only the step's time, and is taken if it saves enough layers from float.
  void solve_weights(RoundingMethod method);
  // Raises as few layers as meet the goal.
  void raise_layers();
  // Raises further layers while each removes much of the noise for very little.
  void take_bargains();
  // With no trial. False if none is left.
  bool raise_more(size_t rungs);

  const Judgement& standing() const { return chosen_.standing; }
  // Which give the result with no repair.
  QuantizeOptions options() const { return options_at(chosen_.rungs); }
  // A collective: the model that was chosen. Unlike what options() give, no rounding in it makes up
  // for an earlier layer's error.
  QuantizedModel finish();

  // "float activations in 2 layers (a, b)"; "" if nothing was done.
  std::string describe() const;
  // Adds what was raised, and the effects that are left, to an outcome of finish().
  void record(StepOutcome& outcome) const;

 private:
  struct Attempt {
    size_t rungs = 0;
    Judgement standing;
    double foretold = 0;  // the noise that the effects gave for it
  };

  QuantizeOptions options_at(size_t rungs) const;
  QuantizedModel candidate(size_t rungs);
  double cost_of_goal(const Ladder& ladder) const;
  size_t with_bargains(size_t count) const;
  bool is_near_goal() const;
  Attempt attempt(const std::string& trial, size_t rungs);
  // The noise that the effects must foretell, going by `last`, for the goal to be met.
  double wanted_after(const Attempt& last) const;
  std::optional<size_t> next_count(const Attempt& last, size_t least, int trials) const;
  std::map<std::string, double> samples_for_each_column() const;
  std::vector<std::string> harmful_weights(const std::map<std::string, double>& needs) const;
  void rebuild_ladder() { ladder_.emplace(found_, calibration_.context().target, rules_); }

  const Calibration& calibration_;
  QuantizeOptions given_;
  JudgeCandidate judge_;
  LadderRules rules_;
  Diagnosed found_;  // with the settings that dynamic ranges and error feedback have changed
  std::optional<Ladder> ladder_;
  std::set<std::string> dynamic_;
  std::set<std::string> solved_;
  int64_t samples_to_solve_on_ = 0;  // 0 for all
  double slack_ = 0;  // for the noise of what the user's keys keep from being treated
  Attempt chosen_;
  std::optional<QuantizedModel> latest_;  // of the last trial, while that is the chosen one
  std::optional<Model> solution_;         // that trials borrow their rounding from
};

}  // namespace wring
