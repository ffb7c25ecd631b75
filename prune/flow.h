#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <unordered_map>

#include "core/graph/index.h"
#include "prune/trace.h"

namespace wring {

struct Axis {
  Size size;
  // Without a lane the axis cannot be cut. The lane repeats if the size is a multiple of its
  // length, as when heads are merged with a dynamic batch.
  Lane lane = kNoLane;
  Lane source = kNoLane;   // while the tensor is a view of a constant: that axis's first lane
  bool is_zeroed = false;  // in the masked model, whatever a cut would remove is zero
  // Where an axis without a lane comes from: a node, or else an input, if known.
  const Node* made_by = nullptr;
  const std::string* input = nullptr;

  bool has_lane() const { return lane != kNoLane; }
};
using Axes = std::vector<Axis>;

// A Reshape that splits an axis in several must choose one to carry the labels. It takes the first
// that was not refuted in an earlier pass. By node: how many were.
using Refutations = std::map<std::string, size_t>;

// One pass over a graph, as an operator's rule sees it. An input that the rule does not take stays
// whole, as does whatever it was computed from by shape arithmetic; so do all, if the rule fails.
class Flow {
 public:
  Flow(const Model& model, const Refutations& refutations);

  // Visits every node. Afterwards, refuted() names the Reshapes that should choose again.
  Trace run();
  const std::set<std::string>& refuted() const { return refuted_; }

  const Node& node() const { return *node_; }
  const GraphIndex& index() const { return index_; }
  Symbols& symbols() { return symbols_; }
  Trace& trace() { return trace_; }

  // The rule answers for every lane of an input that it takes. Absent if the rank is unknown.
  std::optional<Axes> take(size_t input);
  Axes take(size_t input, size_t rank);
  // The elements of a short integer vector or scalar, or null.
  const Sizes* sizes(size_t input);
  // The same, if they are fixed and no cut changes them.
  std::optional<std::vector<int64_t>> numbers(size_t input);
  // The node's `axes`, from an attribute or else `input`, in [0, rank); empty if it has neither.
  std::optional<std::vector<size_t>> listed_axes(size_t input, size_t rank);
  // The value of a constant of one element.
  std::optional<double> scalar(size_t input) const;

  // Fills in the sizes that only the model's types know.
  void refine(Axes& axes, size_t output = 0) const;
  void give(Axes axes, size_t output = 0);
  void give_sizes(Sizes sizes);
  // Whether nothing reads any output but the first.
  bool has_one_result() const;

  // An axis of this node's making, without a lane.
  Axis plain(Size size) const { return {.size = std::move(size), .made_by = node_}; }
  Axis unknown() { return plain(symbols_.unknown()); }

  const Labels& labels(Lane lane) const { return trace_.lanes[lane]; }
  Lane add_lane(Labels labels);
  Lane new_lane(int64_t length);
  // Each label `each` times over, and all that `times` times.
  Lane repeat(Lane lane, int64_t each, int64_t times);
  // The same labels, each covering a dynamic number of neighbouring indices; and that number, or 1.
  Lane stretch(Lane lane, const Size& each);
  Size stretch_of(Lane lane) const;
  // Whether it has a lane with a label for each index. Any other lane is pinned.
  bool is_indexable(Axis& axis);

  // Axes of one size, which must lose the same indices. The result is no view.
  Axis tie(const Axis& a, const Axis& b);
  Axis broadcast(const Axis& a, const Axis& b);
  // Keeps the axis whole, because this node `does` something: "normalizes across them".
  void pin(const Axis& axis, std::string_view does = "cannot do without any of them");
  // If the axis views a constant, notes its role and that it is zeroed.
  void use(Axis& axis, MemberRole role);
  void count_products(const Axes& axes);

  // Has a cut set an integer input to `wanted`, which is its present value but for the lanes.
  void rewrite(size_t input, Sizes wanted);
  void rewrite(Trace::Rewrite rewrite);

  // For Reshape: `lane` is this node's choice among the factors of an axis, and not the last.
  struct Choice {
    const Node* reshape;
    size_t axis;
    size_t length;
  };
  size_t times_refuted() const;
  void offer(Lane lane, const Choice& choice) { choices_.emplace(lane, choice); }
  const Choice* choice_of(Lane lane) const;
  void refute(Lane lane);

 private:
  struct Value {
    std::optional<Axes> axes;
    std::optional<Sizes> sizes;
  };

  Value& value(const std::string& tensor);
  Value label_constant(const std::string& name, const Tensor& constant);
  std::optional<Axes> declared_axes(const std::string& tensor);
  void visit(const Node& node);
  void complete_outputs();
  bool evaluate_sizes();
  void pin_lane(Lane lane, std::string reason);
  void pin_value(const Value& value, bool axes, bool sizes, const std::string& reason);

  const Model& model_;
  const Refutations& refutations_;
  GraphIndex index_;
  Symbols symbols_;
  Trace trace_;
  std::unordered_map<std::string, Value> values_;
  std::unordered_map<Lane, Size> stretches_;
  std::unordered_map<Lane, Choice> choices_;
  std::set<std::string> refuted_;

  const Node* node_ = nullptr;
  std::vector<bool> axes_taken_;  // by input
  std::vector<bool> sizes_taken_;
};

// `axis` in [0, rank), or absent if it is out of range.
std::optional<size_t> axis_within(int64_t axis, size_t rank);

// The same axes, after arithmetic: no longer views, and zeroed only if it keeps zeros.
Axes computed(Axes axes, bool keeps_zeros = true);

}  // namespace wring
