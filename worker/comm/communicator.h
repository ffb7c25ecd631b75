#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/tensor/tensor.h"

namespace wring {

enum class Reduction : uint8_t { kSum, kMax };

// A row-major tensor on its way to a rank, or room for one from that rank.
struct Transfer {
  int peer;
  Tensor values;
};

// Moves tensors between ranks. Every rank must make the same calls in the same order, from one
// thread, with row-major tensors of the same type and size. Each returns once its result is there.
// It knows nothing of failures: use it through Team.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // The ranks that share this one's memory, itself included, in ascending order.
  virtual std::vector<int> ranks_on_host() const = 0;
  // The ranks that give the same `group`, in their present order. It must not outlive this one.
  virtual std::unique_ptr<Communicator> split(int group) = 0;

  // In place. `values` is int64, float32 or float64.
  virtual void all_reduce(Tensor& values, Reduction reduction) = 0;
  // Overwrites `values` with those of rank `root`.
  virtual void broadcast(Tensor& values, int root) = 0;
  // Every rank's `part`, stacked along a new first axis.
  virtual Tensor all_gather(const Tensor& part) = 0;
  // Each rank's own lists, which may be empty. Those between two ranks match in order and size.
  virtual void exchange(std::span<const Transfer> sent, std::span<const Transfer> received) = 0;

  // For a process that is about to end without destroying this: takes leave of the other ranks and
  // of the launcher. No communicator may be used afterwards.
  virtual void finalize() {}
};

std::unique_ptr<Communicator> make_single_process_communicator();

// Whether mpirun, mpiexec or srun started this process.
bool started_by_launcher();

// For host tensors. Initializes MPI, and finalizes it when destroyed, so a process may make one.
std::unique_ptr<Communicator> make_mpi_communicator();

// Returns NCCL's name and version. Throws InputError if it is not installed.
std::string load_nccl();

// For tensors on `gpu`, among `ranks`, which carry NCCL's id. A collective. A failure or a
// time-out, here or in a later call, ends the job with a message.
std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> ranks,
                                                     Device& gpu, double timeout_seconds);

}  // namespace wring
