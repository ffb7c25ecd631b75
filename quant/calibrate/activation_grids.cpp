#include "quant/calibrate/activation_grids.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/math.h"
#include "quant/calibrate/calibrator.h"

namespace wring {
namespace {

// Masks are written as -1e9 or beyond, and no trained activation comes near.
constexpr float kMaskMagnitude = 1e9F;

// Room for values beyond those seen costs a float nothing, and 16-bit integers one bit.
constexpr double kHeadroom = 2;

// Sets of tensors, each known by one of its members.
class Groups {
 public:
  const std::string& leader(const std::string& tensor) const {
    const auto parent = parents_.find(tensor);
    return parent == parents_.end() ? tensor : leader(parent->second);
  }

  void join(const std::string& tensor, const std::string& other) {
    if (leader(tensor) != leader(other)) parents_.emplace(leader(tensor), leader(other));
  }

 private:
  std::map<std::string, std::string> parents_;
};

class GridChooser {
 public:
  GridChooser(const Placement& placement, const PlacementInput& input, const Observations& seen)
      : tensors_(placement.tensors), in_(input), seen_(seen) {
    for (const auto& [name, placed] : tensors_) {
      if (!placed.copy_of.empty() && same_format(name, placed.copy_of)) {
        groups_.join(name, placed.copy_of);
        copied_.insert(placed.copy_of);
      }
    }
    for (const std::vector<Mention>& tie : in_.options.ties) join(tie);
  }

  std::map<std::string, Quantizer> choose() const {
    std::map<std::string, Interval> ranges;
    for (const auto& [name, placed] : tensors_) {
      if (placed.is_dynamic) continue;
      // What a MaxPool drops, nobody reads; only its copy's range matters.
      if (copied_.contains(name) && is_only_copied(name)) continue;
      Interval& range = ranges[groups_.leader(name)];
      range = range.hull(calibrated_range(name, placed.settings, in_, seen_));
    }
    std::map<std::string, Quantizer> shared = given_grids(ranges);
    for (const auto& [leader, range] : ranges) {
      const bool is_asymmetric = format(leader).symmetry == Symmetry::kAsymmetric;
      shared.try_emplace(leader,
                         as_quantizer(fit_grid(range, format(leader)),
                                      is_asymmetric ? Ranging::kAsymmetric : Ranging::kSymmetric));
    }
    std::map<std::string, Quantizer> grids;
    const Quantizer dynamic = dynamic_quantizer();
    for (const auto& [name, placed] : tensors_) {
      grids[name] = placed.is_dynamic ? dynamic : shared.at(groups_.leader(name));
    }
    return grids;
  }

 private:
  NumberFormat format(const std::string& tensor) const {
    return grid_format(tensors_.at(tensor).settings, in_.target);
  }

  bool same_format(const std::string& a, const std::string& b) const {
    return format(a).key() == format(b).key();
  }

  bool is_only_copied(const std::string& tensor) const {
    const Node* reader = in_.index.sole_consumer(tensor);
    return reader != nullptr && reader->outputs.size() == 1;
  }

  // Members that calibration left float are passed over.
  void join(const std::vector<Mention>& tie) {
    const Mention* first = nullptr;
    for (const Mention& member : tie) {
      if (!tensors_.contains(member.text)) continue;
      if (first == nullptr) first = &member;
      if (!same_format(first->text, member.text)) {
        throw InputError(
            "{}: '{}' and '{}' cannot share a scale; give their layers the same "
            "activation_bits and activations",
            member.where, first->text, member.text);
      }
      groups_.join(member.text, first->text);
    }
  }

  // With a scale alone, zero keeps the place among the codes that calibration gave it.
  Grid given_grid(const GivenScale& given, const Interval& calibrated) const {
    const NumberFormat own_format = format(given.tensor.text);
    Grid grid = fit_grid(given.range.value_or(calibrated), own_format);
    if (given.range) return grid;
    if (given.scales.size() != 1) {
      throw InputError("{}: an activation has one scale, not {}", given.tensor.where,
                       given.scales.size());
    }
    grid.scale = given.scales[0];
    const IntegerRange allowed =
        own_format.symmetry == Symmetry::kSigned ? IntegerRange{0, 0} : grid.codes;
    grid.zero_point = given.zero_point.value_or(grid.zero_point);
    if (grid.zero_point < allowed.lowest || grid.zero_point > allowed.highest) {
      throw InputError("{}: on {}, the zero point must be from {} to {}", given.tensor.where,
                       in_.target.name, allowed.lowest, allowed.highest);
    }
    return grid;
  }

  std::map<std::string, Quantizer> given_grids(
      const std::map<std::string, Interval>& ranges) const {
    std::map<std::string, Quantizer> grids;
    for (const GivenScale& given : in_.options.scales) {
      if (!tensors_.contains(given.tensor.text)) continue;
      const std::string& leader = groups_.leader(given.tensor.text);
      const Quantizer quantizer =
          as_quantizer(given_grid(given, ranges.at(leader)), Ranging::kFixed);
      if (!grids.try_emplace(leader, quantizer).second) {
        throw InputError(
            "{}: '{}' shares its scale with a tensor that was given one already; "
            "give only one of them",
            given.tensor.where, given.tensor.text);
      }
    }
    return grids;
  }

