#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "quant/effect/rounding_sites.h"

namespace wring {

// How finely a node computes. Each step costs time or bytes, and takes some rounding away.
enum class Fineness : uint8_t {
  kAsGiven,
  kEightBits,
  kFloatActivations,
  kWideWeights,  // of 16 bits, beside float activations
  kFloat,
};

struct LadderRules {
  // A budget outranks the step's other keys, and asks for 8 bits everywhere before any float.
  bool overrules_keys = false;
  double most_float = 1;  // the share of the multiply-adds that may leave the integers
  bool keeps_a_product = false;
};

// What a quantized model's roundings do to its outputs, and what its layers cost.
struct Diagnosed {
  std::vector<RoundingSite> sites;
  std::vector<SiteEffect> effects;              // of each site
  std::map<std::string, LayerSettings> layers;  // of each node that a site names
  std::map<std::string, double> work;           // shares of the multiply-adds, by node
  std::map<std::string, double> weights;        // shares of the weights, by node
  std::set<std::string> pinned;                 // nodes that the user asked to have in integers
};

// The ways to take noise out of a quantized model, in the order of most gain for their cost. The
// first `count` rungs together are one candidate. It runs no model.
class Ladder {
 public:
  Ladder(const Diagnosed& model, const Target& target, const LadderRules& rules);

  size_t size() const { return rungs_.size() - 1; }

  // As the effects foretell it. It never rises with the count.
  double noise(size_t count) const { return rungs_[count].noise; }
  // A float model's time is about 1, and so is half of its size.
  double cost(size_t count) const { return rungs_[count].cost; }
  // The least count whose noise is at most that; or else size().
  size_t reaching(double noise) const;

  // Of the nodes that are raised.
  std::map<std::string, Fineness> precisions(size_t count) const;

 private:
  struct Rung {
    std::vector<std::string> nodes;
    Fineness precision = Fineness::kAsGiven;
    double noise = 0;  // with this and all before it
    double cost = 0;
  };
  class Builder;

  std::vector<Rung> rungs_;  // the first raises nothing
};

// A node's settings at a precision below kFloat.
LayerSettings raised_to(Fineness precision, LayerSettings settings, const LadderRules& rules);

}  // namespace wring
