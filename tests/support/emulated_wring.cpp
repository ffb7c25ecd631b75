// wring with emulated GPUs, one for each name in CUDA_VISIBLE_DEVICES, and with MPI standing in for
// NCCL. Everything above gpu.h and make_nccl_communicator() is the real program.
#include <cstdlib>
#include <ranges>

#include "coordinator/commands.h"
#include "core/base/error.h"
#include "core/tensor/cuda/gpu.h"
#include "core/tensor/layout.h"
#include "tests/support/devices.h"
#include "worker/communicator.h"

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

 private:
  static Tensor fetch(const Tensor& message) {
    if (&message.device() != &test::emulated_gpu() || !message.is_row_major()) {
      throw Error("NCCL takes row-major tensors on its GPU");
    }
    return to_device(message, host());
  }

  std::unique_ptr<Communicator> ranks_;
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
  return {&test::emulated_gpu(), "an emulated GPU", opened_gpu};
}

std::string describe_cuda() { return "emulated"; }

std::string load_nccl() {
  if (std::getenv("WITHOUT_NCCL") != nullptr) throw InputError("libnccl is not installed");
  return "emulated NCCL";
}

std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> ranks,
                                                     Device& /*gpu*/, double /*timeout_seconds*/) {
  return std::make_unique<EmulatedNccl>(std::move(ranks));
}

}  // namespace wring

int main(int argc, char** argv) {
  const auto status = static_cast<int>(wring::run_command_line(argc, argv));
  if (status != 0) return status;
  fmt::print(stderr, "GPU {}: {} downloads, {} all-reduces over NCCL\n", wring::opened_gpu,
             wring::test::emulated_downloads(), wring::all_reduces);
  return 0;
}
