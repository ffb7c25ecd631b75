#include "tests/worker/thread_ranks.h"

#include <algorithm>
#include <barrier>
#include <numeric>
#include <thread>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/comm/communicator.h"

namespace wring {
namespace {

struct Meeting {
  explicit Meeting(int ranks) : barrier(ranks), calls(ranks), tensors(ranks), sent(ranks) {}

  std::barrier<> barrier;
  std::vector<std::string> calls;
  Tensors tensors;
  std::vector<std::span<const Transfer>> sent;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}
  // A rank that leaves early shows up as a mismatch in the others' next call, and not as a hang.
  ~ThreadCommunicator() override {
    meeting_.calls[rank_] = "left";
    meeting_.barrier.arrive_and_drop();
  }

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(meeting_.calls.size()); }
  std::vector<int> ranks_on_host() const override {
    std::vector<int> ranks(size());
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }
  std::unique_ptr<Communicator> split(int /*group*/) override {
    throw Error("groups of ranks are tested under mpirun");
  }

  void all_reduce(Tensor& values, Reduction reduction) override {
    const bool is_sum = reduction == Reduction::kSum;
    assign(values, reduce(is_sum ? ReduceOp::kSum : ReduceOp::kMax,
                          meet(is_sum ? "sum" : "max", values), {0}, false));
  }
  void broadcast(Tensor& values, int root) override {
    assign(values, squeeze(slice(meet("broadcast", values), 0, root, 1), 0));
  }
  Tensor all_gather(const Tensor& part) override { return meet("gather", part); }

  void exchange(std::span<const Transfer> sent, std::span<const Transfer> received) override {
    meeting_.sent[rank_] = sent;
    meet("exchange", Tensor::scalar(0.0F));
    std::vector<std::span<const Transfer>> unread = meeting_.sent;
    for (const auto& [peer, room] : received) {
      const auto next = std::ranges::find(unread[peer], rank_, &Transfer::peer);
      assign(room, next->values);
      unread[peer] = {next + 1, unread[peer].end()};
    }
    meet("exchanged", Tensor::scalar(0.0F));
  }

 private:
  Tensor meet(const std::string& name, const Tensor& own) {
    const std::string call = name + to_string(own.shape());
    meeting_.calls[rank_] = call;
    meeting_.tensors[rank_] = unsqueeze(own, 0);
    meeting_.barrier.arrive_and_wait();
    const bool in_step = std::ranges::count(meeting_.calls, call) == size();
    Tensor all = in_step ? row_major(concatenate(meeting_.tensors, 0)) : Tensor();
    meeting_.barrier.arrive_and_wait();
    if (!in_step) throw Error("the ranks are out of step at {}", call);
    return all;
  }

  Meeting& meeting_;
  int rank_;
};

}  // namespace

std::vector<std::string> run_ranks(int ranks, const std::function<void(Team&)>& work) {
  Meeting meeting(ranks);
  std::vector<std::string> endings(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Team team(std::make_unique<ThreadCommunicator>(meeting, rank));
      try {
        team.guard([&] { work(team); });
      } catch (const InputError& error) {
        endings[rank] = std::string("input: ") + error.what();
      } catch (const Error& error) {
        endings[rank] = std::string("error: ") + error.what();
      }
    });
  }
  threads.clear();
  return endings;
}

}  // namespace wring
