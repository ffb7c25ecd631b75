#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "core/base/error.h"
#include "worker/comm/communicator.h"
#include "worker/comm/mpi_session.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

// MPI counts are 32-bit, and a reduction needs scratch space the size of its message.
constexpr size_t kChunkBytes = size_t{64} << 20U;
// A longer message travels in fragments, each of which needs both of its ranks awake.
constexpr size_t kFragmentBytes = size_t{32} << 10U;

constexpr int kTransferTag = 3;  // the session's ring has those below

void require_message(const Tensor& message) {
  if (&message.device() == &host() && message.is_row_major()) return;
  throw Error("MPI takes row-major host tensors");
}

char* byte_at(const Tensor& tensor, size_t offset) {
  return static_cast<char*>(tensor.address()) + offset;
}

MPI_Datatype mpi_type(DType type) {
  if (type == DType::kInt64) return MPI_INT64_T;
  if (type == DType::kFloat32) return MPI_FLOAT;
  if (type == DType::kFloat64) return MPI_DOUBLE;
  throw Error("cannot all-reduce {} values", name_of(type));
}

std::vector<int> find_ranks_on_host(MPI_Comm all, int rank) {
  MPI_Comm neighbours = MPI_COMM_NULL;
  MPI_Comm_split_type(all, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &neighbours);
  int count = 0;
  MPI_Comm_size(neighbours, &count);
  std::vector<int> ranks(count);
  MPI_Allgather(&rank, 1, MPI_INT, ranks.data(), 1, MPI_INT, neighbours);
  MPI_Comm_free(&neighbours);
  return ranks;
}

int64_t number_in(const char* variable, int64_t fallback) {
  const char* text = std::getenv(variable);
  return text == nullptr ? fallback : std::strtoll(text, nullptr, 10);
}

// How many processes the launcher started, at least. An mpirun hands on the variables of an srun
// around it, so its own come first.
int64_t launched_processes() {
  const int64_t count = number_in("OMPI_COMM_WORLD_SIZE",
                                  number_in("PMI_SIZE", number_in("SLURM_STEP_NUM_TASKS", 1)));
  const int64_t rank =
      number_in("OMPI_COMM_WORLD_RANK", number_in("PMI_RANK", number_in("PMIX_RANK", 0)));
  return std::max(count, rank + 1);
}

// MPI's default error handler ends the job, so no call's result needs checking.
class MpiCommunicator final : public Communicator {
 public:
  // Takes over `ranks`; if they are the world, it takes over the session too.
  MpiCommunicator(std::shared_ptr<MpiSession> session, MPI_Comm ranks)
      : session_(std::move(session)), ranks_(ranks) {
    const auto held = session_->lock();
    MPI_Comm_rank(ranks_, &rank_);
    MPI_Comm_size(ranks_, &size_);
    ranks_on_host_ = find_ranks_on_host(ranks_, rank_);
  }

