#pragma once

#include <set>
#include <string>
#include <vector>

#include "compression/search/search_settings.h"
#include "compression/step.h"

namespace wring {

// What a search's tokens mean for one model: first the units that each open group keeps, then the
// bits of each open layer's weights. Threads may share it.
class SearchChoices {
 public:
  // Prepares `model` as find_groups() does. `data`, if not null, gives dynamic axes their sizes.
  // Throws InputError if there is nothing to choose, or if no choice is within the limits.
  SearchChoices(Model& model, const SearchSettings& settings, const Target& target,
                const Dataset* data);

  // It starts where all groups keep the same share, and all layers have the same bits.
  SearchSpace space() const;
  // As the user knows them: units and bits.
  std::vector<int64_t> values(const Tokens& tokens) const;
  OutcomeTable describe(const Tokens& winner) const;

  const ChannelGroups& groups() const { return groups_; }
  UnitCounts unit_counts(const Tokens& tokens) const;
  std::set<std::string> quantized_layers() const;
  double measure(Measure measure, const Tokens& tokens) const;

  // A list of steps, as YAML, that makes the candidate with no search.
  std::string plain_steps(const Tokens& tokens) const;

 private:
  struct Choice {
    std::string name;
    size_t owner;                 // among the groups, or among the layers
    std::vector<int64_t> values;  // ascending
  };
  struct Layer {
    std::string name;
    int bits;          // unless it is open
    CutCost elements;  // of its weight, which shrinks as its multiply-adds do
  };

  void add_groups(const Model& model);
  void add_layers(const Model& model);
  Tokens uniform_start() const;
  bool fits(const Tokens& tokens) const;
  std::vector<int> bits_in_order(const Tokens& tokens) const;
  int stored_bits(int bits) const;

  const SearchSettings& settings_;
  const Target& target_;
  ChannelGroups groups_;
  CutCost cost_;
  UnitCounts whole_;
  UnitCounts fixed_;  // of the groups that are not open
  std::vector<Layer> layers_;
  std::vector<Choice> choices_;
  size_t open_groups_ = 0;
  Tokens start_;
};

}  // namespace wring
