#include "quant/qat/range_method.h"

#include <algorithm>
#include <deque>

#include "core/base/error.h"
#include "core/base/text.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// A weight's greatest magnitude, in each channel or in all, is its last code.
class WeightAbsMax : public RangeMethod {
 public:
  explicit WeightAbsMax(const RangeSetup& setup, bool by_channel = false)
      : calibrated_(setup.calibrated), by_channel_(by_channel && calibrated_.scale.rank() > 0) {}

  Tensor round(Tensor x, const Tensor& parameter) const final {
    return round_straight_through(x, grid(x, parameter));
  }

  Quantizer grid(const Tensor& x, const Tensor& /*parameter*/) const final {
    const auto axes = by_channel_ ? axes_but(x, calibrated_.axis) : all_axes(x);
    Tensor scale = reduce(ReduceOp::kAbsMax, detach(x), axes, false) /
                   Tensor::scalar(static_cast<float>(calibrated_.codes.highest));
    Quantizer result = calibrated_;
    result.scale =
        broadcast_to(map(MapOp::kClamp, std::move(scale), {kSmallestScale, kLargestScale}),
                     calibrated_.scale.shape());
    return result;
  }

 private:
  Quantizer calibrated_;
  bool by_channel_;
};

class ChannelWiseAbsMax final : public WeightAbsMax {
 public:
  explicit ChannelWiseAbsMax(const RangeSetup& setup) : WeightAbsMax(setup, true) {}
};

// An activation's grid that is fitted anew after each step.
class FollowingRange : public RangeMethod {
 public:
  explicit FollowingRange(const RangeSetup& setup)
      : calibrated_(setup.calibrated),
        quantizer_(calibrated_),
        bounds_(setup.bounds),
        format_(format_of(quantizer_)) {
    format_.symmetry = is_centred(quantizer_) ? Symmetry::kSigned : Symmetry::kAsymmetric;
  }

  bool follows_extremes() const final { return true; }

  void follow(Interval seen) final { fit(next_range(seen)); }

  std::vector<double> state() const final {
    if (!fitted_to_) return {};
    std::vector<double> state = history();
    state.insert(state.begin(), {fitted_to_->low, fitted_to_->high});
    return state;
  }

  void restore(std::span<const double> state) final {
    if (state.empty()) {
      quantizer_ = calibrated_;
      fitted_to_.reset();
      return start_history();
    }
    fit({state[0], state[1]});
    restore_history(state.subspan(2));
  }

  Tensor round(Tensor x, const Tensor& /*parameter*/) const final {
    return round_straight_through(x, quantizer_);
  }

  Quantizer grid(const Tensor& /*x*/, const Tensor& /*parameter*/) const final {
    return quantizer_;
  }

 protected:
  // The range that the present grid was fitted to.
  Interval range() const {
    const Interval span = as_grid(quantizer_).span();
    return is_centred(quantizer_) ? Interval{-span.high, span.high} : span;
  }

 private:
  virtual Interval next_range(Interval seen) = 0;
  // What next_range() remembers.
  virtual std::vector<double> history() const { return {}; }
  virtual void restore_history(std::span<const double> /*history*/) {}
  virtual void start_history() {}

  void fit(Interval range) {
    const Grid fitted = fit_grid(range.clamped_to(bounds_), format_);
    quantizer_ = as_quantizer(fitted.narrowed_to(bounds_), quantizer_.ranging);
    fitted_to_ = range;
  }

  Quantizer calibrated_;
  Quantizer quantizer_;
  std::optional<Interval> fitted_to_;  // absent while the grid is the calibrated one
  Interval bounds_;
  NumberFormat format_;
};

class AbsMax final : public FollowingRange {
 public:
  using FollowingRange::FollowingRange;

 private:
  Interval next_range(Interval seen) override { return seen; }
};

// The calibrated range counts as the first step's.
class MovingAverageAbsMax final : public FollowingRange {
 public:
  explicit MovingAverageAbsMax(const RangeSetup& setup)
      : FollowingRange(setup), rate_(setup.options.moving_rate), sum_(range()) {}

