#include "worker/worker.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>

#include "core/files/onnx.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "tests/worker/arrays.h"
#include "tests/worker/thread_ranks.h"

namespace wring {
namespace {

using testing::Each;
using testing::HasSubstr;

Model parse(const std::string& graph) {
  return parse_onnx(R"(<ir_version: 8, opset_import: ["" : 17]>)" + graph);
}

Model identity() { return parse("g (float[N, 4] x) => (float[N, 4] y) { y = Identity(x) }"); }

std::vector<std::string> on_workers(int ranks, int threads,
                                    const std::function<void(Worker&)>& work) {
  return run_ranks(ranks, [&](Team& team) {
    Worker worker(team, host(), threads);
    work(worker);
  });
}

TEST(Worker, MapsTasksInOrderAndSumsAlikeAtAnyRankCount) {
  const Arrays data(random_uniform({9, 4}, 1) * 1e3, 2);
  const auto add_up = [&](Worker& worker, double factor) {
    return worker.sum("adding", data, {{4}}, DType::kFloat64,
                      [&](const Batch& batch, const Worker::AddTerm& add) {
                        add(0, reduce(ReduceOp::kSum, batch.inputs.at("x") * factor, {0}, false));
                      });
  };
  std::vector<std::vector<double>> expected;
  on_workers(1, 1, [&](Worker& worker) {
    for (const double factor : {0, 1, 2}) {
      expected.push_back(add_up(worker, factor).front().to_vector<double>());
    }
  });
  EXPECT_THAT(expected[1],
              testing::Pointwise(testing::DoubleNear(0.01),
                                 reduce(ReduceOp::kSum, data.x, {0}).to_vector<double>()));
  for (const int ranks : {1, 2, 7}) {
    const auto endings = on_workers(ranks, 2, [&](Worker& worker) {
      EXPECT_EQ(add_up(worker, 1).front().to_vector<double>(), expected[1]);
      const std::vector<Tensors> results = worker.map(
          "trying", 3,
          [&](int64_t task, Worker& alone) { return add_up(alone, static_cast<double>(task)); });
      for (size_t task = 0; task < expected.size(); ++task) {
        EXPECT_EQ(results.at(task).front().to_vector<double>(), expected[task]);
      }
    });
    EXPECT_THAT(endings, Each(""));
  }
}

TEST(Worker, StopsEveryRankWhenATaskFails) {
  const auto endings = on_workers(3, 1, [](Worker& worker) {
    worker.map("trying", 5, [](int64_t task, Worker&) {
      if (task == 4) throw Error("no solution");
      return Tensors();
    });
  });
  EXPECT_THAT(endings, Each(HasSubstr("no solution")));
}

using Stats = std::map<std::string, TensorStats>;

// Also checks that every rank arrives at the same statistics, and sees all the progress.
Stats collect(const Model& model, const Dataset& data, const std::vector<std::string>& tensors,
              int ranks = 1, int threads = 1) {
  std::vector<StatsRequest> requests;
  requests.reserve(tensors.size());
  for (const std::string& tensor : tensors) requests.push_back({tensor, true, true, -1});
  std::vector<Stats> results(ranks);
  const auto endings = run_ranks(ranks, [&](Team& team) {
    int64_t progress = 0;
    const AnnouncePass announce = [&](const Workload&, int64_t) {
      return [&](int64_t done) { progress = done; };
    };
    results[team.rank()] = Worker(team, host(), threads, announce).collect(model, data, requests);
    EXPECT_EQ(progress, data.sample_count());
  });
  EXPECT_THAT(endings, Each(""));
  EXPECT_EQ(std::ranges::count(results, results[0]), ranks);
  return results[0];
}

TEST(Worker, StatisticsAreTheSameAtAnyRankAndThreadCount) {
  const Model model = parse("g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }");
  Tensor x = random_uniform({7, 4}, 1) + -0.5;
  x.mutable_values<float>()[21] = 1e6;
  const Arrays data(x, 2);
  const Stats expected = collect(model, data, {"x", "y"});
  EXPECT_EQ(finite_count(expected.at("y").histogram), 28);
  EXPECT_EQ(expected.at("y").histogram.max, 1e6);
  EXPECT_EQ(expected.at("y").samples, 7);
  for (const int ranks : {1, 2, 3, 7}) {
    for (const int threads : {1, 3}) {
      EXPECT_TRUE(collect(model, data, {"x", "y"}, ranks, threads) == expected) << ranks;
    }
  }
}

TEST(Worker, MergesATensorThatOneRankAloneSees) {
  const Model model = parse(R"(g (float[1, 1] x) => (float[1, 1] y) <float limit = {5}> {
    large = Greater(x, limit)
    y = If(large) <
      then_branch = a () => (float[1, 1] rare) { rare = Neg(x) },
      else_branch = b () => (float[1, 1] usual) { usual = Abs(x) }>
  })");
  const Stats stats = collect(model, Arrays(Tensor::of<float>({3, 1}, {1, 9, 2}), 1), {"rare"}, 3);
  EXPECT_EQ(finite_count(stats.at("rare").histogram), 1);
  EXPECT_EQ(stats.at("rare").histogram.min, -9);

