#include "core/stats/metric.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "core/stats/encoding.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Tensor floats(const Shape& shape, const std::vector<float>& values) {
  return Tensor::of(shape, values);
}
Tensor integers(const std::vector<int64_t>& values) { return Tensor::of(values); }

MetricInput with_labels(const Tensor& output, const Tensor& labels) {
  return {.samples = labels.dim(0), .outputs = {{"y", output, output}}, .labels = labels};
}
MetricInput with_reference(const Tensor& output, const Tensor& reference) {
  return {.samples = output.dim(0), .outputs = {{"y", output, reference}}};
}

double score(const MetricOptions& options, std::vector<MetricInput> batches) {
  const std::unique_ptr<Metric> metric = make_metric(options);
  MetricState state;
  int64_t samples = 0;
  for (MetricInput& batch : batches) {
    batch.first_sample = std::exchange(samples, samples + batch.samples);
    metric->add(batch, state);
  }
  metric->warn(state);
  return metric->result(state);
}

TEST(Metric, TiesGoToTheFirstClassAndNaNsAreNeverRight) {
  const Tensor scores = floats({5, 2}, {0, 0, NAN, 1, 1, NAN, NAN, NAN, 1, 0});
  EXPECT_EQ(score({"top1"}, {with_labels(scores, integers({0, 0, 0, 0, 0}))}), 0.4);
  EXPECT_EQ(score({"top1"}, {with_labels(scores, integers({1, 1, 1, 1, 1}))}), 0);
  EXPECT_EQ(score({"top5"}, {with_labels(full({1, 6}, 0, DType::kFloat32), integers({4}))}), 1);
  EXPECT_EQ(score({"top5"}, {with_labels(full({1, 6}, 0, DType::kFloat32), integers({5}))}), 0);
  const Tensor reference = broadcast_to(floats({2}, {1, 0}), {5, 2});
  EXPECT_EQ(score({"agreement"}, {with_reference(scores, reference)}), 0.4);
  EXPECT_EQ(score({"auc"}, {with_labels(floats({2}, {NAN, 0}), integers({1, 0}))}), 0);
  EXPECT_EQ(score({"auc"}, {with_labels(floats({2}, {NAN, 0}), integers({0, 1}))}), 0);
}

TEST(Metric, AModelWithTiesAgreesWithItself) {
  const Tensor scores = floats({2, 3}, {0, 0, 0, 1, 1, 0});
  EXPECT_EQ(score({"agreement"}, {with_reference(scores, scores)}), 1);
}

TEST(Metric, FindsTheClassesInEachLayout) {
  const Tensor scores = floats({2, 3}, {0, 5, 1, 7, 2, 3});
  const Tensor labels = integers({1, 2});
  for (const Shape& shape : std::vector<Shape>{{2, 3, 1, 1}, {2, 1, 1, 3}, {2, 1, 3}, {2, 3, 1}}) {
    EXPECT_EQ(score({"top1"}, {with_labels(reshape(scores, shape), labels)}), 0.5)
        << to_string(shape);
  }
  EXPECT_EQ(score({"top1"}, {with_labels(scores, floats({2, 1}, {1, 2}))}), 0.5);
  EXPECT_EQ(score({"top1"}, {with_labels(scores, floats({2, 3}, {0, 1, 0, 0, 0, 1}))}), 0.5);
  EXPECT_EQ(score({"top1"}, {with_labels(integers({1, 0}), labels)}), 0.5);
  EXPECT_EQ(score({"top1"}, {with_labels(floats({3}, {0, 5, 1}), integers({1}))}), 1);
  EXPECT_EQ(score({.name = "top1", .label_offset = -1}, {with_labels(scores, integers({2, 1}))}),
            1);
  EXPECT_EQ(score({.name = "top1", .ignore_label = 2}, {with_labels(scores, labels)}), 1);
}

TEST(Metric, TheWholeDataSetDecidesBetweenLogitsAndProbabilities) {
  const MetricInput small = with_labels(floats({2, 1}, {0.2, 0.8}), integers({0, 1}));
  EXPECT_EQ(score({"top1"}, {small}), 1);
  EXPECT_EQ(score({"top1"}, {small, with_labels(floats({2}, {-3, 3}), integers({0, 1}))}), 0.75);
}

