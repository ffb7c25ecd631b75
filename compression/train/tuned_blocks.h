#pragma once

#include <memory>

#include "core/graph/packed/unpack_node.h"
#include "core/runtime/training_node.h"

// Training the factors of packed blocks, in which their weights are linear. The codes stay.
namespace wring {

// Each holds float32 [rows, blocks]: for the scales, and for the offsets if the scheme has them.
struct TunedFactors {
  Tensors values;
  Tensors units;  // the change that would move a block's weights by as much as their own size
};
TunedFactors factors_to_tune(const PackedMatrix& matrix);

// For a node that unpacks, and has such values as further inputs. It rounds them to what the format
// can store, and passes gradients straight through that.
std::shared_ptr<TrainingNode> make_tuned_unpacking(const PackedFormat& format);

// The matrix's bytes, with those values rounded likewise in place of its own.
Tensor packed_with_factors(const PackedMatrix& matrix, const Tensors& values);

}  // namespace wring
