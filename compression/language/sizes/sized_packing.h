#pragma once

#include "compression/language/sizes/size_budget.h"
#include "compression/step.h"
#include "quant/pack/type_choice.h"

namespace wring {

// For Step::plan. `model` is left in the smallest types. The texts are those that it will measure
// on, with calibration data and without; the second is empty if there would be none.
StepPlan plan_sized_packing(Model& model, PackingPlan plan, const SizeBudget& budget,
                            const Target& target, const std::string& text,
                            const std::string& text_without_data);

// Packs a language model in the types that serve a budget best. Its arguments must outlive it.
class SizedPacking {
 public:
  // `options` leave open the types that are to be chosen.
  SizedPacking(const Model& model, const PackingOptions& options, const SizeBudget& budget,
               const StepContext& context);

  // Throws InputError if even the smallest types are over the budget. It needs no data.
  void require_room() const;

  // Packs a copy of the model, by a plan that leaves nothing open. A collective.
  using Pack = std::function<StepOutcome(Model& model, PackingPlan plan)>;
  struct Result {
    Model model;
    StepOutcome outcome;
  };
  // A collective. The result is exactly what the options that it settled on give with no budget.
  Result run(const Dataset& data, const Pack& pack) const;

 private:
  int64_t file_bytes(const TypeChoice& choice) const;
  TypeChoice choose_for_size(const TypePrices& prices) const;
  Result search_for_drop(const TypePrices& prices, const Pack& pack) const;
  Result packed_as(const TypeChoice& choice, const TypePrices& prices, const Pack& pack) const;

  const Model& model_;
  const PackingOptions& options_;
  const SizeBudget& budget_;
  const StepContext& context_;
  std::vector<LayerToPack> layers_;
  std::vector<TypeGroup> groups_;
};

}  // namespace wring
