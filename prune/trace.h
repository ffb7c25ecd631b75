#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "prune/groups.h"
#include "prune/sizes.h"

// What following every channel through a graph reveals. Each index of a float constant's axes gets
// a label, operators carry labels to their outputs, and labels that meet are tied into one unit.
namespace wring {

using Label = int32_t;
using Labels = std::vector<Label>;

struct Trace {
  // With `blocks` above 1, the lane has that many labels for each index; see Member::blocks.
  struct ConstantAxis {
    std::string constant;
    int64_t axis = 0;
    Lane lane = kNoLane;
    int64_t blocks = 1;
  };
  struct Use {
    ConstantAxis place;
    std::string node;
    MemberRole role;
    Lane seen;  // the axis as it reaches the node
  };
  struct Pin {
    Lane lane;
    std::string reason;
  };
  // The lane's equal blocks must stay equal.
  struct Balance {
    Lane lane;
    int64_t blocks;
  };
  // Integers that a node reads: what they would become in a cut, and what they must become.
  struct Rewrite {
    std::string node;
    std::optional<size_t> input;
    std::string attribute;  // it takes the value, or goes if an input does
    Sizes present;
    Sizes wanted;
  };

  std::vector<Labels> lanes;
  DisjointSets ties;                       // of labels
  std::map<Lane, ConstantAxis> constants;  // by the lane that each began with
  std::vector<Use> uses;                   // in execution order
  std::vector<Pin> pins;                   // likewise: lanes that must stay whole
  std::vector<Balance> balances;
  std::vector<Lane> heads;
  std::vector<Rewrite> rewrites;
  // By node: the lanes that its multiply-adds are proportional to.
  std::map<std::string, std::vector<Lane>> products;
};

Trace trace_channels(const Model& model);

struct CutPlan {
  struct Place {
    int32_t group = -1;  // none if no layer makes it, and then it stays
    int32_t unit = 0;
  };
  Trace trace;
  std::vector<Place> places;  // by label
};

}  // namespace wring
