#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/base/blob.h"
#include "core/base/error.h"
#include "worker/comm/work_trace.h"

namespace wring {

class Communicator;
class Device;
class Reducer;
struct ReducerOptions;
class Tensor;
struct Transfer;
enum class Reduction : uint8_t;

// A fault in the data. Whichever rank was dealt that batch would have met it, so no rank is named.
class BatchError : public InputError {
 public:
  using InputError::InputError;
};

// The ranks of a job. Every rank must make the same collective calls in the same order, from the
// thread that made the team.
//
// Inside guard(), a rank that throws stops the others at their next collective, so code may throw
// anywhere, on any rank, and no rank hangs.
class Team {
 public:
  // The ranks that mpirun or srun started; or, with no launcher, this process alone, without MPI.
  static std::unique_ptr<Team> join();

  explicit Team(std::unique_ptr<Communicator> communicator);
  ~Team();

  int rank() const;
  int size() const;
  int local_rank() const;  // among the ranks on this host
  int first_rank_on_host() const;
  bool is_coordinator() const { return rank() == 0; }

  // Of a job's first rank, if WRING_TRACE names a file.
  WorkTrace& trace() { return trace_; }

  // Runs `work` on every rank. If it throws on any, every rank then throws the same InputError or
  // Error, which names the rank if the failure was that rank's own. Guards may nest.
  void guard(const std::function<void()>& work);

  // Collectives.
  void sum(std::span<int64_t> values);
  void max(std::span<int64_t> values);
  // Tries one reduction over NCCL, until it has worked on every rank or failed on one, or the time
  // is up. Gives what went wrong on this rank, if anything; on some rank it is not empty unless the
  // reduction worked.
  std::string try_nccl(Device& gpu, double timeout_seconds);
  // Chooses how reduce_in_bulk() travels: over NCCL if `device` is a GPU.
  void connect(Device& device, const ReducerOptions& options);
  // The same as sum() or max(), for large messages.
  void reduce_in_bulk(std::span<int64_t> values, Reduction reduction);
  // Of a row-major tensor on any device, where it stays.
  void reduce(Tensor& values, Reduction reduction);
  // As Communicator's, for tensors that every rank has on the same kind of device. They travel over
  // NCCL if that is connected to it.
  void broadcast(Tensor& values, int root);
  void exchange(std::span<const Transfer> sent, std::span<const Transfer> received, Device& device);
  // From rank 0, a piece at a time.
  Blob broadcast_large(const Blob& bytes);
  std::string broadcast(std::string bytes);  // from rank 0
  std::vector<std::string> all_gather(const std::string& bytes);
  void barrier();
  // This rank's share of the cores that it may use, among the ranks on its host; at least 1.
  int share_of_cores();
  // Flushes standard output and error, and ends every rank's process in good order. It unwinds
  // nothing, so other threads may still be computing, though none may be in a collective. It does
  // not ask whether a rank has failed, so it must come straight after another collective.
  [[noreturn]] void leave(int status);

 private:
  // Tells the other ranks of `failure`, which may be null, and learns of theirs. If any rank has
  // one, sets `agreed_failure_`.
  void exchange_status(const std::exception_ptr& failure);
  void stop_if_any_rank_failed();

  // Collectives that do not ask whether a rank has failed.
  void reduce_integers(std::span<int64_t> values, Reduction reduction);
  int64_t greatest(int64_t value);
  std::vector<std::string> gather_strings(const std::string& bytes);
  // For tensors on `device`; null if they must pass through the host.
  Communicator* carrier_for(const Device& device) const;

  WorkTrace trace_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<Reducer> reducer_;  // null before connect()
  int guard_depth_ = 0;
  // Set while the ranks unwind, without talking, to the guard at `failure_depth_`.
  std::exception_ptr agreed_failure_;
  int failure_depth_ = 0;
};

std::string mpi_library_version();

}  // namespace wring
