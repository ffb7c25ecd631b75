#pragma once

#include <string>
#include <vector>

#include "quant/pack/knapsack.h"
#include "quant/pack/packing_plan.h"

// The choice of a type for each of a language model's matrices, within a number of bytes.
namespace wring {

// Layers that get one type.
struct TypeGroup {
  std::vector<std::string> patterns;  // match their nodes, and no others
  std::vector<size_t> layers;         // places in the plan
  // Those that they may have, from the smallest. Only one, if an override has given it.
  std::vector<const PackedFormat*> types;
  bool is_open = false;  // the type of any of them was left to be chosen
};

std::vector<TypeGroup> group_layers(const std::vector<LayerToPack>& layers, const Target& target);

// For each group, the place of a type among its own.
using TypeChoice = std::vector<size_t>;

void assign_types(std::vector<LayerToPack>& layers, const std::vector<TypeGroup>& groups,
                  const TypeChoice& choice);

// `options`, with overrides that make this choice, so that nothing is left open.
PackingOptions with_types(PackingOptions options, const std::vector<LayerToPack>& layers,
                          const std::vector<TypeGroup>& groups, const TypeChoice& choice);

// The bytes and the estimated cost of each group in each of its types.
class TypePrices {
 public:
  // `costs` has a vector for each layer, with a number for each of its group's types.
  TypePrices(const std::vector<LayerToPack>& layers, const std::vector<TypeGroup>& groups,
             const Tensors& costs);

  const KnapsackOption& of(size_t group, size_t type) const { return options_[group][type]; }
  KnapsackOption total(const TypeChoice& choice) const;

  // If none is that small, the smallest.
  TypeChoice best_within(int64_t bytes) const { return solve_knapsack(options_, bytes); }
  // If none costs that little, the best.
  TypeChoice smallest_within(double cost) const;

 private:
  std::vector<std::vector<KnapsackOption>> options_;
};

}  // namespace wring
