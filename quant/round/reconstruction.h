#pragma once

#include <optional>
#include <string>

#include "core/graph/index.h"
#include "core/stats/layer_moments.h"
#include "quant/options.h"

// Choosing a layer's rounded weights so that its output, not each weight, changes least.
namespace wring {

// A layer of the main graph that has a LayerMatrix, as it is in the float model.
struct SolvableLayer {
  // Where a change in the mean of the layer's output can be taken off.
  struct Bias {
    std::string reader;  // the layer, or an Add after it
    size_t input;
    Tensor values;
  };

  Node node;
  Tensor weight;
  Tensor own_bias;  // what the node itself adds to each channel; undefined if it does more
  std::optional<Bias> bias;
};

// Why a layer with constant weights cannot be solved for, or "".
std::string objection_to_solving(const Node& node, const Graph& main, const GraphIndex& index);

// As the papers spell it.
const char* title_of(RoundingMethod method);

// The end of a layer's detail in the report: the method, or the objection to it if there is one.
std::string describe_rounding(RoundingMethod method, const std::string& objection);

inline constexpr const char* kNoInputToSolveFrom =
    "the calibration data gave it no input, or one that is not finite";

// For a node that there is no objection to.
SolvableLayer solvable_layer(const Node& node, const GraphIndex& index, bool corrects_bias);

// How far a layer's moments are trusted, given how many rows they are of.
struct Conditioning {
  Conditioning(int64_t columns, int64_t rows, const SolverOptions& options);

  // What a curvature is divided by, from the means of its diagonal and of the inputs' squares.
  static Tensor unit(Tensor diagonal, const Tensor& squares);
  // The diagonal that is used in the place of a curvature's own, which is in that unit.
  Tensor raised(Tensor diagonal) const;

  double scarcity;  // columns for each row
  double slope_share;
  double growth;
  double damping;
};

// The mean squared error of some of a layer's outputs, as a function of their weights. An output
// whose weights are off by the row e has the error e H e^T - 2 e s^T, up to a constant and a
// factor, where H is its group's curvature and s its slope. Rows are thus independent, and need no
// data.
class Reconstruction {
 public:
  // Of `count` outputs of each group, from `first`. The options' damping is added to the
  // curvature's diagonal, whose mean is 1. With no rows in the moments, the best weights are the
  // nearest.
  Reconstruction(const SolvableLayer& layer, const LayerMoments& moments, int64_t first,
                 int64_t count, const SolverOptions& options);

  // Float32 and row-major.
  const Tensor& weights() const { return weights_; }      // [groups, outputs, columns]
  const Tensor& curvature() const { return curvature_; }  // [groups, columns, columns]
  const Tensor& slope() const { return slope_; }          // as the weights
  Tensor diagonal() const;                                // of the curvature: [groups, 1, columns]

  // Columns for each row of data; 0 if there were none.
  double scarcity() const { return scarcity_; }

  // What to add to the bias, [groups, outputs, 1], if the weights become `rounded`.
  Tensor bias_shift(const Tensor& rounded) const;

 private:
  double scarcity_ = 0;
  Tensor weights_;
  Tensor curvature_;
  Tensor slope_;
  Tensor input_means_;
  Tensor mean_drift_;  // how far the float weights' output falls short, for errors before the layer
};

}  // namespace wring
