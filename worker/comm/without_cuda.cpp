#include "core/base/error.h"
#include "worker/comm/communicator.h"
#include "worker/comm/nccl_trial.h"

namespace wring {

std::string load_nccl() { throw InputError("this wring was built without CUDA"); }

// NOLINTNEXTLINE(performance-unnecessary-value-param): the real one keeps it
std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> /*ranks*/,
                                                     Device& /*gpu*/, double /*timeout_seconds*/) {
  throw InputError("this wring was built without CUDA");
}

std::unique_ptr<NcclTrial> start_nccl_trial(Communicator& /*ranks*/, Device& /*gpu*/,
                                            double /*timeout_seconds*/) {
  throw InputError("this wring was built without CUDA");
}

}  // namespace wring
