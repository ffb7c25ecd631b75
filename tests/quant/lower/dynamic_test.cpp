#include <gmock/gmock.h>

#include "core/graph/edit.h"
#include "core/graph/quantizer.h"
#include "quant/lower/qdq.h"
#include "tests/core/runtime/models.h"

namespace wring {
namespace {

TEST(DynamicLowering, OneTensorMayBeReadThroughBothKindsOfQuantizer) {
  Model model = test_models::parse(R"(
      (float[2,3,8] x, float[8,128] w_a, float[8,128] w_b, float[128] w_bias)
          => (float[2,3,128] y, float[2,3,128] z) {
        [fixed] a = MatMul(x, w_a)
        y = Add(a, w_bias)
        [ranged] z = MatMul(x, w_b)
      })");
  NameMaker names(model.graph);
  const auto quantize = [&](size_t node, size_t input, const Quantizer& quantizer) {
    const std::string output = names.make("quantized");
    const std::string source = std::exchange(model.graph.nodes[node].inputs[input], output);
    add_quantizer(model.graph, names, source, output, quantizer);
  };
  const Quantizer weights{Tensor::scalar(1.0F / 64), Tensor::scalar(0.0F), {-64, 64}};
  Quantizer data{Tensor::scalar(0.1F), Tensor::scalar(128.0F), {0, 255}};
  quantize(0, 0, data);
  quantize(0, 1, weights);
  data.ranging = Ranging::kDynamic;
  quantize(2, 0, data);
  quantize(2, 1, weights);
  sort_nodes(model.graph);

  Model lowered = model;
  lower_to_qdq(lowered, find_target("onnxruntime"));
  const GraphIndex index(lowered.graph);
  std::map<std::string, std::string> quantized_by;
  for (const Node& node : lowered.graph.nodes) {
    if (node.op == "MatMulInteger") quantized_by[node.name] = index.producer(node.inputs[0])->op;
  }
  EXPECT_THAT(quantized_by, testing::ElementsAre(testing::Pair("fixed", "QuantizeLinear"),
                                                 testing::Pair("ranged", "DynamicQuantizeLinear")));
  const NamedTensors inputs = test_models::random_inputs(model);
  EXPECT_TRUE(test_models::agree(Executor(lowered, host()).run(inputs),
                                 Executor(model, host()).run(inputs), 1e-5));
}

}  // namespace
}  // namespace wring
