#include "coordinator/hardware.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/text.h"
#include "core/tensor/device.h"
#include "worker/comm/team.h"
#include "worker/comm/watchdog.h"

namespace wring {
namespace {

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

// A job on GPUs still does some of its arithmetic on its CPUs.
std::string describe_hardware(Team& team, const DeviceChoice& choice) {
  const auto describe = [&](const char* processor, const std::string& own) {
    std::vector<std::string> kinds = distinct_across_ranks(team, own);
    std::ranges::sort(kinds);
    const std::string text = fmt::format("({})", fmt::join(kinds, ") and ("));
    if (kinds.size() > 1) {
      log_warning(
          fmt::format("the ranks run on different kinds of {}, so the result may depend on the "
                      "number of ranks: {}",
                      processor, text));
    }
    return fmt::format("{} {}", processor, text);
  };
  const std::string cpus = describe("CPU", describe_cpu());
  return choice.gpu ? describe("GPU", choice.gpu->model) + " with " + cpus : cpus;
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
  const auto is_shared = [&](const std::string& place) {
    return std::ssize(distinct_across_ranks(team, place + (host_id == nullptr ? "" : host_id))) <
           team.size();
  };
  if (is_shared(choice.gpu->id)) return "it needs a GPU for each rank";
  if (is_shared(fmt::format("{} {} ", team.first_rank_on_host(), choice.gpu->slot))) {
    return "it cannot join MIG slices of one GPU";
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
  std::string obstacle = find_nccl_obstacle(team, choice);
  if (obstacle.empty() && !is_required) {
    obstacle = first_problem(team, team.try_nccl(choice.device(), request.reducer.timeout_seconds));
    if (!obstacle.empty()) {
      log_warning(fmt::format(
          "statistics and gradients go over MPI, which is slower, since a trial of NCCL failed "
          "({}); "
          "let each rank see all of its host's GPUs, as `srun --gpu-bind=none` does, or run with "
          "NCCL_DEBUG=INFO to see why",
          obstacle));
      return false;
    }
  }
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
  request.device = recipe["device"].choice();
  request.device_where = recipe["device"].where();
  request.tf32 = recipe["tf32"].flag();
  request.precision = recipe["precision"].choice();
  request.library = communication["library"].choice();
  request.library_where = communication["library"].where();

  ReducerOptions& reducer = request.reducer;
  reducer.communicators = communication["communicators"].integer();
  reducer.hierarchical = communication["hierarchical"].flag();
  if (const Settings size = communication["group_size"]; size.present()) {
    if (!reducer.hierarchical) size.fail("it has no effect without `hierarchical: true`");
    reducer.group_size = size.integer();
  }
  reducer.timeout_seconds = communication["timeout"].real();
  return request;
}

void DeviceChoice::explain() const {
  if (!obstacle.empty()) log_info("using the CPU, since " + obstacle);
}

DeviceChoice choose_device(const HardwareRequest& request, int local_rank) {
  if (request.device == "cpu") return {};
  try {
    return {.gpu = open_gpu(local_rank, request.tf32)};
  } catch (const Error& error) {
    if (request.device == "auto") return {.obstacle = error.what()};
    throw InputError("{}: cannot use cuda, since {}; put that right, or use cpu or auto",
                     request.device_where, error.what());
  }
}

Hardware set_up_hardware(Team& team, const HardwareRequest& request) {
  const DeviceChoice choice = choose_device(request, team.local_rank());
  require_agreement(team, choice, request);
  Watchdog::of_this_process().set_limit(request.reducer.timeout_seconds, choice.gpu.has_value());
  const std::string description = describe_hardware(team, choice);
  if (choice.gpu) warn_of_shared_gpus(team, *choice.gpu);
  const bool uses_nccl = chooses_nccl(team, choice, request);
  team.connect(uses_nccl ? choice.device() : host(), request.reducer);
  return {choice, uses_nccl ? load_nccl() : "MPI", distinct_across_ranks(team, host_name()),
          description};
}

}  // namespace wring
