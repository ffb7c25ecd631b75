#pragma once

#include <memory>
#include <optional>
#include <string>

namespace wring {

class Communicator;
class Device;

// One small reduction over NCCL, which shows whether the ranks' GPUs can reach each other. Nothing
// in it waits for another rank's NCCL, which may have failed. Destroying it gives it up.
class NcclTrial {
 public:
  virtual ~NcclTrial() = default;

  // Absent while the reduction is under way. Then empty, or what went wrong on this rank; after
  // which it must not be called again.
  virtual std::optional<std::string> outcome() = 0;
};

// A collective. If giving up takes `timeout_seconds`, that ends the job.
std::unique_ptr<NcclTrial> start_nccl_trial(Communicator& ranks, Device& gpu,
                                            double timeout_seconds);

}  // namespace wring
