#pragma once

#include <nccl.h>

#include <cstring>

#include "core/tensor/cuda/nvidia/runtime.h"
#include "worker/comm/communicator.h"

namespace wring::nccl {

struct Api {
  cuda::SharedLibrary library{"nccl", NCCL_MAJOR};
  WRING_IMPORT(ncclAllGather);
  WRING_IMPORT(ncclAllReduce);
  WRING_IMPORT(ncclBroadcast);
  WRING_IMPORT(ncclCommAbort);
  WRING_IMPORT(ncclCommDestroy);
  WRING_IMPORT(ncclCommGetAsyncError);
  WRING_IMPORT(ncclCommInitRank);
  WRING_IMPORT(ncclCommInitRankConfig);
  WRING_IMPORT(ncclGetErrorString);
  WRING_IMPORT(ncclGetLastError);
  WRING_IMPORT(ncclGetUniqueId);
  WRING_IMPORT(ncclGetVersion);
  WRING_IMPORT(ncclGroupEnd);
  WRING_IMPORT(ncclGroupStart);
  WRING_IMPORT(ncclRecv);
  WRING_IMPORT(ncclSend);
};

// Throws InputError if NCCL is not installed.
inline const Api& api() {
  static const Api loaded;
  return loaded;
}

// A collective. Gives every rank the first one's new id, and whether that could make one.
inline ncclResult_t share_new_id(Communicator& ranks, ncclUniqueId& id) {
  struct {
    ncclUniqueId id;
    ncclResult_t result;
  } made{};
  if (ranks.rank() == 0) made.result = api().ncclGetUniqueId(&made.id);
  Tensor bytes = Tensor::copy_of(&made, {sizeof(made)}, DType::kUInt8);
  ranks.broadcast(bytes, 0);
  std::memcpy(&made, bytes.address(), sizeof(made));
  id = made.id;
  return made.result;
}

}  // namespace wring::nccl
