#include "coordinator/hardware.h"

#include <algorithm>
#include <cstdlib>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/tensor/device.h"
#include "worker/team.h"
#include "worker/watchdog.h"

namespace wring {
namespace {

constexpr int64_t kMostCommunicators = 16;
constexpr int64_t kLargestGroup = 1 << 20;

std::vector<std::string> distinct_across_ranks(Team& team, const std::string& own) {
  std::vector<std::string> distinct;
  for (std::string& value : team.all_gather(own)) {
    if (std::ranges::find(distinct, value) == distinct.end()) distinct.push_back(std::move(value));
  }
  return distinct;
}

// The first rank's problem, or nothing if every rank's is empty.
std::string first_problem(Team& team, const std::string& own) {
  const std::vector<std::string> problems = team.all_gather(
      own.empty() ? own : fmt::format("rank {} on {}: {}", team.rank(), host_name(), own));
  const auto found = std::ranges::find_if_not(problems, &std::string::empty);
  return found == problems.end() ? "" : *found;
}

void require_agreement(Team& team, const DeviceChoice& choice, const HardwareRequest& request) {
  if (distinct_across_ranks(team, choice.device().name()).size() == 1) return;
  throw InputError(
      "{}: some ranks have a GPU and others have none ({}); give every rank one, or set "
      "`device: cpu`",
      request.device_where, first_problem(team, choice.obstacle));
}

void warn_of_mixed_hardware(Team& team, const DeviceChoice& choice) {
  const std::vector<std::string> kinds =
      distinct_across_ranks(team, choice.gpu ? choice.gpu->model : describe_cpu());
  if (kinds.size() == 1) return;
  log_warning(
      fmt::format("the ranks run on different kinds of {} ({}), so the result may depend on the "
                  "number of ranks",
                  choice.gpu ? "GPU" : "CPU", join(kinds)));
}

void warn_of_shared_gpus(Team& team, const Gpu& gpu) {
  const int64_t gpus = std::ssize(distinct_across_ranks(team, gpu.id));
  if (gpus == team.size()) return;
  log_warning(
      fmt::format("{} ranks share {}, which gives the same result but takes more GPU memory and is "
                  "no faster; start one rank a GPU",
                  team.size(), count_of(gpus, "GPU")));
}

// Why NCCL cannot serve; empty if it can.
std::string find_nccl_obstacle(Team& team, const DeviceChoice& choice) {
  if (!choice.gpu) return "the device is the CPU";
  // NCCL takes ranks with different host ids to be on different hosts.
  const char* host_id = std::getenv("NCCL_HOSTID");
  const std::string place = choice.gpu->id + (host_id == nullptr ? "" : host_id);
  if (std::ssize(distinct_across_ranks(team, place)) < team.size()) {
    return "it needs a GPU for each rank";
  }
  std::string problem;
  try {
    load_nccl();
  } catch (const InputError& error) {
    problem = error.what();
  }
  return first_problem(team, problem);
}

bool chooses_nccl(Team& team, const DeviceChoice& choice, const HardwareRequest& request) {
  const bool is_required = request.library == "nccl";
  if (!is_required && (request.library == "mpi" || !choice.gpu || team.size() == 1)) return false;
  const std::string obstacle = find_nccl_obstacle(team, choice);
  if (obstacle.empty()) return true;
  if (is_required) {
    throw InputError("{}: cannot use NCCL, since {}; use auto or mpi", request.library_where,
                     obstacle);
  }
  log_info("statistics are merged over MPI and not NCCL, since " + obstacle);
  return false;
}

}  // namespace

HardwareRequest read_hardware_request(const Settings& recipe) {
  const Settings communication = recipe["communication"];
  HardwareRequest request;
  request.device = recipe["device"].choice({"auto", "cpu", "cuda"}, request.device);
  request.device_where = recipe["device"].where();
  request.tf32 = recipe["tf32"].flag(request.tf32);
  request.library = communication["library"].choice({"auto", "mpi", "nccl"}, request.library);
  request.library_where = communication["library"].where();

  ReducerOptions& reducer = request.reducer;
  reducer.communicators =
      communication["communicators"].integer(1, kMostCommunicators, reducer.communicators);
  reducer.hierarchical = communication["hierarchical"].flag(reducer.hierarchical);
  if (const Settings size = communication["group_size"]; size.present()) {
    if (!reducer.hierarchical) size.fail("it has no effect without `hierarchical: true`");
    reducer.group_size = size.integer(1, kLargestGroup);
  }
  reducer.timeout_seconds = communication["timeout"].real(0.001, 1e6, reducer.timeout_seconds);
  return request;
}

void DeviceChoice::explain() const {
  if (!obstacle.empty()) log_info("using the CPU, since " + obstacle);
}

DeviceChoice choose_device(const HardwareRequest& request, int local_rank) {
  if (request.device == "cpu") return {};
  try {
    return {.gpu = open_gpu(local_rank, request.tf32)};
  } catch (const InputError& error) {
    if (request.device == "auto") return {.obstacle = error.what()};
    throw InputError("{}: cannot use cuda, since {}; put that right, or use cpu or auto",
                     request.device_where, error.what());
  }
}

Hardware set_up_hardware(Team& team, const HardwareRequest& request) {
  const DeviceChoice choice = choose_device(request, team.local_rank());
  require_agreement(team, choice, request);
  Watchdog::of_this_process().set_limit(request.reducer.timeout_seconds, choice.gpu.has_value());
  warn_of_mixed_hardware(team, choice);
  if (choice.gpu) warn_of_shared_gpus(team, *choice.gpu);
  const bool uses_nccl = chooses_nccl(team, choice, request);
  team.connect(uses_nccl ? choice.device() : host(), request.reducer);
  return {choice, uses_nccl ? load_nccl() : "MPI", distinct_across_ranks(team, host_name())};
}

}  // namespace wring
