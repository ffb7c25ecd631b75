#pragma once

#include <vector>

#include "core/graph/outcome.h"
#include "core/graph/selection.h"
#include "quant/options.h"
#include "quant/target.h"

// Eight bits for the weights that no integer kernel has claimed, so that the file shrinks.
namespace wring {

// Puts a quantizer on each sizeable float32 weight that has none; is_stored_weight() tells those
// from others. Weights that the file can hold once, such as a table and the head that is tied to
// it, get equal codes, or stay float together if a reader is excluded. A weight has 16 bits if a
// reader's settings say so.
//
// An LSTM whose activations are not spared becomes the target's integer one, if that is faster.
// It gets a dynamic quantizer on its input, and rounds its own state likewise.
//
// It reads each such weight a few times, and runs nothing.
// It brings up to date the `layers` that were left float, and appends those that they lack.
void store_remaining_weights(Model& model, const Target& target,
                             const Selection<LayerSettings>& selection,
                             const QuantizeOptions& options, std::vector<LayerOutcome>& layers);

}  // namespace wring
