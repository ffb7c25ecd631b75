#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/graph/edit.h"
#include "core/runtime/layer_matrix.h"
#include "core/stats/layer_moments.h"

namespace wring {

// Refits a layer that is about to lose inputs, by least squares, so that the inputs that stay give
// what all of them gave. It works on the uncut model, which is cut or masked afterwards.
//
// With too few rows to fit every weight, it substitutes instead: each channel that goes is
// predicted from those that stay, alike at every tap, and hands its weights to them.
class LayerFit {
 public:
  // `kept` are the input channels that stay, and `multiply_adds` the layer's over all the data. If
  // the moments would take more than `most_bytes`, only an evenly spread part of the channels is
  // refitted. Gives the reason if the layer cannot be.
  static std::variant<LayerFit, std::string> of(const Node& node, const GraphIndex& index,
                                                const std::vector<int64_t>& kept,
                                                double multiply_adds, int64_t most_bytes);

  // For a format that has no place for a bias that the layer lacks.
  void forbid_new_bias();
  // A refit then makes up for the error of that Add's other operand too.
  void aim_at_sum(std::string add) { sum_ = std::move(add); }

  const std::string& layer() const { return node_.name; }
  const std::string& sum() const { return sum_; }
  const std::string& weight() const { return source_.name; }
  bool loses_inputs() const { return std::ssize(kept_) < matrix_.groups() * channels(); }
  int64_t refitted_inputs() const { return std::ssize(refitted_); }
  bool substitutes() const { return substitutes_; }
  int64_t moment_bytes() const;
  // Roughly, the share of the harm of losing inputs that will remain, from the rows alone.
  double share_unrepaired() const;

  // Gives the models a node of one name, whose moments solve() takes. In `current` it reads the
  // refitted channels; in `original`, which substituting does not need, it makes what they should
  // give. Each may be any part of its model that has the layer's input, and its sum.
  struct Probe {
    std::string node;
    std::string sum;  // that stands in for the layer's, or ""
  };
  Probe add_probes(Model& current, Model* original, NameMaker& names) const;
  Shape probe_weight_shape() const;

  // Empty if the moments are.
  Tensors solve(const LayerMoments& moments) const;

  // Writes the weights and the bias, which it may have to add to the node.
  void apply(const Tensors& solution, ConstantEditor& constants) const;
  // Zeroes the weights of the inputs that go.
  void disconnect(ConstantEditor& constants) const;

 private:
  // A constant that only this layer reads.
  struct Source {
    std::string name;
    bool is_transposed = false;
    bool is_widened = false;  // to float32
  };
  // Where a constant shift of the outputs goes: `factor` times it is added to `constant`, or to a
  // new bias if that is empty. With a factor of 0 there is no such place.
  struct Intercept {
    std::string constant;
    double factor = 0;
  };

  LayerFit(Node node, const GraphIndex& index, Source source, LayerMatrix matrix,
           std::vector<int64_t> kept, double multiply_adds, int64_t most_bytes);

  static std::optional<Source> find_source(const GraphIndex& index, std::string tensor);
  Intercept find_intercept(const GraphIndex& index) const;
  DType computed_type() const { return source_.is_widened ? DType::kFloat32 : original_.dtype(); }
  int64_t bytes_for(int64_t channels_of_group) const;
  int64_t channels() const { return matrix_.columns() / matrix_.taps(); }  // of one group
  int64_t substitution_bytes() const;
  Tensors refit(const LayerMoments& moments) const;
  Tensors substitute(const LayerMoments& moments) const;
  // Float32 [groups, 1, columns]: 1 at the columns of these channels, and 0 elsewhere.
  Tensor marks(const std::vector<int64_t>& channels) const;
  // Int64 [groups, outputs, n]: the columns of the refitted channels.
  Tensor refitted_columns() const;
  Tensor as_matrix(const Tensor& stored) const;
  void store(const Tensor& matrix, ConstantEditor& constants) const;

  Node node_;
  Source source_;
  LayerMatrix matrix_;
  Tensor original_;  // the weight as it is stored
  Intercept intercept_;
  std::string sum_;
  std::vector<int64_t> kept_;
  std::vector<int64_t> refitted_;
  double rows_;  // in all the data
  bool substitutes_ = false;
};

}  // namespace wring
