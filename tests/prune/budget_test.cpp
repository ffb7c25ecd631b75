#include "prune/budget.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "core/base/random.h"

namespace wring {
namespace {

using testing::ElementsAre;

TEST(Counts, AreAlignedInChannelsAndRespectGranularity) {
  EXPECT_THAT(allowed_counts({.units = 20}, 8), ElementsAre(8, 16, 20));
  EXPECT_THAT(allowed_counts({.units = 8, .width = 4}, 8), ElementsAre(2, 4, 6, 8));
  EXPECT_THAT(allowed_counts({.units = 36, .granularity = 3}, 4), ElementsAre(12, 24, 36));
  EXPECT_THAT(allowed_counts({.units = 20, .whole_because = "an output"}, 1), ElementsAre(20));
}

TEST(Counts, RoundToTheNearestAndLeaveSomething) {
  const Group group{.units = 10};
  EXPECT_EQ(count_for_ratio(group, 0.3, 1), 7);
  EXPECT_EQ(count_for_ratio(group, 0.25, 1), 7);
  EXPECT_EQ(count_for_ratio(group, 0.99, 1), 1);
  EXPECT_EQ(count_for_ratio(group, 0.99, 4), 4);
  EXPECT_EQ(count_for_ratio(group, 0.05, 4), 10);
}

TEST(LossCurves, PassThroughTheMeasurementsAndNeverRise) {
  const LossCurve losses = loss_from_measurements({{4, 3.0}, {8, 0.5}, {12, 1.0}}, 16);
  EXPECT_EQ(losses[16], 0);
  EXPECT_DOUBLE_EQ(losses[12], 1);
  EXPECT_DOUBLE_EQ(losses[8], 1);
  EXPECT_DOUBLE_EQ(losses[4], 3);
  EXPECT_GT(losses[2], 6);
  EXPECT_TRUE(std::ranges::is_sorted(losses, std::greater()));
}

// Layers in a row, between 3 inputs and 10 outputs.
struct Chain {
  explicit Chain(const std::vector<int64_t>& widths) {
    for (const int64_t width : widths) groups.groups.push_back({.units = width});
    budget.leeway.resize(widths.size());
    budget.cost = [](const UnitCounts& counts) {
      int64_t cost = 3 * counts.front() + 10 * counts.back();
      for (size_t at = 1; at < counts.size(); ++at) cost += counts[at - 1] * counts[at];
      return cost;
    };
    whole = static_cast<double>(budget.cost(widths));
  }

  UnitCounts keep(double share) {
    budget.target = share * whole;
    return share_budget(groups, budget);
  }

  ChannelGroups groups;
  Budget budget;
  double whole;
};

TEST(Budgets, AreMetOnRandomChains) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    uint64_t draws = 0;
    const auto below = [&](int64_t limit) {
      return static_cast<int64_t>(random_bits(seed, draws++) % limit);
    };
    std::vector<int64_t> widths(2 + below(8));
    for (int64_t& width : widths) width = 64 + below(200);
    Chain chain(widths);
    for (size_t group = 0; seed % 2 == 1 && group < widths.size(); ++group) {
      std::vector<double> scores(widths[group]);
      for (double& score : scores) score = static_cast<double>(below(1000) * (1 + group % 3));
      chain.budget.losses.push_back(loss_from_scores(scores));
    }
    const UnitCounts counts = chain.keep(static_cast<double>(20 + below(75)) / 100);
    EXPECT_NEAR(static_cast<double>(chain.budget.cost(counts)) / chain.budget.target, 1, 0.02)
        << seed;
  }
}

TEST(Budgets, TakeEqualSharesWithoutLosses) {
  EXPECT_THAT(Chain({256, 512, 256}).keep(0.254), ElementsAre(128, 256, 128));
}

TEST(Budgets, TakeWhatMattersLeast) {
  Chain chain({64, 64, 64});
  for (const double score : {1.0, 1.0, 1e-3}) {
    chain.budget.losses.push_back(loss_from_scores(std::vector(64, score)));
  }
  EXPECT_THAT(chain.keep(0.74), ElementsAre(64, 64, 32));
}

TEST(Budgets, StopAtWhatTheLeewayAllows) {
  Chain chain({64, 64, 64});
  chain.budget.leeway = {{.fixed = 48}, {.max_ratio = 0.5}, {.align = 24}};
  EXPECT_THAT(chain.keep(0.01), ElementsAre(48, 32, 24));
}

TEST(Budgets, GiveUpOnlyTheDefaultAlignment) {
  Chain chain({32});
  EXPECT_THAT(chain.keep(19.0 / 32), ElementsAre(19));
  chain.budget.leeway[0].align = 8;
  EXPECT_THAT(chain.keep(19.0 / 32), ElementsAre(16));
}

}  // namespace
}  // namespace wring
