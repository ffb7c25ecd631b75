#include "worker/comm/communicator.h"

#include "core/tensor/layout.h"

namespace wring {
namespace {

class SingleProcess final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  std::vector<int> ranks_on_host() const override { return {0}; }
  std::unique_ptr<Communicator> split(int /*group*/) override {
    return std::make_unique<SingleProcess>();
  }

  void all_reduce(Tensor& /*values*/, Reduction /*reduction*/) override {}
  void broadcast(Tensor& /*values*/, int /*root*/) override {}
  Tensor all_gather(const Tensor& part) override { return unsqueeze(part, 0); }
  void exchange(std::span<const Transfer> /*sent*/,
                std::span<const Transfer> /*received*/) override {}
};

}  // namespace

std::unique_ptr<Communicator> make_single_process_communicator() {
  return std::make_unique<SingleProcess>();
}

}  // namespace wring
