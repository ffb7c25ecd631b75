#include "worker/comm/nccl_trial.h"

#include <fmt/format.h>

#include "core/tensor/layout.h"
#include "worker/comm/deadline.h"
#include "worker/comm/nvidia/nccl_api.h"

namespace wring {
namespace {

// A communicator that does not block returns ncclInProgress, and may be aborted at any time. NCCL
// joins two GPUs only when they first exchange something, so to connect would not be enough.
class NonBlockingTrial final : public NcclTrial {
 public:
  NonBlockingTrial(Communicator& ranks, Device& gpu, double timeout_seconds)
      : ranks_(ranks.size()), timeout_seconds_(timeout_seconds) {
    ncclUniqueId id{};
    result_ = nccl::share_new_id(ranks, id);
    if (result_ != ncclSuccess) return;
    count_ = to_device(Tensor::scalar<int64_t>(1), gpu);
    stream_ = cuda::stream_of(gpu);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    result_ = nccl::api().ncclCommInitRankConfig(&handle_, ranks_, id, ranks.rank(), &config);
  }

  ~NonBlockingTrial() override {
    if (handle_ == nullptr) return;
    const Deadline deadline(
        timeout_seconds_,
        fmt::format("NCCL on {} was still ending its trial after {} s (communication.timeout); set "
                    "`communication.library: mpi`",
                    host_name(), timeout_seconds_));
    nccl::api().ncclCommAbort(handle_);
  }

  std::optional<std::string> outcome() override {
    const nccl::Api& api = nccl::api();
    if (result_ == ncclSuccess || result_ == ncclInProgress) {
      const ncclResult_t asking = api.ncclCommGetAsyncError(handle_, &result_);
      if (asking != ncclSuccess) result_ = asking;
    }
    if (result_ == ncclInProgress) return std::nullopt;
    if (result_ != ncclSuccess) {
      return fmt::format("{}: {}", api.ncclGetErrorString(result_), api.ncclGetLastError(nullptr));
    }
    if (!is_enqueued_) {
      is_enqueued_ = true;
      result_ = api.ncclAllReduce(count_.address(), count_.address(), 1, ncclInt64, ncclSum,
                                  handle_, stream_);
      return std::nullopt;
    }
    const cudaError_t status = cudaStreamQuery(stream_);
    if (status == cudaErrorNotReady) return std::nullopt;
    if (status != cudaSuccess) return cudaGetErrorString(status);
    const auto sum = to_device(count_, host()).item<int64_t>();
    return sum == ranks_ ? "" : fmt::format("it counted {} ranks of {}", sum, ranks_);
  }

 private:
  int ranks_;
  double timeout_seconds_;
  Tensor count_;
  cudaStream_t stream_ = nullptr;
  ncclComm_t handle_ = nullptr;
  ncclResult_t result_ = ncclSuccess;  // of the last call
  bool is_enqueued_ = false;
};

}  // namespace

std::unique_ptr<NcclTrial> start_nccl_trial(Communicator& ranks, Device& gpu,
                                            double timeout_seconds) {
  return std::make_unique<NonBlockingTrial>(ranks, gpu, timeout_seconds);
}

}  // namespace wring
