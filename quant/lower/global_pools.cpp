#include "quant/lower/global_pools.h"

#include <numeric>

#include "core/files/onnx.h"
#include "quant/lower/rewriting.h"

namespace wring {

void write_global_pools_as_means(Model& model) {
  constexpr int64_t kOpsetWithAxesAsInput = 18;
  infer_types(model);
  rewrite_nodes(model, [&](Node& node, const GraphIndex& /*before*/, Writer& writer) {
    if (node.op != "GlobalAveragePool") return;
    const size_t rank = known_shape(model, node.inputs[0]).value_or(Shape()).size();
    if (rank < 3) return;
    std::vector<int64_t> axes(rank - 2);
    std::iota(axes.begin(), axes.end(), 2);
    node.op = "ReduceMean";
    if (model.opset >= kOpsetWithAxesAsInput) {
      node.inputs.push_back(writer.constant(node.name + "/axes", Tensor::of(axes)));
    } else {
      node.attributes["axes"] = axes;
    }
  });
}

}  // namespace wring