 private:
  Interval next_range(Interval seen) override {
    weight_ = rate_ * weight_ + 1;
    sum_ = {rate_ * sum_.low + seen.low, rate_ * sum_.high + seen.high};
    return {sum_.low / weight_, sum_.high / weight_};
  }

  std::vector<double> history() const override { return {sum_.low, sum_.high, weight_}; }
  void restore_history(std::span<const double> history) override {
    sum_ = {history[0], history[1]};
    weight_ = history[2];
  }
  void start_history() override {
    sum_ = range();
    weight_ = 1;
  }

  double rate_;
  Interval sum_;
  double weight_ = 1;
};

// The greatest of the last `size` values. It keeps only those that may yet become that.
class WindowMaximum {
 public:
  explicit WindowMaximum(int64_t size) : size_(size) {}

  double add(double value) {
    while (!descending_.empty() && descending_.back().second <= value) descending_.pop_back();
    descending_.emplace_back(++added_, value);
    if (added_ - descending_.front().first >= size_) descending_.pop_front();
    return descending_.front().second;
  }

  void clear() {
    descending_.clear();
    added_ = 0;
  }

  void append_to(std::vector<double>& history) const {
    history.push_back(static_cast<double>(descending_.size()));
    for (const auto& [when, value] : descending_) {
      history.insert(history.end(), {static_cast<double>(when), value});
    }
  }

  // Returns the rest of `history`.
  std::span<const double> restore(std::span<const double> history) {
    descending_.resize(static_cast<size_t>(history[0]));
    size_t at = 1;
    for (auto& [when, value] : descending_) {
      added_ = when = static_cast<int64_t>(history[at++]);
      value = history[at++];
    }
    return history.subspan(at);
  }

 private:
  int64_t size_;
  int64_t added_ = 0;
  std::deque<std::pair<int64_t, double>> descending_;
};

// Here too the calibrated range counts as the first step's.
class RangeAbsMax final : public FollowingRange {
 public:
  explicit RangeAbsMax(const RangeSetup& setup)
      : FollowingRange(setup), below_(setup.options.window_size), above_(below_) {
    next_range(range());
  }

 private:
  Interval next_range(Interval seen) override {
    return {-below_.add(-seen.low), above_.add(seen.high)};
  }

  std::vector<double> history() const override {
    std::vector<double> history;
    below_.append_to(history);
    above_.append_to(history);
    return history;
  }
  void restore_history(std::span<const double> history) override {
    above_.restore(below_.restore(history));
  }
  void start_history() override {
    below_.clear();
    above_.clear();
    next_range(range());
  }

  WindowMaximum below_;
  WindowMaximum above_;
};

// A scale that is learned as calibrated * exp(kLogStep * parameter), while the zero point stays.
//
// Scales span many orders of magnitude, so no one rate suits them as they are: Adam, which moves
// every parameter by about the rate, would throw a weight's scale through zero. Their logarithms
// all have one unit. With this step and kRangeRateMultiplier, SGD descends on the logarithm at the
// weights' rate, and Adam moves it by ten times that, as it moves a weight of 0.1 in proportion.
class LearnedRange : public RangeMethod {
 public:
  explicit LearnedRange(const RangeSetup& setup) : calibrated_(setup.calibrated) {
    if (calibrated_.scale.rank() > 0) return;
    Grid widest = as_grid(calibrated_);
    widest.scale = kLargestScale;
    largest_ = widest.narrowed_to(setup.bounds).scale;
  }

  Tensor initial_parameter() const final {
    return full(calibrated_.scale.shape(), 0, DType::kFloat32);
  }

  Quantizer grid(const Tensor& /*x*/, const Tensor& parameter) const final {
    Quantizer result = calibrated_;
    result.scale =
        map(MapOp::kClamp, map(MapOp::kExp, detach(parameter) * kLogStep) * calibrated_.scale,
            {kSmallestScale, largest_});
    return result;
  }

 protected:
  static constexpr double kLogStep = 0.1;

 private:
  Quantizer calibrated_;
  float largest_ = kLargestScale;
};

// Esser et al., arXiv 1902.08153: rounded and clipped values both move the scale.
class Lsq final : public LearnedRange {
 public:
  using LearnedRange::LearnedRange;

