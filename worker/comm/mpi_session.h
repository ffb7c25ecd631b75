#pragma once

#include <mpi.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

namespace wring {

// Initializes MPI, and keeps watch over the ranks until it is finalized.
//
// A collective has no time limit, since a rank may rightly keep the others waiting for hours.
// Instead the ranks form a ring, in which the watchdog's thread sends the next rank a heartbeat at
// every tick. A rank that hears none for the limit ends the job.
//
// Ranks can also all be alive and yet wait for ever, as when a link that the ring does not use is
// cut. So a heartbeat also says whether every rank from 0 to its sender has waited for the limit.
class MpiSession {
 public:
  MpiSession();
  // A collective, and the last call. It must come before the session is destroyed.
  void finalize();

  // Hold it around every call of MPI. No heartbeat goes out meanwhile, so a call that blocks must
  // come after a barrier.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // These wait for a request, and take the lock themselves. MPI's own waits spin, taking a core
  // from the very ranks that they wait for.
  void sleep_until_done(MPI_Request request);
  void poll_until_done(MPI_Request request);
  void barrier(MPI_Comm ranks);

 private:
  enum class Beat : uint8_t { kAlive, kAllWaiting, kLast };

  bool poll(MPI_Request& request, int times);
  void join_ring();
  void leave_ring();
  void listen();
  void exchange_beats();
  std::optional<std::string> tick();

  int rank_ = 0;
  int next_ = 0;
  int previous_ = 0;
  std::string previous_host_;

  std::mutex mutex_;  // of MPI, and of these four
  MPI_Request sending_ = MPI_REQUEST_NULL;
  MPI_Request receiving_ = MPI_REQUEST_NULL;
  Beat sent_ = Beat::kAlive;
  Beat arriving_ = Beat::kAlive;

  std::atomic<Beat> heard_ = Beat::kAlive;
  std::atomic<bool> is_waiting_ = false;
  std::atomic<int> ticks_waiting_ = 0;  // for one request
  std::atomic<int> ticks_unsent_ = 0;
  std::atomic<int> ticks_unheard_ = 0;
};

}  // namespace wring