  const Stats never = collect(model, Arrays(Tensor::of<float>({2, 1}, {1, 2}), 1), {"rare"}, 3);
  EXPECT_TRUE(never.at("rare") == TensorStats());
}

TEST(Worker, CountsAndNamesValuesThatAreNotFiniteOnOneRank) {
  const Model model = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Log(x) }");
  testing::internal::CaptureStdout();
  const Stats stats = collect(model, Arrays(Tensor::of<float>({2, 2}, {1, 1, 0, -1}), 1), {"y"}, 2);
  EXPECT_THAT(testing::internal::GetCapturedStdout(), HasSubstr("'y' (1 NaN, 1 infinite)"));
  const Histogram& histogram = stats.at("y").histogram;
  EXPECT_EQ(histogram.nans, 1);
  EXPECT_EQ(histogram.infinities, 1);
  EXPECT_EQ(histogram.min, 0);
}

TEST(Worker, PaddingAndRepeatedRowsChangeNoStatistic) {
  const Model model = parse(R"(g (float[N, T, 4] x) => (float[N, T, 4] y) { y = Neg(x) })");
  // Quarters add up exactly, however they are grouped.
  const Tensor x = map(MapOp::kRound, random_uniform({5, 2, 4}, 2) * 64) * 0.25;
  Arrays padded(pad(x, {0, 0, 0}, {0, 1, 0}, Tensor::scalar(1e9F)), 3);
  padded.mask = cast(pad(full({5, 2}, 1, DType::kFloat32), {0, 0}, {0, 1}, Tensor::scalar(0.0F)),
                     DType::kBool);
  padded.fills_last_batch = true;
  EXPECT_TRUE(collect(model, padded, {"x", "y"}, 2) == collect(model, Arrays(x, 3), {"x", "y"}));
}

TEST(Worker, ABadBatchAnywhereStopsEveryRankWithItsMessage) {
  const Model model = identity();
  for (int trial = 0; trial < 14; ++trial) {
    Arrays data(random_uniform({7, 4}, 3), 1);
    data.on_read = [&](int64_t batch) {
      if (batch == trial % 7) throw InputError("cat.jpg is cut short");
    };
    const auto work = [&](Worker& worker) { worker.collect(model, data, {{"y"}}); };
    EXPECT_THAT(on_workers(3, 1 + trial / 7, work), Each("input: cat.jpg is cut short")) << trial;
  }
}

TEST(Worker, OtherRanksStopWithoutFinishingTheirShare) {
  const Model model = identity();
  Arrays endless(broadcast_to(Tensor::scalar(1.0F), {int64_t{1} << 40, 4}), 1);
  endless.on_read = [](int64_t batch) {
    if (batch == 1) throw Error("disk failed");
  };
  const auto work = [&](Worker& worker) { worker.collect(model, endless, {{"y"}}); };
  EXPECT_THAT(on_workers(2, 2, work), Each("error: rank 1: disk failed"));
}

// Ten samples, of which the first seven are labelled with their best class.
Arrays labelled(int64_t batch_size) {
  Arrays data(random_uniform({10, 4}, 4), batch_size);
  data.labels = concatenate({reduce(ReduceOp::kArgMax, slice(data.x, 0, 0, 7), {1}, false),
                             reduce(ReduceOp::kArgMin, slice(data.x, 0, 7, 3), {1}, false)},
                            0);
  return data;
}

