#include "worker/comm/mpi_session.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdlib>
#include <thread>
#include <utility>

#include "core/base/error.h"
#include "worker/comm/watchdog.h"

namespace wring {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kHostTag = 1;
constexpr int kBeatTag = 2;
constexpr int kBriefPolls = 8;

// MPI advances only while it is polled, by a round or a few fragments each time.
bool test(MPI_Request& request, int times) {
  int done = 0;
  while (done == 0 && times-- > 0) MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  return done != 0;
}

// On one machine Open MPI would still probe the networks, which is slow, and complain of those that
// it cannot use. A choice on its command line or in the environment stands.
void keep_to_shared_memory_on_one_machine() {
  const char* ranks = std::getenv("OMPI_COMM_WORLD_SIZE");
  const char* local_ranks = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (ranks == nullptr || local_ranks == nullptr || std::string_view(ranks) != local_ranks) return;
  setenv("OMPI_MCA_pml", "ob1", /*replace=*/0);
  setenv("OMPI_MCA_btl", "self,sm", /*replace=*/0);
}

}  // namespace

MpiSession::MpiSession() {
  keep_to_shared_memory_on_one_machine();
  Watchdog& watchdog = Watchdog::of_this_process();
  for (const char* variable : {"PMI_RANK", "PMIX_RANK"}) {
    if (const char* rank = std::getenv(variable)) {
      watchdog.set_rank(static_cast<int>(std::strtol(rank, nullptr, 10)));
    }
  }
  const Deadline deadline = watchdog.deadline("has waited for the other ranks to start");
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) throw Error("this MPI lacks MPI_THREAD_SERIALIZED");
  join_ring();
  watchdog.set_rank(rank_);
  // If it only exited, its neighbours might be the first to abort, each with a status of its own.
  set_job_abort([] { MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE); });
  watchdog.set_check([this] { return tick(); });
}

void MpiSession::finalize() {
  barrier(MPI_COMM_WORLD);
  Watchdog& watchdog = Watchdog::of_this_process();
  watchdog.set_check(nullptr);
  const Deadline deadline = watchdog.deadline("has waited for the other ranks to shut MPI down");
  leave_ring();
  set_job_abort(nullptr);
  MPI_Finalize();
}

void MpiSession::join_ring() {
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  next_ = (rank_ + 1) % size;
  previous_ = (rank_ + size - 1) % size;

  const std::string own = host_name();
  std::array<char, 256> other{};
  MPI_Irecv(other.data(), other.size() - 1, MPI_CHAR, previous_, kHostTag, MPI_COMM_WORLD,
            &receiving_);
  MPI_Isend(own.data(), static_cast<int>(own.size()), MPI_CHAR, next_, kHostTag, MPI_COMM_WORLD,
            &sending_);
  sleep_until_done(std::exchange(receiving_, MPI_REQUEST_NULL));
  sleep_until_done(std::exchange(sending_, MPI_REQUEST_NULL));
  previous_host_ = other.data();
  listen();
}

// MPI must be left with no message on its way.
void MpiSession::leave_ring() {
  ticks_unsent_ = 0;
  sleep_until_done(std::exchange(sending_, MPI_REQUEST_NULL));
  sent_ = Beat::kLast;
  MPI_Isend(&sent_, 1, MPI_BYTE, next_, kBeatTag, MPI_COMM_WORLD, &sending_);
  while (heard_ != Beat::kLast) {
    sleep_until_done(std::exchange(receiving_, MPI_REQUEST_NULL));
    heard_ = arriving_;
    listen();
  }
  sleep_until_done(std::exchange(sending_, MPI_REQUEST_NULL));
}

void MpiSession::listen() {
  if (heard_ == Beat::kLast) return;
  MPI_Irecv(&arriving_, 1, MPI_BYTE, previous_, kBeatTag, MPI_COMM_WORLD, &receiving_);
}

void MpiSession::exchange_beats() {
  while (heard_ != Beat::kLast && test(receiving_, kBriefPolls)) {
    heard_ = arriving_;
    ticks_unheard_ = 0;
    listen();
  }
  const bool all_waiting =
      ticks_waiting_ >= kTicksPerLimit && (rank_ == 0 || heard_ == Beat::kAllWaiting);
  const Beat beat = all_waiting ? Beat::kAllWaiting : Beat::kAlive;
  const bool is_due = ticks_unsent_.exchange(0) > 0 || beat != sent_;
  if (!is_due || !test(sending_, kBriefPolls)) return;
  sent_ = beat;
  MPI_Isend(&sent_, 1, MPI_BYTE, next_, kBeatTag, MPI_COMM_WORLD, &sending_);
  test(sending_, kBriefPolls);
}

std::optional<std::string> MpiSession::tick() {
  if (is_waiting_) ++ticks_waiting_;
  ++ticks_unheard_;
  ++ticks_unsent_;
  // A thread that holds the lock is polling, and then does this itself; or it is stuck.
  if (const std::unique_lock held(mutex_, std::try_to_lock); held) exchange_beats();

  if (ticks_unsent_ >= kTicksPerLimit) return "has been inside one call of MPI";
  if (ticks_unheard_ > kTicksPerLimit) {
    return fmt::format("has heard nothing from rank {} on {}", previous_, previous_host_);
  }
  if (rank_ == 0 && heard_ == Beat::kAllWaiting && ticks_waiting_ >= kTicksPerLimit) {
    return "and all the other ranks are alive, but have waited for one message";
  }
  return std::nullopt;
}

bool MpiSession::poll(MPI_Request& request, int times) {
  const std::scoped_lock held(mutex_);
  const bool done = test(request, times);
  is_waiting_ = !done;
  if (done) ticks_waiting_ = 0;
  // After a long wait, news goes round the ring at once, and not at one rank a tick.
  if (ticks_unsent_ > 0 || ticks_waiting_ >= kTicksPerLimit) exchange_beats();
  return done;
}

void MpiSession::sleep_until_done(MPI_Request request) {
  const Clock::time_point start = Clock::now();
  while (!poll(request, kBriefPolls)) {
    // Even the shortest sleep takes longer than a small message does.
    if (const Clock::duration waited = Clock::now() - start; waited < 200us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 1ms));
    }
  }
}

void MpiSession::poll_until_done(MPI_Request request) {
  while (!poll(request, 256)) std::this_thread::yield();
}

void MpiSession::barrier(MPI_Comm ranks) {
  MPI_Request request = MPI_REQUEST_NULL;
  {
    const std::scoped_lock held(mutex_);
    MPI_Ibarrier(ranks, &request);
  }
  sleep_until_done(request);
}

}  // namespace wring
