// wring with emulated GPUs, one for each name in CUDA_VISIBLE_DEVICES, and with MPI standing in for
// NCCL. Everything above gpu.h and NCCL's own calls is the real program.
//
// A GPU's name gives its nature: "old" has no memory pools; "MIG-..." are slices of one card; and
// in a trial of NCCL, "hidden" fails, "silent" never answers, and the others then wait for ever.
#include <cstdlib>
#include <ranges>

#include "coordinator/commands.h"
#include "core/base/error.h"
#include "core/tensor/cuda/gpu.h"
#include "core/tensor/layout.h"
#include "tests/support/devices.h"
#include "worker/comm/communicator.h"
#include "worker/comm/nccl_trial.h"

namespace wring {
namespace {

std::string opened_gpu;
int64_t all_reduces = 0;

// Like NCCL, it works in place, and takes only row-major tensors on its GPU.
class EmulatedNccl final : public Communicator {
 public:
  explicit EmulatedNccl(std::unique_ptr<Communicator> ranks) : ranks_(std::move(ranks)) {}

  int rank() const override { return ranks_->rank(); }
  int size() const override { return ranks_->size(); }
  std::vector<int> ranks_on_host() const override { return ranks_->ranks_on_host(); }
  std::unique_ptr<Communicator> split(int group) override {
    return std::make_unique<EmulatedNccl>(ranks_->split(group));
  }

  void all_reduce(Tensor& values, Reduction reduction) override {
    Tensor message = fetch(values);
    ranks_->all_reduce(message, reduction);
    assign(values, message);
    ++all_reduces;
  }
  void broadcast(Tensor& values, int root) override {
    Tensor message = fetch(values);
    ranks_->broadcast(message, root);
    assign(values, message);
  }
  Tensor all_gather(const Tensor& part) override {
    return to_device(ranks_->all_gather(fetch(part)), test::emulated_gpu());
  }

  void exchange(std::span<const Transfer> sent, std::span<const Transfer> received) override {
    const auto fetched = [](std::span<const Transfer> transfers) {
      std::vector<Transfer> copies;
      for (const auto& [peer, values] : transfers) copies.push_back({peer, fetch(values)});
      return copies;
    };
    const std::vector<Transfer> arrived = fetched(received);
    ranks_->exchange(fetched(sent), arrived);
    for (size_t at = 0; at < arrived.size(); ++at) assign(received[at].values, arrived[at].values);
    ++all_reduces;
  }

 private:
  static Tensor fetch(const Tensor& message) {
    if (&message.device() != &test::emulated_gpu() || !message.is_row_major()) {
      throw Error("NCCL takes row-major tensors on its GPU");
    }
    return to_device(message, host());
  }

  std::unique_ptr<Communicator> ranks_;
};

// Whether every rank's GPU can be reached. A collective.
bool all_gpus_answer(Communicator& ranks) {
  Tensor faults = Tensor::scalar<int64_t>(opened_gpu == "hidden" || opened_gpu == "silent" ? 1 : 0);
  ranks.all_reduce(faults, Reduction::kSum);
  return faults.item<int64_t>() == 0;
}

// Each rank comes to its outcome at another time.
class EmulatedTrial final : public NcclTrial {
 public:
  explicit EmulatedTrial(Communicator& ranks)
      : works_(all_gpus_answer(ranks)), polls_left_(3 * ranks.rank()) {}

  std::optional<std::string> outcome() override {
    if (polls_left_-- > 0) return std::nullopt;
    if (opened_gpu == "hidden") return "invalid device ordinal";
    return works_ ? std::optional<std::string>("") : std::nullopt;
  }

 private:
  bool works_;
  int polls_left_;
};

}  // namespace

Gpu open_gpu(int local_rank, bool /*tf32*/) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> names;
  for (const auto name :
       std::views::split(std::string_view(visible == nullptr ? "0" : visible), ',')) {
    names.emplace_back(name.begin(), name.end());
  }
  if (names.empty()) throw InputError("no GPU is visible");
  opened_gpu = names[local_rank % names.size()];
  if (opened_gpu == "old")
    throw Error("CUDA failed while opening the GPU: operation not supported");
  return {&test::emulated_gpu(), "an emulated GPU", opened_gpu,
          opened_gpu.starts_with("MIG-") ? "sliced" : opened_gpu};
}

std::string describe_cuda() { return "emulated"; }

std::string load_nccl() {
  if (std::getenv("WITHOUT_NCCL") != nullptr) throw InputError("libnccl is not installed");
  return "emulated NCCL";
}

std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> ranks,
                                                     Device& /*gpu*/, double /*timeout_seconds*/) {
  if (!all_gpus_answer(*ranks)) throw Error("NCCL failed");
  return std::make_unique<EmulatedNccl>(std::move(ranks));
}

std::unique_ptr<NcclTrial> start_nccl_trial(Communicator& ranks, Device& /*gpu*/,
                                            double /*timeout_seconds*/) {
  return std::make_unique<EmulatedTrial>(ranks);
}

}  // namespace wring

int main(int argc, char** argv) {
  const auto status = static_cast<int>(wring::run_command_line(argc, argv));
  if (status != 0) return status;
  fmt::print(stderr, "GPU {}: {} downloads, {} all-reduces over NCCL\n", wring::opened_gpu,
             wring::test::emulated_downloads(), wring::all_reduces);
  return 0;
}
