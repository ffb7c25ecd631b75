#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "core/graph/outcome.h"
#include "core/graph/selection.h"
#include "quant/options.h"
#include "quant/target.h"

// Eight bits for the weights that no integer kernel has claimed, so that the file shrinks.
namespace wring {

using NodeFilter = std::function<bool(const Node&)>;

struct StoredWeights {
  // Of each node that the filter allowed and that had float weights, in execution order.
  std::vector<LayerOutcome> layers;
  // By the output of each quantizer that was inserted: the nodes that read it.
  std::map<std::string, std::vector<std::string>> served;
};

// Puts a quantizer on each sizeable float32 weight that has none; is_stored_weight() tells those
// from others. Weights that the file can hold once, such as a table and the head that is tied to
// it, get equal codes, or stay float together if `may_store` refuses a reader.
//
// An LSTM that `may_round_inputs` allows too becomes the target's integer one, if that is faster.
// It gets a dynamic quantizer on its input, and rounds its own state likewise.
//
// It reads each such weight a few times, and runs nothing.
StoredWeights store_remaining_weights(Model& model, const Target& target,
                                      const NodeFilter& may_store,
                                      const NodeFilter& may_round_inputs);

// What a step's `exclude` and `ops` allow. `ops` can name only products, so one that leaves any out
// leaves out tables and recurrent layers too. The filter refers to both arguments.
NodeFilter allowed_by(const Selection<LayerSettings>& selection, const QuantizeOptions& options);

// Brings up to date the `layers` that were left float, and appends those that they lack.
void note_stored_weights(const StoredWeights& stored, std::vector<LayerOutcome>& layers);

}  // namespace wring
