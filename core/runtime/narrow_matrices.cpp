#include "core/runtime/narrow_matrices.h"

#include <algorithm>

#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/packed/unpack_node.h"
#include "core/runtime/preparation.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

bool serves_only_as_matrix(const std::string& tensor, const GraphIndex& index) {
  return !index.is_output(tensor) &&
         std::ranges::all_of(index.uses(tensor), [&](const GraphIndex::Use& use) {
           const Node& reader = *use.node;
           if (turns_matrix(reader)) return serves_only_as_matrix(reader.outputs[0], index);
           return use.input == 1 && (reader.op == "Gemm" || reader.op == "MatMul");
         });
}

}  // namespace

Model with_matrices_in(Precision precision, Model model) {
  if (precision == Precision::kFloat32) return model;
  prune(model.graph, {});
  NamedTensors narrow;
  const GraphIndex index(model.graph);
  for (const Node& node : model.graph.nodes) {
    const Tensor* stored = index.constant(node.input(0));
    const bool makes_floats = is_unpacking(node) || (node.op == "Cast" && stored != nullptr &&
                                                     is_floating(stored->dtype()));
    if (!makes_floats || stored == nullptr || !serves_only_as_matrix(node.outputs[0], index)) {
      continue;
    }
    if (!is_unpacking(node) &&
        (stored->rank() == 0 || std::ranges::min(stored->shape()) < kLeastRoundedDepth))
      continue;
    const DType type = operand_type(precision);
    narrow[node.outputs[0]] =
        is_unpacking(node) ? format_unpacked_by(node).decode(*stored, type) : cast(*stored, type);
    model.types.erase(node.outputs[0]);
  }
  std::erase_if(model.graph.nodes,
                [&](const Node& node) { return narrow.contains(node.outputs[0]); });
  model.graph.constants.merge(narrow);
  return model;
}

}  // namespace wring