  const std::map<std::string, PlacedTensor>& tensors_;
  const PlacementInput& in_;
  const Observations& seen_;
  Groups groups_;
  std::set<std::string> copied_;
};

RangeQuestion question_about(const std::string& tensor, const LayerSettings& settings,
                             const PlacementInput& input) {
  const NumberFormat format = grid_format(settings, input.target);
  return {settings.calibrator, format.bits, format.symmetry, settings.percentile,
          relevant_values(tensor, input.index)};
}

}  // namespace

NumberFormat grid_format(const LayerSettings& settings, const Target& target) {
  if (settings.has_small_floats()) return find_number_format(name_of(settings.type));
  const Symmetry asked = settings.symmetric ? Symmetry::kSymmetric : Symmetry::kAsymmetric;
  return integer_format(target.activation_type, bits_of_activations(settings),
                        target.needs_symmetric_activations ? Symmetry::kSigned : asked);
}

std::string unfitness(const TensorStats& stats) {
  const Histogram& histogram = stats.histogram;
  if (finite_count(histogram) == 0) {
    return histogram.nans + histogram.infinities > 0
               ? "was never finite on the calibration data"
               : "was never computed, or was always empty, on the calibration data";
  }
  return std::max(-histogram.min, histogram.max) >= kMaskMagnitude
             ? "holds values as large as a mask's"
             : "";
}

Interval calibrated_range(const std::string& tensor, const LayerSettings& settings,
                          const PlacementInput& input, const Observations& seen) {
  if (const Tensor* constant = input.index.constant(tensor)) {
    return {reduce(ReduceOp::kMin, *constant, all_axes(*constant)).item<double>(),
            reduce(ReduceOp::kMax, *constant, all_axes(*constant)).item<double>()};
  }
  if (seen.ranges.contains(tensor)) return seen.ranges.at(tensor);
  const RangeQuestion question = question_about(tensor, settings, input);
  if (const auto known = seen.answers.find(tensor);
      known != seen.answers.end() && known->second.first == question) {
    return known->second.second;
  }
  const TensorStats& stats = seen.stats.at(tensor);
  const Distribution values(stats.histogram, question.relevant);
  if (values.range().magnitude() == 0) return {0, 0};
  if (settings.type != NumberType::kInt8) {
    return Interval{kHeadroom * values.range().low, kHeadroom * values.range().high}.clamped_to(
        question.relevant);
  }
  const Interval chosen =
      find_calibrator(question.calibrator)
          .choose({stats, values, grid_format(settings, input.target), settings.percentile,
                   seen.weights.contains(tensor) ? &seen.weights.at(tensor) : nullptr});
  // A percentile of a tensor that is nearly always zero would keep nothing.
  return chosen.magnitude() > values.range().magnitude() * 1e-6 ? chosen : values.range();
}

void calibrate_ahead(const Placement& placement, const PlacementInput& input, const Divide& divide,
                     Observations& seen) {
  std::vector<std::string> tensors;
  for (const auto& [name, stats] : seen.stats) {
    if (placement.tensors.contains(name) && unfitness(stats).empty()) tensors.push_back(name);
  }
  const auto settings = [&](size_t at) { return placement.tensors.at(tensors[at]).settings; };
  const std::vector<Tensors> ranges =
      divide("choosing ranges", std::ssize(tensors), [&](int64_t at) {
        const auto [low, high] = calibrated_range(tensors[at], settings(at), input, seen);
        return Tensors{Tensor::scalar(low), Tensor::scalar(high)};
      });
  for (size_t at = 0; at < tensors.size(); ++at) {
    seen.answers[tensors[at]] = {question_about(tensors[at], settings(at), input),
                                 {ranges[at][0].item<double>(), ranges[at][1].item<double>()}};
  }
}

Interval relevant_values(const std::string& tensor, const GraphIndex& index) {
  Interval relevant = Interval::everything();
  const Node* reader = index.sole_consumer(tensor);
  if (reader != nullptr && reader->op == "HardSwish") relevant.low = -3;
  if (reader != nullptr && reader->op == "HardSigmoid" && reader->real("alpha", 0.2F) > 0) {
    const double slope = reader->real("alpha", 0.2F);
    const double offset = reader->real("beta", 0.5F);
    relevant = Interval{-offset / slope, (1 - offset) / slope}.hull({0, 0});
  }
  return relevant;
}

std::map<std::string, Quantizer> choose_activation_grids(const Placement& placement,
                                                         const PlacementInput& input,
                                                         const Observations& seen) {
  return GridChooser(placement, input, seen).choose();
}

}  // namespace wring