  ~MpiCommunicator() override {
    if (ranks_ == MPI_COMM_WORLD) {
      session_->finalize();
      return;
    }
    const auto held = session_->lock();
    MPI_Comm_free(&ranks_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::vector<int> ranks_on_host() const override { return ranks_on_host_; }

  std::unique_ptr<Communicator> split(int group) override {
    MPI_Comm members = MPI_COMM_NULL;
    session_->barrier(ranks_);
    {
      const auto held = session_->lock();
      MPI_Comm_split(ranks_, group, rank_, &members);
    }
    return std::make_unique<MpiCommunicator>(session_, members);
  }

  void all_reduce(Tensor& values, Reduction reduction) override {
    MPI_Datatype type = mpi_type(values.dtype());
    const int element_bytes = static_cast<int>(size_of(values.dtype()));
    for_each_chunk(values, [&](size_t offset, int bytes, MPI_Request* request) {
      MPI_Iallreduce(MPI_IN_PLACE, byte_at(values, offset), bytes / element_bytes, type,
                     reduction == Reduction::kSum ? MPI_SUM : MPI_MAX, ranks_, request);
    });
  }

  void broadcast(Tensor& values, int root) override {
    for_each_chunk(values, [&](size_t offset, int bytes, MPI_Request* request) {
      MPI_Ibcast(byte_at(values, offset), bytes, MPI_BYTE, root, ranks_, request);
    });
  }

  Tensor all_gather(const Tensor& part) override {
    Shape shape = part.shape();
    shape.insert(shape.begin(), size_);
    Tensor whole = Tensor::empty(shape, part.dtype());
    const auto part_bytes = static_cast<MPI_Aint>(part.byte_count());
    for_each_chunk(part, [&](size_t offset, int bytes, MPI_Request* request) {
      // The ranks' chunks land a whole part apart.
      MPI_Datatype chunk = MPI_DATATYPE_NULL;
      MPI_Datatype spaced_chunk = MPI_DATATYPE_NULL;
      MPI_Type_contiguous(bytes, MPI_BYTE, &chunk);
      MPI_Type_create_resized(chunk, 0, part_bytes, &spaced_chunk);
      MPI_Type_commit(&spaced_chunk);
      MPI_Iallgather(byte_at(part, offset), bytes, MPI_BYTE, byte_at(whole, offset), 1,
                     spaced_chunk, ranks_, request);
      MPI_Type_free(&spaced_chunk);
      MPI_Type_free(&chunk);
    });
    return whole;
  }

  void exchange(std::span<const Transfer> sent, std::span<const Transfer> received) override {
    std::vector<MPI_Request> requests;
    const auto start = [&](const Transfer& transfer, const auto& send_or_receive) {
      require_message(transfer.values);
      const size_t bytes = transfer.values.byte_count();
      const auto held = session_->lock();
      for (size_t offset = 0; offset < bytes; offset += kChunkBytes) {
        send_or_receive(byte_at(transfer.values, offset),
                        static_cast<int>(std::min(kChunkBytes, bytes - offset)), MPI_BYTE,
                        transfer.peer, kTransferTag, ranks_, &requests.emplace_back());
      }
    };
    for (const Transfer& transfer : received) start(transfer, MPI_Irecv);
    for (const Transfer& transfer : sent) start(transfer, MPI_Isend);
    for (MPI_Request request : requests) session_->poll_until_done(request);
  }

  void finalize() override { session_->finalize(); }

 private:
  // Runs the collective that `start(offset, bytes, request)` begins, on each chunk of a message.
  template <typename Start>
  void for_each_chunk(const Tensor& message, const Start& start) {
    require_message(message);
    const size_t bytes = message.byte_count();
    const bool fragmented = bytes > kFragmentBytes;
    // Once all have arrived, polling moves data instead of waiting.
    if (fragmented) session_->barrier(ranks_);
    for (size_t offset = 0; offset < bytes; offset += kChunkBytes) {
      MPI_Request request = MPI_REQUEST_NULL;
      {
        const auto held = session_->lock();
        start(offset, static_cast<int>(std::min(kChunkBytes, bytes - offset)), &request);
      }
      fragmented ? session_->poll_until_done(request) : session_->sleep_until_done(request);
    }
  }

  std::shared_ptr<MpiSession> session_;
  MPI_Comm ranks_;
  int rank_ = 0;
  int size_ = 1;
  std::vector<int> ranks_on_host_;
};

bool has_process_manager() {
  constexpr std::array kVariables = {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"};
  return std::ranges::any_of(kVariables, [](const char* name) { return std::getenv(name); });
}

}  // namespace

bool started_by_launcher() { return has_process_manager() || launched_processes() > 1; }

std::unique_ptr<Communicator> make_mpi_communicator() {
  const int64_t launched = launched_processes();  // before MPI sets variables of its own
  auto communicator =
      std::make_unique<MpiCommunicator>(std::make_shared<MpiSession>(), MPI_COMM_WORLD);
  // An MPI that does not speak its launcher's protocol takes each process for a job of its own.
  if (communicator->size() == 1 && launched > 1) {
    const std::string library = mpi_library_version();
    throw InputError(
        "{} processes were started that cannot reach each other, so each would do the whole job; "
        "this wring uses {}, so start them with its mpirun, or with `srun --mpi={}`",
        launched, library, library.starts_with("Open MPI") ? "pmix" : "pmi2");
  }
  return communicator;
}

std::string mpi_library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string version = text.data();
  return version.substr(0, version.find_first_of(",\n"));
}

}  // namespace wring
