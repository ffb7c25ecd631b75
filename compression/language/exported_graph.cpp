#include "compression/language/exported_graph.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/files/language/architecture.h"
#include "core/graph/edit.h"
#include "core/graph/layer.h"
#include "core/graph/packed/packing.h"
#include "core/runtime/simplify.h"
#include "quant/place/language_layers.h"
#include "quant/place/shared_weights.h"

namespace wring {

void prepare_exported_graph(Model& model, const std::string& where) {
  if (language::architecture_of(model)) return;
  widen_to_float32(model);
  fold_constants(model);
  const GraphIndex index(model.graph);
  const std::vector<LanguageLayer> layers = find_language_layers(model.graph, index);
  if (layers.empty() || layers.back().role != LayerRole::kHead) {
    throw InputError(
        "{}: a budget or a packed type is for a language model with a float table of tokens and a "
        "head, outside any If; for other models give `bits`, or `max_drop` in a `quantize` step",
        where);
  }

  Node& head = model.graph.nodes[layers.back().node - model.graph.nodes.data()];
  const auto table = std::ranges::find_if(layers, [&](const LanguageLayer& layer) {
    return layer.role == LayerRole::kTable &&
           have_equal_values(weight_rows(*layer.node, index), weight_rows(head, index));
  });
  if (table == layers.end() || packed_weights(head, index)) return;
  head.inputs[1] = weight_constant(*table->node, index);
  if (output_axis(head) != 0) {
    const std::string turned = NameMaker(model.graph).make(head.inputs[1] + "/Transpose");
    model.graph.nodes.push_back(
        {turned, "Transpose", {std::exchange(head.inputs[1], turned)}, {turned}});
  }
  sort_nodes(model.graph);
  remove_unused(model);
}

}  // namespace wring
