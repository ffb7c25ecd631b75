#pragma once

#include <optional>

#include "coordinator/runtime/account.h"
#include "worker/worker.h"

namespace wring {

struct CheckedSamples {
  const Dataset& data;
  bool takes_any_rows;    // the model, so that batches may be cut
  int64_t multiply_adds;  // of one sample
};

// For one rank. The steps decide by wring's simulation, so this tells if the `compressed` model's
// engine gives another SQNR. Absent if the outputs have none, or the samples cannot be run.
std::optional<SimulationCheck> check_simulation(const Candidate& baseline,
                                                const Candidate& compressed, Device& device,
                                                int threads, const CheckedSamples& samples);

std::string describe_gap(const SimulationCheck& check, const std::string& runtime);

template <typename Archive>
void serialize(Archive& archive, SimulationCheck& check) {
  auto& [samples, simulated_db, measured_db, has_gap] = check;
  archive(samples, simulated_db, measured_db, has_gap);
}

}  // namespace wring
