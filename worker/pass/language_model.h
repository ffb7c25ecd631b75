#pragma once

#include <vector>

#include "core/data/dataset.h"
#include "core/graph/graph.h"

// What passes must know of language models, whose logits dwarf their other activations.
namespace wring {

// How many tokens the model knows, if it looks its input up in a table of them, and its first
// output scores them all at each position. Otherwise 0.
int64_t vocabulary_of(const Model& model);

inline bool is_language_model(const Model& model) { return vocabulary_of(model) > 0; }

// The same function. A language model's large head becomes several products, so that a run which
// keeps no copies of weights decodes only a piece of it at a time.
Model with_head_in_pieces(Model model);

inline constexpr int64_t kMostLogitsOfPart = int64_t{1} << 24U;

// Cuts batches into parts whose logits are small, as far as their samples can be run apart. The
// batches of other models stay whole.
class BatchCutter {
 public:
  // `model` must outlive the cutter.
  explicit BatchCutter(const Model& model) : model_(model), vocabulary_(vocabulary_of(model)) {}

  std::vector<Batch> parts_of(const Batch& batch) const;

 private:
  bool can_cut(const Batch& batch) const;

  const Model& model_;
  int64_t vocabulary_;
};

}  // namespace wring
