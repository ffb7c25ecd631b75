#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/settings/settings.h"
#include "core/tensor/cuda/gpu.h"
#include "worker/comm/reducer.h"

namespace wring {

class Team;

// What a recipe, or a command line, asks of the machines.
struct HardwareRequest {
  std::string device = "auto";  // or cpu, cuda
  bool tf32 = false;
  std::string precision = "auto";  // or float32, bfloat16
  std::string library = "auto";    // or mpi, nccl
  ReducerOptions reducer;
  std::string device_where = "--device";  // for messages
  std::string library_where;
};

// Reads `device`, `tf32`, `precision` and `communication` from the top level of a recipe.
HardwareRequest read_hardware_request(const Settings& recipe);

struct DeviceChoice {
  std::optional<Gpu> gpu;
  std::string obstacle;  // why `auto` chose the CPU

  Device& device() const { return gpu ? *gpu->device : host(); }
  void explain() const;  // logs the obstacle, if there is one
};

// For one process, which is number `local_rank` on its host. Throws InputError if `cuda` is asked
// for and cannot be had.
DeviceChoice choose_device(const HardwareRequest& request, int local_rank);

struct Hardware {
  DeviceChoice choice;
  std::string library;             // that merges the statistics, with its version if it is NCCL
  std::vector<std::string> hosts;  // each once, in the order of their ranks
  // All of the machines that decides the bytes written, in words: each kind of GPU and CPU with its
  // libraries. The same on every rank, and at any number or order of ranks of those kinds.
  std::string description;
};

// A collective. Chooses each rank's device, and connects the team. Throws InputError if the ranks
// disagree, and warns of mixed hardware and shared GPUs.
Hardware set_up_hardware(Team& team, const HardwareRequest& request);

}  // namespace wring
