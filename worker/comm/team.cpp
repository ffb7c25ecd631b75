#include "worker/comm/team.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>
#include <utility>

#include "core/tensor/device.h"
#include "core/tensor/layout.h"
#include "worker/comm/communicator.h"
#include "worker/comm/cores.h"
#include "worker/comm/nccl_trial.h"
#include "worker/comm/reducer.h"

namespace wring {
namespace {

enum class FailureKind : uint8_t { kNone, kError, kInput, kBatch };

struct Failure {
  FailureKind kind = FailureKind::kNone;
  std::string message;

  bool operator==(const Failure&) const = default;
};

Failure describe(const std::exception_ptr& failure) {
  if (!failure) return {};
  try {
    std::rethrow_exception(failure);
  } catch (const BatchError& error) {
    return {FailureKind::kBatch, error.what()};
  } catch (const InputError& error) {
    return {FailureKind::kInput, error.what()};
  } catch (const std::bad_alloc&) {
    return {FailureKind::kError, "out of memory; use a smaller batch_size or fewer ranks a host"};
  } catch (const std::exception& error) {
    return {FailureKind::kError, error.what()};
  } catch (...) {
    return {FailureKind::kError, "an unknown failure"};
  }
}

// The lowest failed rank speaks for all.
std::exception_ptr choose_failure(const std::vector<Failure>& failures) {
  const auto first = std::ranges::find_if(
      failures, [](const Failure& failure) { return failure.kind != FailureKind::kNone; });
  const auto rank = first - failures.begin();
  const bool all_alike = std::ranges::count(failures, *first) == std::ssize(failures);
  // The coordinator alone reads the recipe; another rank's bad input may be its host's own.
  const bool about_the_job =
      first->kind == FailureKind::kBatch || (first->kind == FailureKind::kInput && rank == 0);
  const std::string message = all_alike || about_the_job
                                  ? first->message
                                  : fmt::format("rank {}: {}", rank, first->message);
  if (first->kind == FailureKind::kError) return std::make_exception_ptr(Error(message));
  return std::make_exception_ptr(InputError(message));
}

Tensor padded_bytes(std::string_view bytes, int64_t length) {
  Tensor tensor = Tensor::empty({length}, DType::kUInt8);
  const std::span<uint8_t> values = tensor.mutable_values<uint8_t>();
  std::fill(std::ranges::copy(bytes, values.begin()).out, values.end(), 0);
  return tensor;
}

}  // namespace

std::unique_ptr<Team> Team::join() {
  auto team = std::make_unique<Team>(started_by_launcher() ? make_mpi_communicator()
                                                           : make_single_process_communicator());
  if (const char* path = std::getenv("WRING_TRACE")) {
    team->guard([&] {
      if (team->is_coordinator()) team->trace_.write_to(path);
    });
  }
  return team;
}

Team::Team(std::unique_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {}
Team::~Team() = default;

int Team::rank() const { return communicator_->rank(); }
int Team::size() const { return communicator_->size(); }

int Team::local_rank() const {
  const std::vector<int> neighbours = communicator_->ranks_on_host();
  return static_cast<int>(std::ranges::find(neighbours, rank()) - neighbours.begin());
}

int Team::first_rank_on_host() const { return communicator_->ranks_on_host().front(); }

void Team::reduce_integers(std::span<int64_t> values, Reduction reduction) {
  if (values.empty()) return;
  const WorkTrace::Span span(trace_, WorkTrace::Kind::kAllReduce,
                             std::ssize(std::as_bytes(values)));
  Tensor message = Tensor::copy_of(values.data(), {std::ssize(values)}, DType::kInt64);
  communicator_->all_reduce(message, reduction);
  std::ranges::copy(message.values<int64_t>(), values.begin());
}

int64_t Team::greatest(int64_t value) {
  reduce_integers({&value, 1}, Reduction::kMax);
  return value;
}

std::vector<std::string> Team::gather_strings(const std::string& bytes) {
  const WorkTrace::Span span(trace_, WorkTrace::Kind::kAllGather, std::ssize(bytes));
  if (size() == 1) return {bytes};
  const Tensor gathered_lengths =
      communicator_->all_gather(Tensor::scalar<int64_t>(std::ssize(bytes)));
  const std::span<const int64_t> lengths = gathered_lengths.values<int64_t>();
  const int64_t longest = std::ranges::max(lengths);
  const Tensor whole = communicator_->all_gather(padded_bytes(bytes, longest));
  std::vector<std::string> parts;
  for (const int64_t length : lengths) {
    parts.emplace_back(static_cast<const char*>(whole.address()) + parts.size() * longest, length);
  }
  return parts;
}

void Team::guard(const std::function<void()>& work) {
  std::exception_ptr own_failure;
  ++guard_depth_;
  try {
    work();
  } catch (...) {
    own_failure = std::current_exception();
  }
  if (!agreed_failure_) exchange_status(own_failure);
  const bool unwound = guard_depth_-- <= failure_depth_;
  if (agreed_failure_) {
    std::rethrow_exception(unwound ? std::exchange(agreed_failure_, nullptr) : agreed_failure_);
  }
}

void Team::exchange_status(const std::exception_ptr& failure) {
  // A rank may fail before it enters a guard that the others are in, so the outermost one counts.
  constexpr int64_t kHealthy = INT64_MIN;
  const int64_t status = greatest(failure ? -guard_depth_ : kHealthy);
  if (status == kHealthy) return;

  const Failure own = describe(failure);
  std::vector<Failure> failures;
  for (const std::string& bytes : gather_strings(static_cast<char>(own.kind) + own.message)) {
    failures.push_back({static_cast<FailureKind>(bytes.front()), bytes.substr(1)});
  }
  agreed_failure_ = choose_failure(failures);
  failure_depth_ = static_cast<int>(-status);
}

void Team::stop_if_any_rank_failed() {
  if (guard_depth_ > 0 && !agreed_failure_) exchange_status(nullptr);
  if (agreed_failure_) std::rethrow_exception(agreed_failure_);
}

void Team::sum(std::span<int64_t> values) {
  stop_if_any_rank_failed();
  reduce_integers(values, Reduction::kSum);
}

void Team::max(std::span<int64_t> values) {
  stop_if_any_rank_failed();
  reduce_integers(values, Reduction::kMax);
}

std::string Team::try_nccl(Device& gpu, double timeout_seconds) {
  constexpr std::chrono::duration<double> kPause(0.01);
  stop_if_any_rank_failed();
  const std::unique_ptr<NcclTrial> trial = start_nccl_trial(*communicator_, gpu, timeout_seconds);
  std::optional<std::string> outcome;
  // Time is counted in rounds, so that it is up on all ranks at once.
  for (int64_t round = 0; round * kPause.count() < timeout_seconds; ++round) {
    std::this_thread::sleep_for(kPause);
    if (!outcome) outcome = trial->outcome();
    std::array<int64_t, 2> news{outcome && !outcome->empty(), !outcome};
    max(news);
    const auto [any_failed, any_waits] = news;
    if (any_failed != 0 || any_waits == 0) return outcome.value_or("");
  }
  return outcome.value_or(
      fmt::format("no answer in {} s (communication.timeout)", timeout_seconds));
}

void Team::connect(Device& device, const ReducerOptions& options) {
  stop_if_any_rank_failed();
  reducer_ = std::make_unique<Reducer>(*communicator_, device, options);
}

void Team::reduce_in_bulk(std::span<int64_t> values, Reduction reduction) {
  stop_if_any_rank_failed();
  if (!reducer_ || values.empty()) return reduce_integers(values, reduction);
  const WorkTrace::Span span(trace_, WorkTrace::Kind::kAllReduce,
                             std::ssize(std::as_bytes(values)));
  if (size() == 1 && &reducer_->device() == &host()) return;
  Tensor message = Tensor::copy_of(values.data(), {std::ssize(values)}, DType::kInt64);
  reducer_->all_reduce(message, reduction);
  message.device().transfer(values.data(), message.address(), values.size_bytes());
}

void Team::reduce(Tensor& values, Reduction reduction) {
  stop_if_any_rank_failed();
  const WorkTrace::Span span(trace_, WorkTrace::Kind::kAllReduce, values.byte_count());
  if (size() == 1) return;
  Device& home = values.device();
  if (reducer_) {
    reducer_->all_reduce(values, reduction);
  } else {
    values = to_device(values, host());
    communicator_->all_reduce(values, reduction);
  }
  values = to_device(values, home);
}

Communicator* Team::carrier_for(const Device& device) const {
  if (&device == &host()) return communicator_.get();
  return reducer_ && &reducer_->device() == &device ? &reducer_->everyone() : nullptr;
}

void Team::broadcast(Tensor& values, int root) {
  stop_if_any_rank_failed();
  const WorkTrace::Span span(trace_, WorkTrace::Kind::kBroadcast, values.byte_count());
  if (size() == 1) return;
  Device& home = values.device();
  if (Communicator* carrier = carrier_for(home)) return carrier->broadcast(values, root);
  Tensor message = to_device(values, host());
  communicator_->broadcast(message, root);
  values = to_device(message, home);
}

void Team::exchange(std::span<const Transfer> sent, std::span<const Transfer> received,
                    Device& device) {
  Communicator* carrier = carrier_for(device);
  std::vector<Transfer> outgoing;
  std::vector<Transfer> incoming;
  if (carrier == nullptr) {
    for (const auto& [peer, values] : sent) outgoing.push_back({peer, to_device(values, host())});
    for (const auto& [peer, room] : received) {
      incoming.push_back({peer, Tensor::empty(room.shape(), room.dtype())});
    }
  }
  stop_if_any_rank_failed();
  if (carrier != nullptr) return carrier->exchange(sent, received);
  communicator_->exchange(outgoing, incoming);
  for (size_t at = 0; at < incoming.size(); ++at) assign(received[at].values, incoming[at].values);
}

Blob Team::broadcast_large(const Blob& bytes) {
  int64_t length = is_coordinator() ? static_cast<int64_t>(bytes.size()) : 0;
  max({&length, 1});
  BlobWriter writer;
  for (int64_t first = 0; size() > 1 && first < length; first += BlobWriter::kPieceBytes) {
    const std::string piece = broadcast(
        is_coordinator() ? std::string(bytes.bytes().substr(first, BlobWriter::kPieceBytes)) : "");
    if (!is_coordinator()) writer.append(piece);
  }
  return is_coordinator() ? bytes : std::move(writer).finish();
}

std::string Team::broadcast(std::string bytes) {
  stop_if_any_rank_failed();
  if (!is_coordinator()) bytes.clear();
  Tensor message = padded_bytes(bytes, greatest(std::ssize(bytes)));
  const WorkTrace::Span span(trace_, WorkTrace::Kind::kBroadcast, message.size());
  communicator_->broadcast(message, 0);
  return {static_cast<const char*>(message.address()), static_cast<size_t>(message.size())};
}

std::vector<std::string> Team::all_gather(const std::string& bytes) {
  stop_if_any_rank_failed();
  return gather_strings(bytes);
}

void Team::barrier() {
  stop_if_any_rank_failed();
  greatest(0);
}

int Team::share_of_cores() {
  const std::vector<int> own = allowed_cores();
  const std::vector<std::string> masks =
      all_gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(int)});
  const std::vector<int> neighbours = communicator_->ranks_on_host();
  std::vector<std::vector<int>> cores_by_rank;
  for (const int neighbour : neighbours) {
    const std::string& mask = masks[neighbour];
    std::memcpy(cores_by_rank.emplace_back(mask.size() / sizeof(int)).data(), mask.data(),
                mask.size());
  }
  return share_cores(cores_by_rank, local_rank(), cpu_quota());
}

void Team::leave(int status) {
  std::fflush(stdout);
  std::fflush(stderr);
  communicator_->finalize();
  std::_Exit(status);
}

}  // namespace wring
