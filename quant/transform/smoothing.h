#pragma once

#include <string>
#include <vector>

#include "quant/observations.h"
#include "quant/transform/smoothing_sites.h"

// SmoothQuant (Xiao et al., arXiv 2211.10438): divides each channel of a layer's input by
// max|x|^alpha / max|w|^(1 - alpha) and multiplies its weights by the same, so that a few large
// channels do not leave the others without codes, and the weights that serve them are rounded more
// finely. No float result changes.
namespace wring {

struct Smoothed {
  Model model;
  std::vector<std::string> added_nodes;  // which must stay float
  Remarks remarks;
};

// Folds the division into an earlier node's constants where it can, and otherwise adds a Mul.
// Brings `seen` up to date with no further pass: a smoothed tensor's range holds, of each channel,
// what its calibrator would have kept.
Smoothed smooth(const SmoothingProblem& problem, const Divide& divide, Observations& seen);

}  // namespace wring