  Tensor round(Tensor x, const Tensor& parameter) const override {
    Quantizer quantizer = grid({}, parameter);
    // The gradient passes the bounds, so that a scale which has met one can come back.
    quantizer.scale = with_gradient(quantizer.scale, {parameter},
                                    [scale = quantizer.scale](const Tensor& gradient) {
                                      return Tensors{gradient * scale * kLogStep};
                                    });
    return quantized_values(x, quantizer);
  }
};

// Choi et al., arXiv 1805.06085: only clipped values move the range.
class Pact final : public LearnedRange {
 public:
  using LearnedRange::LearnedRange;

  Tensor round(Tensor x, const Tensor& parameter) const override {
    const Quantizer quantizer = grid({}, parameter);
    const Tensor input = detach(x);
    const Tensor output = quantized_values(input, quantizer);
    // In steps, since reading the scale would wait for a GPU.
    const auto zero = quantizer.zero_point.item<double>();
    const MapScalars span = {static_cast<double>(quantizer.codes.lowest) - zero,
                             static_cast<double>(quantizer.codes.highest) - zero};
    return with_gradient(output, {x, parameter}, [=](const Tensor& gradient) {
      const Tensor inside = map_list(MapOp::kClampGrad, {input / quantizer.scale, gradient}, span);
      // A clipped value's output is an end of the range, which is proportional to the scale.
      const Tensor pull = (gradient - inside) * output;
      return Tensors{inside, reduce(ReduceOp::kSum, pull, all_axes(pull), false) * kLogStep};
    });
  }
};

struct Entry {
  std::string name;
  std::unique_ptr<RangeMethod> (*make)(const RangeSetup&);
};

template <typename Method>
std::unique_ptr<RangeMethod> make(const RangeSetup& setup) {
  return std::make_unique<Method>(setup);
}

std::unique_ptr<RangeMethod> make_none(const RangeSetup& /*setup*/) { return nullptr; }

std::vector<Entry> weight_methods() {
  return {{"channel_wise_abs_max", make<ChannelWiseAbsMax>},
          {"abs_max", make<WeightAbsMax>},
          {"lsq", make<Lsq>},
          {"fixed", make_none}};
}

std::vector<Entry> activation_methods() {
  return {{"moving_average_abs_max", make<MovingAverageAbsMax>},
          {"range_abs_max", make<RangeAbsMax>},
          {"abs_max", make<AbsMax>},
          {"pact", make<Pact>},
          {"lsq", make<Lsq>},
          {"fixed", make_none}};
}

std::vector<std::string> names_of(const std::vector<Entry>& methods) {
  std::vector<std::string> names(methods.size());
  std::ranges::transform(methods, names.begin(), &Entry::name);
  return names;
}

std::unique_ptr<RangeMethod> make_named(const std::vector<Entry>& methods, const std::string& name,
                                        const RangeSetup& setup) {
  const auto found = std::ranges::find(methods, name, &Entry::name);
  if (found != methods.end()) return found->make(setup);
  throw InputError("no range method is called '{}'; {}", name, suggest(name, names_of(methods)));
}

}  // namespace

std::vector<std::string> weight_range_names() { return names_of(weight_methods()); }
std::vector<std::string> activation_range_names() { return names_of(activation_methods()); }

std::unique_ptr<RangeMethod> make_weight_method(const RangeSetup& setup) {
  return make_named(weight_methods(), setup.options.weight_ranges, setup);
}

std::unique_ptr<RangeMethod> make_activation_method(const RangeSetup& setup) {
  return make_named(activation_methods(), setup.options.activation_ranges, setup);
}

bool is_centred(const Quantizer& quantizer) {
  return quantizer.ranging == Ranging::kSymmetric &&
         quantizer.zero_point.item<int64_t>() != quantizer.codes.lowest;
}

Tensor round_straight_through(const Tensor& x, const Quantizer& quantizer) {
  return with_gradient(quantized_values(detach(x), quantizer), {x},
                       [](const Tensor& gradient) { return Tensors{gradient}; });
}

}  // namespace wring
