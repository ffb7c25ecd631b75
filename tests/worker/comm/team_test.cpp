#include <gmock/gmock.h>

#include <array>
#include <fstream>
#include <numeric>

#include "tests/worker/thread_ranks.h"
#include "worker/comm/communicator.h"
#include "worker/comm/cores.h"

namespace wring {
namespace {

using testing::Each;
using testing::ElementsAre;

TEST(Team, CollectivesCombineEveryRank) {
  const auto endings = run_ranks(3, [](Team& team) {
    std::array<int64_t, 2> sums = {team.rank(), int64_t{1} << 60};
    team.sum(sums);
    EXPECT_THAT(sums, ElementsAre(3, int64_t{3} << 60));
    std::array<int64_t, 2> maxima = {team.rank(), -team.rank() - 1};
    team.max(maxima);
    EXPECT_THAT(maxima, ElementsAre(2, -1));

    const std::string binary("a\0b", 3);
    EXPECT_EQ(team.broadcast(team.is_coordinator() ? binary : "longer, and ignored"), binary);
    EXPECT_EQ(team.broadcast(""), "");
    EXPECT_THAT(team.all_gather(std::string(team.rank(), 'x')), ElementsAre("", "x", "xx"));
    EXPECT_THAT(team.all_gather(""), ElementsAre("", "", ""));
  });
  EXPECT_THAT(endings, Each(""));
}

TEST(Team, BroadcastsMoreThanAPiece) {
  std::string bytes(2 * BlobWriter::kPieceBytes + 5, '\0');
  std::iota(bytes.begin(), bytes.end(), '\1');
  const auto endings = run_ranks(3, [&](Team& team) {
    EXPECT_TRUE(team.broadcast_large(team.is_coordinator() ? bytes : "").bytes() == bytes);
    EXPECT_TRUE(team.broadcast_large({}).empty());
  });
  EXPECT_THAT(endings, Each(""));
}

TEST(Team, OneProcessNeedsNoMpi) {
  Team team(make_single_process_communicator());
  EXPECT_EQ(team.broadcast("job"), "job");
  EXPECT_THAT(team.all_gather("own"), ElementsAre("own"));
  EXPECT_THAT([&] { team.guard([] { throw InputError("bad"); }); },
              testing::ThrowsMessage<InputError>(testing::StrEq("bad")));
  EXPECT_NO_THROW(team.guard([&] { team.barrier(); }));
}

TEST(Team, AFailureOnAnyRankAtAnyPointStopsAll) {
  constexpr int kPoints = 8;
  for (int trial = 0; trial < 3 * kPoints; ++trial) {
    const int failing_rank = trial / kPoints;
    const auto endings = run_ranks(3, [&](Team& team) {
      int point = 0;
      const auto may_fail = [&] {
        if (point++ == trial % kPoints && team.rank() == failing_rank) throw Error("broken");
      };
      std::array<int64_t, 3> values{};
      may_fail();
      team.sum(values);
      may_fail();
      team.guard([&] {
        may_fail();
        team.broadcast("text");
        may_fail();
        team.guard(may_fail);
      });
      may_fail();
      team.all_gather("part");
      may_fail();
      team.barrier();
      may_fail();
    });
    EXPECT_THAT(endings, Each(fmt::format("error: rank {}: broken", failing_rank))) << trial;
  }
}

TEST(Team, NamesTheRankOnlyIfTheFailureIsItsOwn) {
  const auto on_rank = [](int rank, const auto& error) {
    return run_ranks(3, [&](Team& team) {
      if (rank < 0 || team.rank() == rank) throw error;
    });
  };
  EXPECT_THAT(on_rank(-1, Error("alike")), Each("error: alike"));
  EXPECT_THAT(on_rank(0, InputError("recipe")), Each("input: recipe"));
  EXPECT_THAT(on_rank(2, BatchError("image")), Each("input: image"));
  EXPECT_THAT(on_rank(2, InputError("not mounted")), Each("input: rank 2: not mounted"));
  EXPECT_THAT(on_rank(1, std::bad_alloc()), Each(testing::StartsWith("error: rank 1: out of mem")));
  EXPECT_THAT(run_ranks(3, [](Team& team) { throw Error("own {}", team.rank()); }),
              Each("error: rank 0: own 0"));
}

TEST(Team, GoesOnAfterAnInnerGuardsFailureIsCaught) {
  const auto endings = run_ranks(3, [](Team& team) {
    const auto fail_on_one = [&] {
      if (team.rank() == 1) throw InputError("skip this one");
      team.barrier();
    };
    EXPECT_THROW(team.guard(fail_on_one), InputError);
    EXPECT_EQ(team.all_gather("on").size(), 3);
  });
  EXPECT_THAT(endings, Each(""));
}

TEST(Team, AnotherRanksFailureCannotBeSwallowed) {
  const auto endings = run_ranks(2, [](Team& team) {
    if (team.rank() == 1) throw Error("broken");
    EXPECT_THROW(team.barrier(), Error);
    EXPECT_THROW(team.barrier(), Error);
  });
  EXPECT_THAT(endings, Each("error: rank 1: broken"));
}

std::vector<int> shares(const std::vector<std::vector<int>>& cores, std::optional<double> quota) {
  std::vector<int> result(cores.size());
  for (size_t rank = 0; rank < cores.size(); ++rank) result[rank] = share_cores(cores, rank, quota);
  return result;
}

TEST(Cores, EveryCoreGoesToOneRank) {
  const std::vector<int> all = {0, 1, 2, 3, 4, 5, 6, 7};
  EXPECT_THAT(shares({all}, {}), ElementsAre(8));
  EXPECT_THAT(shares({all, all, all}, {}), ElementsAre(3, 3, 2));
  EXPECT_THAT(shares({{0}, {1}}, {}), ElementsAre(1, 1));
  EXPECT_THAT(shares({{0, 1, 2, 3}, {4, 5, 6, 7}, {0, 1, 2, 3}}, {}), ElementsAre(2, 4, 2));
  EXPECT_THAT(shares({{0}, {0}, {0}}, {}), ElementsAre(1, 1, 1));
  EXPECT_THAT(shares({all, all}, 3.5), ElementsAre(2, 2));
  EXPECT_THAT(shares({all, all}, 0.5), ElementsAre(1, 1));
}

TEST(Cores, TheTightestControlGroupSetsTheQuota) {
  const std::filesystem::path root = testing::TempDir() + fmt::format("wring-cores-{}", getpid());
  const auto write = [&](const std::string& file, const std::string& text) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  write("proc/self/cgroup", "0::/jobs/17\n");
  write("sys/fs/cgroup/jobs/17/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/jobs/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/cpu.max", "400000 100000\n");
  EXPECT_EQ(cpu_quota(root), 2.5);

  write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/docker/a\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root), std::nullopt);
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(cpu_quota(root), 3);
  std::filesystem::remove_all(root);
}

}  // namespace
}  // namespace wring
