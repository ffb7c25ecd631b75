#include <gmock/gmock.h>

#include "core/graph/quantizer.h"
#include "quant/ptq/post_training.h"
#include "tests/core/runtime/models.h"

namespace wring {
namespace {

using test_models::agree;
using test_models::parse;
using test_models::random_inputs;

Collect collect_on(const NamedTensors& inputs) {
  return [&inputs](const Model& model, const std::vector<StatsRequest>& requests) {
    std::vector<std::string> tensors;
    tensors.reserve(requests.size());
    for (const StatsRequest& request : requests) tensors.push_back(request.tensor);
    StatsByTensor stats;
    Executor(model, host(), tensors).run(inputs, [&](size_t index, const Tensor& value) {
      StatsCollector collector(requests[index], host());
      collector.add(value, value.dim(0));
      stats[tensors[index]] = collector.finish();
    });
    return stats;
  };
}

Model without_rounding(Model model) {
  for_each_node(model.graph, [](Node& node) {
    if (is_quantizer(node)) node = {node.name, "Identity", {node.inputs[0]}, node.outputs};
  });
  return model;
}

int64_t count_remarks(const QuantizedModel& result, const std::string& text) {
  return std::ranges::count_if(result.layers, [&](const LayerOutcome& layer) {
    return layer.detail.find(text) != std::string::npos;
  });
}

struct Case {
  std::string graph;
  int64_t smoothed;  // layers
  int64_t by_mul;    // of them
};

const std::vector<Case>& cases() {
  static const std::vector<Case> kCases{
      // Before the layers, a normalization takes the factors of all three readers.
      {R"((float[2,5,8] x, float[8] w_g, float[8] w_b, float[8,8] w_q, float[8,8] w_k,
           float[8,8] w_v) => (float[2,5,8] y) {
         n = LayerNormalization(x, w_g, w_b) q = MatMul(n, w_q) k = MatMul(n, w_k)
         v = MatMul(n, w_v) y = Sum(q, k, v) })",
       3, 0},
      // After them, the residual needs its values as they are.
      {R"((float[2,5,8] x, float[8] w_g, float[8] w_b, float[8,8] w_1) => (float[2,5,8] y) {
         n = LayerNormalization(x, w_g, w_b) a = MatMul(n, w_1) y = Add(a, n) })",
       1, 1},
      // Two normalizations share their constants, and only one can be changed.
      {R"((float[2,5,8] x, float[8] w_g, float[8] w_b, float[8,8] w_1) => (float[2,5,8] y) {
         n = LayerNormalization(x, w_g, w_b) a = MatMul(n, w_1)
         y = LayerNormalization(a, w_g, w_b) })",
       1, 0},
      // A normalization that is spelled out, and a Reshape that keeps the channels.
      {R"((float[2,5,8] x, float[8] w_g, float[8] w_b, float[4,8] w_1) => (float[10,4] y)
          <int64[2] rows = {-1, 8}> {
         s = Mul(w_g, x) n = Add(s, w_b) r = Reshape(n, rows) y = Gemm<transB = 1>(r, w_1) })",
       1, 0},
      // One that does not.
      {R"((float[2,5,8] x, float[8] w_g, float[4,4] w_1) => (float[20,4] y)
          <int64[2] rows = {-1, 4}> {
         n = LayerNormalization(x, w_g) r = Reshape(n, rows) y = MatMul(r, w_1) })",
       1, 1},
      // A gate commutes with a factor, and Gelu does not.
      {R"((float[2,5,8] x, float[8,6] w_1, float[8,6] w_2, float[6,6] w_3, float[6,3] w_4)
          => (float[2,5,3] y) {
         a = MatMul(x, w_1) g = Sigmoid(a) u = MatMul(x, w_2) h = Mul(g, u) b = MatMul(h, w_3)
         e = Gelu(b) y = MatMul(e, w_4) })",
       4, 3},
      // A tensor that meets itself would be divided twice.
      {R"((float[2,5,8] x, float[8,6] w_1, float[6,3] w_2) => (float[2,5,3] y) {
         a = MatMul(x, w_1) r = Relu(a) s = Mul(a, r) y = MatMul(s, w_2) })",
       2, 2},
      // Groups, and a ReLU6, across which nothing is folded.
      {R"((float[2,4,6,6] x, float[8,2,3,3] w_1, float[8] w_b, float[16,1,3,3] w_2,
           float[3,16,1,1] w_3) => (float[2,3,2,2] y) <float zero = {0}, float six = {6}> {
         a = Conv<group = 2>(x, w_1, w_b) r = Relu(a) b = Conv<group = 8>(r, w_2)
         c = Clip(b, zero, six) y = Conv(c, w_3) })",
       2, 1},
  };
  return kCases;
}

TEST(Smoothing, ChangesNoFloatResult) {
  for (const auto& [graph, smoothed, by_mul] : cases()) {
    SCOPED_TRACE(graph);
    const Model model = parse(graph);
    const NamedTensors seen = random_inputs(model);
    const NamedTensors unseen = random_inputs(model, 50);
    QuantizeOptions options{.ops = layer_ops(), .bias_correction = false};
    const PostTrainingQuantization method(model, options, find_target("onnxruntime"),
                                          Reuse::kOtherOptions, collect_on(seen));
    options.smooth.scope = Smoothing::kLayers;
    for (const double alpha : {0.0, 0.5, 1.0}) {
      options.smooth.alpha = alpha;
      const QuantizedModel result = method.finish(options);
      EXPECT_EQ(count_remarks(result, "smoothed"), smoothed);
      EXPECT_EQ(count_remarks(result, "by a Mul"), by_mul);
      EXPECT_TRUE(agree(Executor(without_rounding(result.model), host()).run(unseen),
                        Executor(model, host()).run(unseen), 1e-4));
    }
  }
}

TEST(Reuse, GivesWhatTheOptionsWouldByThemselves) {
  for (const Case& each : cases()) {
    SCOPED_TRACE(each.graph);
    const Model model = parse(each.graph);
    const NamedTensors inputs = random_inputs(model);
    const Target target = find_target("onnxruntime");
    const QuantizeOptions plain{.ops = layer_ops(), .bias_correction = false, .smooth = {}};
    const QuantizeOptions other{.settings = {.weight_bits = 5, .calibrator = "avg"},
                                .ops = layer_ops(),
                                .smooth = {Smoothing::kLayers, 0.5}};
    const auto outputs = [&](const QuantizeOptions& first, Reuse reuse) {
      const PostTrainingQuantization method(model, first, target, reuse, collect_on(inputs));
      return Executor(method.finish(other).model, host()).run(inputs);
    };
    EXPECT_TRUE(agree(outputs(plain, Reuse::kOtherOptions), outputs(other, Reuse::kNone), 0));
  }
}

}  // namespace
}  // namespace wring
