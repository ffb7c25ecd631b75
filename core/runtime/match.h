#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/graph/index.h"
#include "core/runtime/preparation.h"
#include "core/tensor/layers.h"

namespace wring {

// A group of nodes that grows from its last, the root, towards the inputs. Nothing but the root's
// output is ever visible from outside it. Copy it to try something that may not fit.
class Match {
 public:
  Match(const Model& model, const GraphIndex& index, const NameSet& observed, const Node& root)
      : model_(&model), index_(&index), observed_(&observed), nodes_{&root} {}

  const Model& model() const { return *model_; }
  const GraphIndex& index() const { return *index_; }
  const Node& root() const { return *nodes_.front(); }
  size_t size() const { return nodes_.size(); }

  // The node that makes `tensor`, if it is an `op` (or any, for "") in the root's graph, and the
  // tensor is not observed.
  const Node* producer(const std::string& tensor, std::string_view op = {}) const;
  // The same, but it joins the group; null unless only the group reads the tensor.
  const Node* absorb(const std::string& tensor, std::string_view op = {});

  // The value of a float32 constant of one element, which adds no axis to `partner` in
  // broadcasting.
  std::optional<double> scalar(const std::string& tensor, const std::string& partner) const;

  struct WithScalar {
    std::string tensor;
    double scalar;
  };
  // The inputs of an Add or Mul, if one of them is a scalar.
  std::optional<WithScalar> with_scalar(const Node& node) const;

 private:
  const Model* model_;
  const GraphIndex* index_;
  const NameSet* observed_;
  std::vector<const Node*> nodes_;
};

struct ActivationMatch {
  Activation activation;
  std::string input;
};

// The activation that ends in the root, whether it is one node or spelled out in several. The match
// grows only if there is one.
std::optional<ActivationMatch> match_activation(Match& match);

}  // namespace wring
