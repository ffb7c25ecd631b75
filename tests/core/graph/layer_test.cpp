#include "core/graph/layer.h"

#include <gtest/gtest.h>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

struct LayerForm {
  std::string op;
  std::map<std::string, Attribute> attributes;
  size_t weight_input;
  Shape weight;
  std::optional<int64_t> channel_axis;
  std::optional<int64_t> data_axis;
  Shape matrix;  // empty if it has none
};

Graph graph_of(const LayerForm& form) {
  Graph graph{.inputs = {"x"}, .outputs = {"y"}};
  graph.constants["w"] = random_uniform(form.weight, 1);
  graph.nodes.push_back({"layer", form.op, {"x", "x"}, {"y"}, form.attributes});
  graph.nodes[0].inputs[form.weight_input] = "w";
  return graph;
}

// By the shapes that ONNX's operator documents give.
std::vector<LayerForm> layer_forms() {
  const Attribute one = int64_t{1};
  const Attribute two = int64_t{2};
  return {{"MatMul", {}, 1, {3, 5}, 1, -1, {1, 5, 3}},
          {"MatMul", {}, 0, {3, 5}, 0, {}, {}},
          {"MatMul", {}, 1, {2, 3, 5}, {}, {}, {}},
          {"Gemm", {{"transB", one}}, 1, {3, 5}, 0, -1, {1, 3, 5}},
          {"Gemm", {{"transA", one}}, 1, {3, 5}, 1, {}, {1, 5, 3}},
          {"Gemm", {{"transA", one}}, 0, {3, 5}, 1, {}, {}},
          {"Conv", {{"group", two}}, 1, {6, 4, 3, 2}, 0, 1, {2, 3, 24}},
          {"ConvTranspose", {}, 1, {6, 4, 3}, 1, {}, {}},
          {"ConvTranspose", {{"group", two}}, 1, {6, 4, 3}, {}, {}, {}}};
}

TEST(Layer, KnowsTheAxesAndMatrixOfEachForm) {
  for (const LayerForm& form : layer_forms()) {
    SCOPED_TRACE(form.op + to_string(form.weight));
    const Graph graph = graph_of(form);
    const Layer layer = find_layer(graph.nodes[0], GraphIndex(graph)).value();
    EXPECT_EQ(layer.weight_name(), "w");
    EXPECT_EQ(layer.channel_axis(), form.channel_axis);
    EXPECT_EQ(layer.data_axis(), form.data_axis);
    ASSERT_EQ(layer.matrix().has_value(), !form.matrix.empty());
    if (form.matrix.empty()) continue;
    const Tensor matrix = layer.matrix()->matrix(layer.weight);
    EXPECT_EQ(matrix.shape(), form.matrix);
    EXPECT_EQ(layer.matrix()->weight(matrix).to_vector<float>(), layer.weight.to_vector<float>());
  }
}

TEST(Layer, ScalesChannelsAsTheRowsAndColumnsOfItsMatrix) {
  for (const LayerForm& form : layer_forms()) {
    if (form.matrix.empty()) continue;
    const Graph graph = graph_of(form);
    const Node& node = graph.nodes[0];
    const Tensor& weight = graph.constants.at("w");
    const Tensor grouped = grouped_weights(node, weight);
    const int64_t groups = grouped.dim(0);
    const Tensor rows = random_uniform({output_channels(node, form.weight)}, 2);
    const Tensor columns = random_uniform({groups * grouped.dim(2)}, 3);
    const Tensor scaled = scale_inputs(node, scale_outputs(node, weight, rows), columns);
    const Tensor expected =
        grouped * reshape(rows, {groups, -1, 1, 1}) * reshape(columns, {groups, 1, -1, 1});
    EXPECT_EQ(WeightMatrix::of(node, form.weight)->matrix(scaled).to_vector<float>(),
              expected.to_vector<float>());
  }
}

TEST(Layer, IsSharedOnlyWithAnotherProduct) {
  Graph graph = graph_of(layer_forms().front());
  const auto is_shared = [&] {
    const GraphIndex index(graph);
    return find_layer(graph.nodes[0], index)->is_shared(index);
  };
  graph.nodes.push_back({"shape", "Shape", {"w"}, {"sizes"}});
  EXPECT_FALSE(is_shared());
  graph.nodes.push_back({"second", "MatMul", {"x", "w"}, {"z"}});
  EXPECT_TRUE(is_shared());
}

}  // namespace
}  // namespace wring