TEST(Worker, ScoresAreTheSameAtAnyBatchSizeAndRankCount) {
  const Model original = identity();
  const Model negated = parse("g (float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }");
  for (const auto& [batch_size, ranks] : {std::pair{1, 3}, {3, 1}, {3, 2}, {4, 7}, {10, 2}}) {
    Arrays data = labelled(batch_size);
    data.fills_last_batch = ranks > 1;
    const auto work = [&](Worker& worker) {
      const std::vector<Scores> scores =
          worker.evaluate({&original}, {&negated}, &data, {{"top1"}, {"agreement"}, {"sqnr"}});
      EXPECT_EQ(scores[0].baseline, 0.7);
      EXPECT_EQ(scores[0].compressed, 0.3);
      EXPECT_EQ(scores[1].baseline, 1);
      EXPECT_EQ(scores[1].compressed, 0);
      EXPECT_EQ(scores[2].baseline, HUGE_VAL);
      EXPECT_DOUBLE_EQ(scores[2].compressed, 10 * std::log10(0.25));
    };
    EXPECT_THAT(on_workers(ranks, 2, work), Each(""));
  }
}

TEST(Worker, RunsACommandOnceForEachFileAndKeepsTheOrderOfMetrics) {
  const Model original = identity();
  const Model copy = identity();
  const Arrays data = labelled(3);
  const auto work = [&](Worker& worker) {
    const std::vector<Scores> scores =
        worker.evaluate({&original, "0.1"}, {&copy, "-2e-3"}, &data,
                        {{.name = "command", .command = {"echo"}}, {"top1"}});
    EXPECT_EQ(scores[0].baseline, 0.1);
    EXPECT_EQ(scores[0].compressed, -2e-3);
    EXPECT_EQ(scores[1].compressed, 0.7);
  };
  EXPECT_THAT(on_workers(2, 1, work), Each(""));
}

std::vector<std::string> check(const Model& model, const Dataset& data,
                               const MetricOptions& metric) {
  return on_workers(3, 1, [&](Worker& worker) { worker.check_metrics(model, data, {metric}); });
}

TEST(Worker, FindsTheFirstBadLabelBeforeTheLongWork) {
  Arrays data = labelled(2);
  data.labels.mutable_values<int64_t>()[5] = 4;
  data.labels.mutable_values<int64_t>()[9] = 255;
  EXPECT_THAT(check(identity(), data, {"top1"}),
              Each(testing::AllOf(testing::StartsWith("input: list.txt:6: label 4 is out of range"),
                                  HasSubstr("label_offset: -1"))));
  EXPECT_THAT(check(identity(), data, {.name = "top1", .ignore_label = 4}),
              Each(testing::AllOf(HasSubstr("list.txt:10"), HasSubstr("ignore_label: 255"))));
}

TEST(Worker, ALabelAtPaddingMayBeAnything) {
  const Model model = parse("g (float[N, T, 4] x) => (float[N, T, 4] y) { y = Identity(x) }");
  Arrays data(random_uniform({2, 2, 4}, 5), 1);
  data.labels = Tensor::of<int64_t>({2, 2}, {0, 1, 2, -100});
  EXPECT_THAT(check(model, data, {"top1"}), Each(HasSubstr("list.txt:2: label -100")));
  data.mask = map(MapOp::kLess, Tensor::scalar<int64_t>(-1), data.labels);
  EXPECT_THAT(check(model, data, {"top1"}), Each(""));
}

TEST(Worker, AucNeedsBothClassesSomewhereInTheData) {
  const Model model = parse("g (float[N, 1] x) => (float[N, 1] y) { y = Identity(x) }");
  Arrays data(random_uniform({3, 1}, 7), 1);
  data.labels = Tensor::of<int64_t>({0, 0, 1});
  EXPECT_THAT(check(model, data, {"auc"}), Each(""));
  data.labels = Tensor::of<int64_t>({0, 0, 0});
  EXPECT_THAT(check(model, data, {"auc"}),
              Each(HasSubstr("input: metric auc: no label is of class 1")));
}

TEST(Worker, SaysWhatAMetricLacks) {
  const Model model = identity();
  EXPECT_THAT(check(model, labelled(2), {.name = "top1", .output = "z"}),
              Each(HasSubstr("no output 'z'")));
  EXPECT_THAT(check(model, Arrays(random_uniform({2, 4}, 6), 1), {"top1"}),
              Each(HasSubstr("top1 needs labels")));
  EXPECT_THAT(check(model, labelled(2), {"rmse"}), Each(HasSubstr("metric rmse: labels of shape")));
  EXPECT_THAT(check(model, labelled(2), {.name = "command", .command = {"no-such-program"}}),
              Each(testing::StartsWith("input: metric command: cannot find")));
}

}  // namespace
}  // namespace wring
