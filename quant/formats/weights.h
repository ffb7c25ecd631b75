#pragma once

#include <optional>

#include "core/graph/layer.h"
#include "core/graph/quantizer.h"

// A number format, laid over a layer's weights.
namespace wring {

// For a layer that computes in integers, whose format has no blocks and no zero points.
//
// The weight's axis that has a scale for each entry, if one does.
std::optional<int64_t> scale_axis(const Layer& layer, const NumberFormat& format);
// Its scales are finite and positive even for a filter of zeros.
Quantizer fit_weights(const Layer& layer, const NumberFormat& format);
// With these scales: one, or one for each entry along that axis.
Quantizer weight_quantizer(const std::vector<float>& scales, const Layer& layer,
                           const NumberFormat& format);

// For a WeightMatrix, whose grids are [groups, outputs, blocks]. A convolution's blocks are by
// input channel, then by tap, as its columns are.
//
// The block that a column is in.
int64_t block_of(int64_t column, int64_t taps, const NumberFormat& format);
// `weights` are float32 [groups, outputs, columns]. If it is defined, `importance` is
// [groups, 1, columns].
Grids fit_matrix(const Tensor& weights, int64_t taps, const NumberFormat& format,
                 const Tensor& importance = {});
// The grids in the layout of the weight, for a layer that computes in floats.
Quantizer weight_only_quantizer(const Grids& grids, const WeightMatrix& matrix,
                                const NumberFormat& format);

}  // namespace wring
