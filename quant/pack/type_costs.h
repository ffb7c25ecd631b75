#pragma once

#include <vector>

#include "core/graph/packed/packed_format.h"
#include "core/stats/layer_moments.h"
#include "quant/options.h"

// What packing a matrix in a type adds to a language model's KL divergence, to the second order:
// the sum over its rows of a row's sensitivity times the mean square of its rounding error.
namespace wring {

// What the solver leaves of the errors in a few rows of a matrix, each over the root mean square
// that rounding to the nearest would leave. They show how much of an error feedback hides from the
// inputs, whatever the type.
struct ErrorProbes {
  Tensor errors;  // float32 [columns, probes]
  Tensor shifts;  // [probes]: of the bias
};

// `weight` is [outputs, columns], and `format` fits it. With no rows in the moments, it is rounded
// to the nearest.
ErrorProbes probe_errors(const Tensor& weight, const PackedFormat& format,
                         const LayerMoments& moments, bool has_bias, const SolverOptions& options);

// For each of `types`, from a sample of the rows in which those that matter are likelier.
// `sensitivity` has a finite number for each row.
std::vector<double> estimate_costs(const Tensor& weight, const Tensor& sensitivity,
                                   const std::vector<const PackedFormat*>& types);

}  // namespace wring
