#include "quant/lower/rewriting.h"

#include <algorithm>

#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {

std::string Writer::constant(const std::string& name, const Tensor& values) {
  const std::string unique = names_.make(name);
  (graph_.constants[unique] = row_major(values)).freeze();
  return unique;
}

std::string Writer::node(const std::string& op, std::vector<std::string> inputs,
                         const std::string& output, std::map<std::string, Attribute> attributes) {
  node({names_.make(output + "/" + op), op, std::move(inputs), {output}, std::move(attributes)});
  return output;
}

void Writer::quantizer(const std::string& input, const std::string& output,
                       const Quantizer& quantizer) {
  Graph scratch;
  add_quantizer(scratch, names_, input, output, quantizer);
  graph_.constants.merge(scratch.constants);
  node(std::move(scratch.nodes.front()));
}

// Integer kernels take int8 alone. The runtime folds the Cast as it loads the model.
std::string Writer::codes(const std::string& name, const Tensor& codes, DType type, bool packed) {
  if (!packed) return constant(name + "/codes", cast(codes, type));
  return node("Cast", {constant(name + "/packed", cast(codes, DType::kInt4))},
              fresh(name + "/codes"), {{"to", dtype_to_onnx(type)}});
}

void Writer::finish() { std::ranges::move(added_, std::back_inserter(graph_.nodes)); }

void rewrite_nodes(Model& model, const Rewrite& rewrite) {
  const Graph original = model.graph;
  const GraphIndex before(original);
  NameMaker names(original);
  for_each_graph(model.graph, [&](Graph& graph) {
    Writer writer(graph, names);
    for (Node& node : graph.nodes) rewrite(node, before, writer);
    writer.finish();
    std::erase_if(graph.nodes, [](const Node& node) { return node.outputs.empty(); });
  });
  sort_nodes(model.graph);
  remove_unused(model);
}

bool is_packed(const Quantizer& quantizer, const Target& target) {
  return target.stores_packed_weights && quantizer.codes.lowest < 0 &&
         quantizer.codes.highest <= range_of(DType::kInt4).highest;
}

}  // namespace wring
