#pragma once

#include <memory>
#include <vector>

#include "worker/comm/communicator.h"

namespace wring {

struct ReducerOptions {
  int communicators = 1;  // used in turn
  // Reduces within each group, then among the groups' first ranks, and broadcasts within each.
  bool hierarchical = false;
  int group_size = 0;            // of consecutive ranks; with 0, each host's ranks are a group
  double timeout_seconds = 300;  // of NCCL
};

// All-reduces the large messages of a job: over NCCL if it is given a GPU, and otherwise over MPI.
// Making one and using it are collectives, as in Communicator.
class Reducer {
 public:
  // `device` is the host or a GPU. `world` must outlive the reducer.
  Reducer(Communicator& world, Device& device, const ReducerOptions& options);

  // `values` is on any device, and is left on the reducer's.
  void all_reduce(Tensor& values, Reduction reduction);

  Device& device() const { return device_; }
  // All the ranks, for tensors on that device.
  Communicator& everyone() const { return everyone_ ? *everyone_ : *routes_.front().group; }

 private:
  struct Route {
    std::unique_ptr<Communicator> group;    // every rank, unless the route is hierarchical
    std::unique_ptr<Communicator> leaders;  // null except on a group's first rank
  };

  Device& device_;
  bool hierarchical_;
  std::vector<Route> routes_;
  std::unique_ptr<Communicator> everyone_;  // null if a route has them all
  size_t turn_ = 0;
};

}  // namespace wring
