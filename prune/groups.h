#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/graph/graph.h"

// The channels of a model that must go together, and how to remove them.
//
// A unit is the least that can be removed: one channel with all that is tied to it, or one head.
// A group is a set of units that lie in the same tensors, so that any of them saves as much as any
// other. A layer that is split or concatenated may have its channels in several groups.
namespace wring {

enum class GroupKind : uint8_t {
  kChannels,
  kFeedForward,  // can be cut, and is made and read by dense layers alone
  kHeads,
};
const char* name_of(GroupKind kind);  // "channels", "feed-forward", "heads"

enum class MemberRole : uint8_t {
  kFilter,     // the output axis of a convolution, dense layer or embedding table
  kDepthwise,  // the filters of a depthwise convolution
  kInput,      // the input axis of the layer that reads the units
  kBias,       // added to the units, by a layer, a normalization or an Add
  kNormGain,   // of BatchNormalization or InstanceNormalization
  kScale,      // any other factor
  kOther,      // statistics, slopes, divisors, quantizers' grids, masks: cut, but never zeroed
};

// One axis of a constant of the main graph, as one node uses it. A shared weight is a member once
// for each node. Identity, Transpose, quantizers and masks may lie between constant and node.
struct Member {
  std::string constant;
  std::string node;  // "" for kOther
  MemberRole role = MemberRole::kOther;
  int64_t axis = 0;
  // Above 1 for axis 1 of a grouped convolution's weight, whose axis 0 is that many blocks. Index i
  // is then position i % dim(1) in block i / dim(1).
  int64_t blocks = 1;
  // For each unit, ascending; it may have none here. For kInput, they are also the layer's input
  // channels or columns.
  std::vector<std::vector<int64_t>> indices;
};

struct Group {
  // Its first producing node. If that starts several groups, "#1", "#2"... follow.
  std::string name;
  GroupKind kind = GroupKind::kChannels;
  int64_t units = 0;
  int64_t width = 1;  // the output channels that a unit has in its first producing node
  // The units form this many equal runs, and a cut keeps as many of each run as of any other, and
  // at least one. Above 1 only around grouped convolutions: the sizes of a Split are rewritten.
  int64_t granularity = 1;
  std::string whole_because;    // empty if it can be cut
  std::vector<Member> members;  // in execution order, kOther last; at least one kFilter

  bool is_prunable() const { return whole_because.empty(); }
};

struct CutPlan;

struct ChannelGroups {
  std::vector<Group> groups;  // in the execution order of their first producers
  std::shared_ptr<const CutPlan> plan;
};

// Takes time linear in the graph. It first gives layers their own
// copies of constants that they share by accident, which changes no result and no node's name. The
// groups hold for the model as it leaves this call, and for copies whose constants have other
// values; after adding or removing nodes, find them again. Quantizers and masks change no group's
// name or numbering.
ChannelGroups find_groups(Model& model);

// For each group, the units that stay, ascending: all of them if the group stays whole. The
// functions below throw Error for a choice that a group does not allow.
using KeptUnits = std::vector<std::vector<int64_t>>;
KeptUnits all_units(const ChannelGroups& groups);

// The `count` units with the highest scores that the granularity allows, ascending. Ties go to the
// earlier. `count` is a positive multiple of the granularity.
std::vector<int64_t> best_units(const Group& group, const std::vector<double>& scores,
                                int64_t count);

// [units, elements]: each unit's part of `values`, a host tensor shaped as the member's constant,
// such as the constant itself or its gradient. Shorter rows end in zeros.
Tensor unit_rows(const Member& member, const Tensor& values);

// The model without the other units, with its types up to date. What is kept stays in order. Nodes,
// their outputs and weights keep their names.
Model cut(const Model& model, const ChannelGroups& groups, const KeptUnits& kept);

// By constant: float32 zeros and ones, in its shape (a broadcast view). With its constants times
// these, the uncut model gives the cut model's outputs. Units are zeroed both where they are made
// and where they are read. Constants that lose nothing are left out.
NamedTensors unit_masks(const Model& model, const ChannelGroups& groups, const KeptUnits& kept);

// For each layer that loses some of its input channels or columns, by node: those that stay,
// ascending.
std::map<std::string, std::vector<int64_t>> kept_inputs(const ChannelGroups& groups,
                                                        const KeptUnits& kept);

// What a cut would cost, from the number of units that each group keeps. Exact, attention's
// products included, and a few operations for each layer. Threads may share it.
class CutCost {
 public:
  // `multiply_adds` is the uncut model's, by node, from count_multiply_adds.
  CutCost(const Model& model, const ChannelGroups& groups,
          const std::map<std::string, int64_t>& multiply_adds);

  // With a `group`, of only the layers whose size it has a part in.
  int64_t multiply_adds(const std::vector<int64_t>& counts, std::optional<size_t> group = {}) const;
  // As count_parameters, but blind to the few int32 shape constants that a cut replaces.
  int64_t parameters(const std::vector<int64_t>& counts, std::optional<size_t> group = {}) const;

 private:
  // The fraction of an axis that stays: fixed + the sum of counts[group] * share.
  struct Extent {
    double fixed = 0;
    std::vector<std::pair<size_t, double>> shares;
  };
  struct Term {
    int64_t uncut = 0;
    std::vector<Extent> extents;
  };
  struct Sum {
    std::vector<Term> terms;
    std::vector<std::set<size_t>> terms_of_group;

    int64_t total(const std::vector<int64_t>& counts, std::optional<size_t> group) const;
  };

  Sum multiply_adds_;
  Sum parameters_;
};

}  // namespace wring