TEST(Metric, ExplainsLabelsThatDoNotFit) {
  const auto message = [](const char* metric, const Tensor& labels) -> std::string {
    try {
      score({metric}, {with_labels(full({2, 3}, 0, DType::kFloat32), labels)});
    } catch (const LabelError& error) {
      return fmt::format("row {}: {}", error.row(), error.what());
    } catch (const InputError& error) {
      return error.what();
    }
    return "accepted";
  };
  EXPECT_THAT(message("top1", integers({0, 3})), HasSubstr("row 1: label 3 is out of range"));
  EXPECT_THAT(message("top1", floats({2}, {0.5, 1})), HasSubstr("row 0: label 0.5 is not a whole"));
  EXPECT_THAT(message("top1", floats({2, 3}, {1, 0, 0, 1, 1, 0})), HasSubstr("row 1: the one-hot"));
  EXPECT_THAT(message("top1", floats({2, 2}, {1, 0, 0, 1})),
              HasSubstr("needs labels of shape [2]"));
  EXPECT_THAT(message("auc", integers({0, 1})), HasSubstr("scores 3 classes"));
  EXPECT_THAT(message("mae", full({2, 3}, NAN, DType::kFloat32)), HasSubstr("the label is nan"));
  EXPECT_THAT(message("perplexity", integers({0, 1})), HasSubstr("needs logits"));
  EXPECT_THAT(message("map", integers({0, 1})), HasSubstr("not boxes"));
}

TEST(Metric, SqnrPoolsTheFiniteValuesOfComparableOutputs) {
  const MetricInput first = with_reference(floats({1, 2}, {7, 5}), floats({1, 2}, {6, -INFINITY}));
  const MetricInput second = with_reference(floats({1, 2}, {8, 0}), floats({1, 2}, {8, NAN}));
  const MetricInput reshaped = with_reference(floats({1, 1}, {1}), floats({1, 2}, {1, 2}));
  testing::internal::CaptureStdout();
  EXPECT_DOUBLE_EQ(score({"sqnr"}, {first, reshaped, second, reshaped}), 20);
  EXPECT_THAT(testing::internal::GetCapturedStdout(), HasSubstr("output 'y' in 2 batches"));
  EXPECT_TRUE(std::isnan(score({"sqnr"}, {reshaped})));
  EXPECT_EQ(score({"sqnr"}, {second}), HUGE_VAL);
  EXPECT_EQ(score({"sqnr"}, {with_reference(floats({1}, {NAN}), floats({1}, {1}))}), -HUGE_VAL);
}

TEST(Metric, CosineOfZeroAndNaNVectors) {
  const Tensor own = floats({4, 2}, {0, 0, 0, 0, NAN, 1, 2, 0});
  const Tensor reference = floats({4, 2}, {0, 0, 1, 0, 1, 1, 1, 0});
  EXPECT_EQ(score({"cosine"}, {with_reference(own, reference)}), 0.5);
}

MetricInput one_image(const Tensor& output) {
  return {.samples = 1,
          .outputs = {{"y", output, output}},
          .labels = Tensor::of<double>({1, 8}, {0, 10, 10, 20, 20, 0, 0, 400}),
          .image_geometry = Tensor::of<double>({1, 6}, {100, 100, 1, 1, 0, 0})};
}

TEST(Metric, MapAsksForTheBoxFormatWhenTheShapeFitsSeveral) {
  const MetricInput one_class = one_image(floats({1, 1, 6}, {20, 20, 20, 20, 0.9, 0.8}));
  EXPECT_THAT([&] { score({"map"}, {one_class}); },
              ThrowsMessage<InputError>(HasSubstr("`box_format`")));
  EXPECT_EQ(score({.name = "map", .box_format = "yolov5"}, {one_class}), 1);
  EXPECT_EQ(score({"map"}, {one_image(floats({1, 6}, {10, 10, 30, 30, 0.9, 0}))}), 1);
  EXPECT_EQ(score({"map"}, {one_image(floats({0, 6}, {}))}), 0);
}

