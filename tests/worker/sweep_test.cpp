#include "worker/sweep.h"

#include <gmock/gmock.h>

#include <atomic>
#include <random>

#include "tests/core/runtime/models.h"
#include "tests/worker/arrays.h"
#include "tests/worker/thread_ranks.h"
#include "worker/pass/padding.h"

namespace wring {
namespace {

constexpr int kSweptLayers = 9;

// Layer i is the node "layer<i>", and makes "y<i>". Each block reads any earlier tensors, so some
// cross many cuts: as tensors, as shapes, in a sequence, or captured by a branch.
Model random_network(uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string weights;
  std::string nodes =
      "t0 = Identity(x) shape = Shape(x) list = SequenceConstruct(x, x) "
      "zero = Constant<value = int64 {0}>() yes = Constant<value = bool {1}>() ";
  const std::vector<std::string> blocks{
      "s{0} = Add(y{0}, t{1}) t{2} = Relu(s{0})",
      "g{0} = Sigmoid(t{1}) s{0} = Mul(t{1}, g{0}) t{2} = Sub(s{0}, y{0})",
      "t{2} = Reshape(y{0}, shape)",
      "s{0} = SequenceAt(list, zero) t{2} = Add(s{0}, y{0})",
      "s{0} = Transpose<perm = [0, 2, 1]>(t{1}) g{0} = MatMul(s{0}, y{0}) t{2} = MatMul(x, g{0})",
      R"(t{2} = If(yes) <
          then_branch = a{0} () => (float[N, 5, 4] p{0}) {{ p{0} = Add(y{0}, t{1}) }},
          else_branch = b{0} () => (float[N, 5, 4] q{0}) {{ q{0} = Neg(x) }}>)"};
  for (int at = 0; at < kSweptLayers; ++at) {
    weights += fmt::format(", float[4, 4] w_{}", at);
    nodes += fmt::format(" y{0} = MatMul(t{1}, w_{0}) ", at, random() % 3 == 0 ? at / 2 : at);
    nodes += fmt::format(fmt::runtime(blocks[random() % blocks.size()]), at, random() % (at + 1),
                         at + 1);
  }
  Model model = test_models::parse(fmt::format(
      "(float[N, 5, 4] x{}) => (float[N, 5, 4] t{}) {{ {} }}", weights, kSweptLayers, nodes));
  for (Node& node : model.graph.nodes) {
    if (node.outputs[0].starts_with("y")) node.name = "layer" + node.outputs[0].substr(1);
  }
  return model;
}

std::vector<Stop> stops_of_size(int layers) {
  std::vector<Stop> stops;
  for (int at = 0; at < kSweptLayers; ++at) {
    if (at % layers == 0) stops.emplace_back();
    stops.back().push_back(fmt::format("layer{}", at));
  }
  return stops;
}

Arrays padded_samples() {
  Arrays data(test_models::noise({11, 5, 4}, 1), 2);
  data.mask = map(MapOp::kLess, test_models::noise({11, 5}, 2), Tensor::scalar(0.6F));
  data.fills_last_batch = true;
  return data;
}

// The marks weigh the values, so that a sum shows both.
Tensor marked_sum(const Tensor& value, const Tensor& marks) {
  return reduce(ReduceOp::kSum, marks.defined() ? value * marks : value * kRealMark, {0}, false);
}

// By running the whole model from its inputs.
Tensor sum_by_replay(const Model& model, const std::string& layer, const Dataset& data,
                     bool follows_padding) {
  const Executor executor(with_outputs(model, {"y" + layer.substr(5)}), host());
  const PaddingFinder padding(model);
  Tensor sum = full({5, 4}, 0, DType::kFloat32);
  for (int64_t number = 0; number < data.batch_count(); ++number) {
    const Batch batch = data.read(number);
    PaddingTrace trace = follows_padding ? padding.trace(batch) : PaddingTrace();
    const MarkedTensor y = executor.run(batch.inputs, trace).front();
    sum = sum + marked_sum(y.value, y.marks);
  }
  return sum;
}

// Of each layer of the stop, in the model and then in the reference.
Tensors sums_at(Sweep& sweep, size_t stop) {
  const Sweep::Slices slices = sweep.move_to(stop);
  const std::vector<Shape> shapes(2 * slices.model.graph.outputs.size(), Shape{5, 4});
  return sweep.sum(slices, shapes,
                   [](const Batch&, const Values& own, const Values& reference, const auto& add) {
                     for (size_t at = 0; at < own.size(); ++at) {
                       add(2 * at, marked_sum(own[at].tensor, own[at].marks));
                       add(2 * at + 1, marked_sum(reference[at].tensor, reference[at].marks));
                     }
                   });
}

void change_layers(const Stop& stop, ConstantEditor& constants) {
  for (const std::string& layer : stop) {
    constants.set_input(layer, 1, test_models::noise({4, 4}, layer.back()));
  }
}

struct SweepSetting {
  int ranks = 1;
  int threads = 1;
  int64_t bytes_in_memory = kActivationBytesInMemory;
  size_t first_stop = 0;
};

// By stop. Layers change as the sweep passes them.
std::vector<Tensors> swept_sums(const Model& model, const std::vector<Stop>& stops,
                                const Dataset& data, const SweepSetting& setting) {
  std::vector<Tensors> sums(stops.size());
  const auto endings = run_ranks(setting.ranks, [&](Team& team) {
    Worker worker(team, host(), setting.threads + team.rank() % 2);
    Sweep sweep("solving", model, &model, stops, data, worker, setting.bytes_in_memory);
    for (size_t stop = 0; stop < stops.size(); ++stop) {
      const Tensors own = stop < setting.first_stop ? Tensors() : sums_at(sweep, stop);
      if (team.is_coordinator()) sums[stop] = own;
      change_layers(stops[stop], sweep.constants());
    }
  });
  EXPECT_THAT(endings, testing::Each(""));
  return sums;
}

TEST(Sweep, SeesWhatRunningFromTheInputsWould) {
  const Arrays data = padded_samples();
  for (uint64_t seed = 0; seed < 9; ++seed) {
    const Model original = random_network(seed);
    const std::vector<Stop> stops = stops_of_size(1 + static_cast<int>(seed % 3));
    const std::vector<Tensors> sums = swept_sums(original, stops, data, {});
    Model changed = original;
    ConstantEditor constants(changed);
    for (size_t stop = 0; stop < stops.size(); ++stop) {
      Tensors expected;
      for (const std::string& layer : stops[stop]) {
        expected.push_back(sum_by_replay(changed, layer, data, true));
        expected.push_back(sum_by_replay(original, layer, data, false));
      }
      EXPECT_TRUE(test_models::agree(sums[stop], expected, 1e-3)) << seed << ", stop " << stop;
      change_layers(stops[stop], constants);
    }
  }
}

TEST(Sweep, IsTheSameOnAnyRanksOnDiskAndAfterSkippingStops) {
  const Arrays data = padded_samples();
  const std::vector<Stop> stops = stops_of_size(2);
  for (uint64_t seed = 0; seed < 3; ++seed) {
    const Model model = random_network(seed);
    const std::vector<Tensors> expected = swept_sums(model, stops, data, {});
    for (const SweepSetting setting : {SweepSetting{3, 2}, SweepSetting{1, 2, 0},
                                       SweepSetting{7, 1, 4000}, SweepSetting{2, 1, 0, 3}}) {
      const std::vector<Tensors> sums = swept_sums(model, stops, data, setting);
      for (size_t stop = setting.first_stop; stop < stops.size(); ++stop) {
        EXPECT_TRUE(test_models::agree(sums[stop], expected[stop], 0)) << seed << ", " << stop;
      }
    }
  }
}

TEST(Sweep, ReadsEachBatchOnceAndShowsOneBar) {
  Arrays data = padded_samples();
  std::atomic<int64_t> reads = 0;
  data.on_read = [&](int64_t /*batch*/) { ++reads; };
  const Model model = random_network(0);
  const std::vector<Stop> stops = stops_of_size(2);
  std::vector<Workload> bars;
  std::vector<int64_t> shown;
  const auto endings = run_ranks(1, [&](Team& team) {
    Worker worker(team, host(), 2, [&](const Workload& workload, int64_t /*done*/) {
      bars.push_back(workload);
      return [&](int64_t done) { shown.push_back(done); };
    });
    Sweep sweep("solving", model, &model, stops, data, worker);
    for (size_t stop = 0; stop < stops.size(); ++stop) {
      sums_at(sweep, stop);
      worker.map("rounding", 3, [](int64_t, Worker&) { return Tensors(); });
    }
  });
  EXPECT_THAT(endings, testing::Each(""));
  EXPECT_EQ(reads, data.batch_count());
  ASSERT_EQ(bars.size(), 1U);
  EXPECT_EQ(bars[0].layers, kSweptLayers);
  EXPECT_TRUE(std::ranges::is_sorted(shown));
  EXPECT_EQ(shown.back(), bars[0].samples);
}

TEST(Segmenter, RunsEachNodeOnceAndLeavesFusionsWhole) {
  Model model = test_models::parse(R"((float[2, 4] x, float[4, 4] w_) => (float[2, 4] y) {
    a = MatMul(x, w_)
    b = MatMul(x, w_)
    c = Add(a, b)
    d = MatMul(c, w_)
    y = MatMul(d, w_)
  })");
  for (Node& node : model.graph.nodes) node.name = node.outputs[0];
  const Segmenter segmenter(model, {{"a"}, {"b"}, {"d"}, {"y"}});
  const auto nodes_before = [&](size_t stop) {
    std::string names;
    const Model slice = segmenter.leading_to(stop);
    for (const Node& node : slice.graph.nodes) names += node.name;
    return names;
  };
  // The sum is a's epilogue, so a waits for it.
  EXPECT_EQ(nodes_before(1), "");
  EXPECT_EQ(nodes_before(2), "abc");
  EXPECT_EQ(nodes_before(3), "d");
  EXPECT_THAT(segmenter.spent_at(2), testing::ElementsAre("x"));
  EXPECT_THAT(segmenter.spent_at(3), testing::ElementsAre("c"));
}

}  // namespace
}  // namespace wring
