#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "core/graph/graph.h"

namespace wring {

// Layers at which a sweep halts together, by name. They are nodes of the main graph.
using Stop = std::vector<std::string>;

// Cuts a model just before the first layer of each stop. So no tensor that crosses a cut depends on
// a layer of that stop or a later one, and those layers may still change.
//
// A cut never parts nodes that the executor fuses, and what follows from constants alone is made
// again wherever it is read. So the slices compute what the whole model does.
//
// It takes time linear in the model to make, and after that, linear in the slice asked for. A slice
// is a model whose inputs have crossed the cut before it.
class Segmenter {
 public:
  Segmenter(Model model, const std::vector<Stop>& stops);

  // Constants may be changed and added, and nodes made to read them. Nothing else may change.
  Model& model() { return model_; }

  // From the cut before, or from the model's inputs, to the cut of `stop`. Its outputs are the
  // tensors that cross that cut and no earlier one.
  Model leading_to(size_t stop) const;
  // The tensors that cross the cut before, and not that of `stop`.
  const std::vector<std::string>& spent_at(size_t stop) const { return cuts_[stop].spent; }
  // From the cut of `stop` through its layers, whose outputs it gives in order.
  Model through(size_t stop) const;

 private:
  static constexpr int64_t kBeforeAll = -1;

  struct Flow {
    int64_t made_at = kBeforeAll;    // the place of its node
    int64_t needed_at = kBeforeAll;  // of the last node that can be run only while it is at hand
    bool may_cross = false;
  };

  struct Cut {
    int64_t place = 0;  // of the first node after it
    std::vector<int64_t> layers;
    std::vector<std::string> fresh;
    std::vector<std::string> spent;
  };

  std::vector<bool> trace_forward();
  void trace_back(const std::vector<bool>& is_variable);
  void assign_to_cuts(const std::string& tensor);
  Model slice(int64_t from, const std::vector<std::string>& outputs) const;

  Model model_;
  std::unordered_map<std::string, Flow> flows_;  // of the main graph's inputs and computed tensors
  std::vector<Cut> cuts_;
};

}  // namespace wring
