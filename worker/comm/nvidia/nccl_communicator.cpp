#include <chrono>
#include <functional>
#include <thread>

#include "core/base/error.h"
#include "core/tensor/cuda/nvidia/runtime.h"
#include "worker/comm/communicator.h"
#include "worker/comm/deadline.h"
#include "worker/comm/nvidia/nccl_api.h"

namespace wring {

using nccl::api;

namespace {

ncclDataType_t nccl_type(DType type) {
  if (type == DType::kInt64) return ncclInt64;
  if (type == DType::kFloat32) return ncclFloat32;
  if (type == DType::kFloat64) return ncclFloat64;
  throw Error("cannot all-reduce {} values", name_of(type));
}

std::string describe_failure(const std::string& what) {
  return fmt::format(
      "NCCL on {} {}; run with NCCL_DEBUG=INFO to see why, or set `communication.library: mpi`",
      host_name(), what);
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::unique_ptr<Communicator> ranks, Device& gpu, double timeout_seconds)
      : ranks_(std::move(ranks)), gpu_(gpu), timeout_seconds_(timeout_seconds) {
    const Deadline deadline = start("connecting");
    cuda::stream_of(gpu_);  // NCCL, the stream and the event take the calling thread's GPU
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&message_ready_, cudaEventDisableTiming));
    ncclUniqueId id{};
    check(nccl::share_new_id(*ranks_, id));
    check(api().ncclCommInitRank(&handle_, size(), id, rank()));
  }

  ~NcclCommunicator() override {
    const Deadline deadline = start("disconnecting");
    api().ncclCommDestroy(handle_);
    cudaEventDestroy(message_ready_);
    cudaStreamDestroy(stream_);
  }

  int rank() const override { return ranks_->rank(); }
  int size() const override { return ranks_->size(); }
  std::vector<int> ranks_on_host() const override { return ranks_->ranks_on_host(); }

  std::unique_ptr<Communicator> split(int group) override {
    return make_nccl_communicator(ranks_->split(group), gpu_, timeout_seconds_);
  }

  void all_reduce(Tensor& values, Reduction reduction) override {
    run(values, [&] {
      return api().ncclAllReduce(
          values.address(), values.address(), values.size(), nccl_type(values.dtype()),
          reduction == Reduction::kSum ? ncclSum : ncclMax, handle_, stream_);
    });
  }

  void broadcast(Tensor& values, int root) override {
    run(values, [&] {
      return api().ncclBroadcast(values.address(), values.address(), values.byte_count(), ncclUint8,
                                 root, handle_, stream_);
    });
  }

  Tensor all_gather(const Tensor& part) override {
    Shape shape = part.shape();
    shape.insert(shape.begin(), size());
    Tensor whole = Tensor::empty(shape, part.dtype(), gpu_);
    run(part, [&] {
      return api().ncclAllGather(part.address(), whole.address(), part.byte_count(), ncclUint8,
                                 handle_, stream_);
    });
    return whole;
  }

  void exchange(std::span<const Transfer> sent, std::span<const Transfer> received) override {
    for (const auto& transfers : {sent, received}) {
      for (const Transfer& each : transfers) require_on_gpu(each.values);
    }
    if (sent.empty() && received.empty()) return;
    run((sent.empty() ? received : sent).front().values, [&] {
      check(api().ncclGroupStart());
      for (const auto& [peer, values] : sent) {
        check(api().ncclSend(values.address(), values.byte_count(), ncclUint8, peer, handle_,
                             stream_));
      }
      for (const auto& [peer, values] : received) {
        check(api().ncclRecv(values.address(), values.byte_count(), ncclUint8, peer, handle_,
                             stream_));
      }
      return api().ncclGroupEnd();
    });
  }

 private:
  void require_on_gpu(const Tensor& message) const {
    if (&message.device() == &gpu_ && message.is_row_major()) return;
    throw Error("NCCL takes row-major tensors on its GPU");
  }

  Deadline start(const char* activity) const {
    return {timeout_seconds_,
            describe_failure(fmt::format("was still {} after {} s (communication.timeout)",
                                         activity, timeout_seconds_))};
  }

  void check(ncclResult_t result) const {
    if (result == ncclSuccess) return;
    end_job(describe_failure(fmt::format("failed: {}: {}", api().ncclGetErrorString(result),
                                         api().ncclGetLastError(handle_))));
  }

  static void check(cudaError_t status) {
    if (status == cudaSuccess) return;
    end_job(describe_failure(fmt::format("failed: {}", cudaGetErrorString(status))));
  }

  // In training, another thread goes on filling the GPU's stream. On a stream of its own, a call
  // waits only for the work before it, and overlaps the rest. Nothing need wait for the call in
  // turn, since it has ended on return; that also keeps two communicators from running at once.
  //
  // It polls, since a network fault leaves the stream waiting for ever and shows only to those who
  // ask.
  void run(const Tensor& message, const std::function<ncclResult_t()>& enqueue) const {
    require_on_gpu(message);
    const Deadline deadline = start("waiting for the other ranks");
    check(cudaEventRecord(message_ready_, cuda::stream_of(gpu_)));
    check(cudaStreamWaitEvent(stream_, message_ready_));
    check(enqueue());
    for (cudaError_t status; (status = cudaStreamQuery(stream_)) != cudaSuccess;) {
      if (status != cudaErrorNotReady) check(status);
      ncclResult_t fault = ncclSuccess;
      check(api().ncclCommGetAsyncError(handle_, &fault));
      check(fault);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  std::unique_ptr<Communicator> ranks_;
  Device& gpu_;
  double timeout_seconds_;
  cudaStream_t stream_ = nullptr;
  cudaEvent_t message_ready_ = nullptr;
  ncclComm_t handle_ = nullptr;
};

}  // namespace

std::string load_nccl() {
  int version = 0;
  api().ncclGetVersion(&version);
  return fmt::format("NCCL {}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> ranks,
                                                     Device& gpu, double timeout_seconds) {
  return std::make_unique<NcclCommunicator>(std::move(ranks), gpu, timeout_seconds);
}

}  // namespace wring