MetricInput random_batch(const std::string& metric, uint64_t seed) {
  const auto uniform = [&](const Shape& shape, double limit) {
    return random_uniform(shape, seed++) * limit;
  };
  if (metric == "map") {
    const Tensor corners = uniform({9, 4}, 6) + floats({4}, {7, 7, 27, 27});
    const Tensor tied_scores = map(MapOp::kFloor, uniform({9, 1}, 4));
    return one_image(concatenate({corners, tied_scores, full({9, 1}, 0, DType::kFloat32)}, 1));
  }
  if (metric == "mel_distance") {
    return {.samples = 3, .outputs = {{"y", uniform({3, 700}, 1), uniform({3, 600}, 1)}}};
  }
  if (metric == "wer") {
    const Tensor scores = uniform({3, 9, 3}, 1);
    const Tensor spellings = Tensor::of<uint8_t>({1, 3, 1}, {0, ' ', 'a'});
    return {.samples = 3,
            .outputs = {{"y", scores, scores}},
            .labels = broadcast_to(Tensor::of<uint8_t>({1, 3}, {'a', ' ', 'a'}), {3, 3}),
            .vocabulary = broadcast_to(spellings, {3, 3, 1})};
  }
  const Shape shape = {3, 4, metric == "auc" ? 2 : 7};
  // Magnitudes differ from batch to batch, so that a sum in floats would depend on the order.
  const double magnitude = std::ldexp(1, static_cast<int>(seed % 7));
  const bool is_regression = metric == "rmse" || metric == "mae";
  return {.samples = 3,
          .outputs = {{"y", uniform(shape, magnitude), uniform(shape, magnitude)}},
          .labels = is_regression
                        ? uniform(shape, 1)
                        : cast(uniform({3, 4}, static_cast<double>(shape[2])), DType::kInt64)};
}

TEST(Metric, StatesMergeExactlyInAnyOrderAndGrouping) {
  constexpr int kBatches = 12;
  for (const std::string& name : metric_names()) {
    const std::unique_ptr<Metric> metric = make_metric({name});
    if (!metric) continue;
    std::vector<MetricInput> batches;
    MetricState expected;
    for (int batch = 0; batch < kBatches; ++batch) {
      batches.push_back(random_batch(name, 10 * batch));
      batches.back().first_sample = 3 * batch;
      metric->add(batches.back(), expected);
    }
    ASSERT_TRUE(std::isfinite(metric->result(expected))) << name;

    for (unsigned seed = 0; seed < 10; ++seed) {
      std::mt19937 random(seed);
      std::ranges::shuffle(batches, random);
      std::vector<MetricState> ranks(1 + random() % 15);
      for (const MetricInput& batch : batches) metric->add(batch, ranks[random() % ranks.size()]);
      MetricState merged;
      for (const MetricState& rank : ranks) merged.merge(decoded<MetricState>(encode(rank)));
      EXPECT_TRUE(merged == expected) << name << ", seed " << seed;
      EXPECT_EQ(metric->result(merged), metric->result(expected)) << name << ", seed " << seed;
    }
  }
}

double run_script(const std::string& script) {
  return run_command({.name = "command", .command = {"sh", "-c", script, "script"}}, "a b;c.onnx");
}

TEST(Command, TakesTheNumberOnTheLastLine) {
  EXPECT_EQ(run_script(R"(seq 100000; printf '50%%\r 0.25 \r\n\n')"), 0.25);
  EXPECT_EQ(run_script(R"(test "$1" = 'a b;c.onnx' && echo $#)"), 1);
}

TEST(Command, ExplainsEachFailure) {
  const auto fails_with = [](const std::string& script, const std::string& text) {
    EXPECT_THAT([&] { run_script(script); }, ThrowsMessage<Error>(HasSubstr(text)));
  };
  fails_with("echo 1; exit 7", "failed with status 7");
  fails_with("kill -TERM $$", "killed by signal 15");
  fails_with("true", "printed nothing");
  fails_with("echo 0.9 accuracy", "printed '0.9 accuracy'");
  fails_with("echo nan", "printed 'nan'");
}

}  // namespace
}  // namespace wring
