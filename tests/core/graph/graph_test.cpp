#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "core/base/error.h"
#include "core/base/random.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/graph/index.h"
#include "core/graph/quantizer.h"

namespace wring {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Model branching_model() {
  return parse_onnx(R"(<ir_version: 8, opset_import: ["": 17]>
    g (float[N, 2] x, bool c) => (float[N, 2] y) <float[2] w = {1, 2}, float[2] idle = {3, 4}> {
      a = Relu(x)
      b = Neg(a)
      dead = Add(x, idle)
      y = If(c) <then_branch = t () => (float[N, 2] p) { p = Mul(b, w)  unread = Abs(dead) },
                 else_branch = e () => (float[N, 2] q) { q = Abs(x) }>
    })");
}

std::vector<std::string> node_names(const Graph& graph) {
  std::vector<std::string> names;
  for_each_node(graph, [&](const Node& node) { names.push_back(node.name); });
  return names;
}

TEST(Graph, AttributesHaveFallbacksAndCheckedTypes) {
  const Node node{.name = "conv", .op = "Conv", .attributes = {{"group", int64_t{2}}}};
  EXPECT_EQ(node.integer("group", 1), 2);
  EXPECT_EQ(node.text("auto_pad", "NOTSET"), "NOTSET");
  EXPECT_EQ(node.input(3), "");
  EXPECT_THAT([&] { node.real("group", 0); }, ThrowsMessage<InputError>(HasSubstr("'conv'")));
}

TEST(Graph, CapturedInputsAreTheOuterTensorsOnly) {
  EXPECT_THAT(captured_inputs(branching_model().graph.nodes.back()),
              ElementsAre("b", "dead", "w", "x"));
}

TEST(GraphIndex, SeesIntoSubgraphs) {
  const Model model = branching_model();
  const GraphIndex index(model.graph);
  EXPECT_EQ(index.sole_consumer("a"), index.producer("b"));
  EXPECT_EQ(index.uses("b").size(), 1);
  EXPECT_EQ(index.sole_consumer("b"), nullptr);
  EXPECT_EQ(index.uses("x").size(), 3);
  EXPECT_TRUE(index.is_output("p"));
  EXPECT_EQ(index.scope("p")->role, "then_branch");
  EXPECT_THAT(index.constant("w")->to_vector<float>(), ElementsAre(1, 2));
  EXPECT_EQ(index.scope(""), nullptr);
}

TEST(NameMaker, AvoidsEveryNameAtAnyDepth) {
  NameMaker names(branching_model().graph);
  EXPECT_EQ(names.make("p_1"), "p_1");
  EXPECT_EQ(names.make("p"), "p_2");
  EXPECT_EQ(names.make("p_1"), "p_1_1");
}

TEST(Edit, RemovesWhatNoOutputNeeds) {
  Model model = branching_model();
  remove_unused(model);
  EXPECT_THAT(node_names(model.graph), ElementsAre("a", "b", "y", "p", "q"));
  EXPECT_FALSE(model.graph.constants.contains("idle"));
  EXPECT_FALSE(model.types.contains("dead"));
  EXPECT_TRUE(model.types.contains("b"));
}

TEST(Edit, RedirectsAlongChainsAndRefusesLoops) {
  Model model = branching_model();
  redirect_inputs(model.graph, {{"b", "a"}, {"a", "x"}, {"y", "x"}});
  EXPECT_THAT(GraphIndex(model.graph).producer("p")->inputs, ElementsAre("x", "w"));
  EXPECT_THAT(model.graph.outputs, ElementsAre("y"));
  EXPECT_THROW(redirect_inputs(model.graph, {{"x", "w"}, {"w", "x"}}), Error);
}

TEST(Edit, SortsAnyShuffleAndLeavesASortedGraphAlone) {
  Graph graph{.inputs = {"0"}};
  for (unsigned i = 1; i < 300; ++i) {
    const std::string name = std::to_string(i);
    graph.nodes.push_back(
        {name,
         "Add",
         {std::to_string(random_bits(1, i) % i), std::to_string(random_bits(2, i) % i)},
         {name}});
  }
  std::ranges::sort(graph.nodes, {},
                    [](const Node& node) { return random_bits(3, std::stoi(node.name)); });
  sort_nodes(graph);
  std::set<std::string> defined{"0"};
  for (const Node& node : graph.nodes) {
    EXPECT_TRUE(defined.contains(node.inputs[0]) && defined.contains(node.inputs[1]));
    defined.insert(node.name);
  }
  EXPECT_EQ(defined.size(), 300);
  const std::vector<std::string> order = node_names(graph);
  sort_nodes(graph);
  EXPECT_EQ(node_names(graph), order);
}

TEST(Edit, SortingHeedsCapturesAndFindsCycles) {
  Model model = branching_model();
  std::ranges::reverse(model.graph.nodes);
  sort_nodes(model.graph);
  EXPECT_EQ(model.graph.nodes.back().op, "If");
  redirect_inputs(model.graph, {{"a", "y"}});
  EXPECT_THAT([&] { sort_nodes(model.graph); }, ThrowsMessage<InputError>(HasSubstr("cycle")));
}

TEST(Quantizer, SurvivesInferenceAndConversion) {
  Model model = parse_onnx(R"(<ir_version: 7, opset_import: ["": 13]>
    g (float[N, 2, 3] x) => (float[N, 2, 1] y) { [mean] y = ReduceMean<axes = [2]>(x) })");
  NameMaker names(model.graph);
  redirect_inputs(model.graph, {{"x", "rounded"}});
  add_quantizer(model.graph, names, "x", "rounded",
                {Tensor::of<float>({0.5, 2}), Tensor::of<float>({0, 0}), {-8, 7}, 1});
  sort_nodes(model.graph);
  raise_opset(model, 21);

  EXPECT_EQ(known_shape(model, "rounded"), (Shape{-1, 2, 3}));
  const GraphIndex index(model.graph);
  const Quantizer quantizer = find_quantizer(index, "rounded").value();
  EXPECT_EQ(quantizer.codes, (IntegerRange{-8, 7}));
  EXPECT_EQ(quantizer.axis, 1);
  EXPECT_THAT(quantizer.scale.to_vector<float>(), ElementsAre(0.5, 2));
  EXPECT_FALSE(find_quantizer(index, "y"));
  EXPECT_EQ(index.producer("y")->name, "mean");
  EXPECT_THAT(index.constant(index.producer("y")->input(1))->to_vector<int64_t>(), ElementsAre(2));
}

}  // namespace
}  // namespace wring
