#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "compression/step.h"
#include "prune/criteria.h"

namespace wring {

// Of each stream of a language model's activations, which are mostly on disk in any case.
inline constexpr int64_t kRepairBytesInMemory = int64_t{16} << 20U;

struct RepairOptions {
  int passes = 3;                            // at least, if there are that many layers
  int64_t most_bytes = int64_t{512} << 20U;  // of one pass's moments
  uint64_t seed = 0;
};

struct RepairedLayer {
  std::string name;
  int64_t inputs = 0;           // the channels that it still reads
  int64_t refitted = 0;         // those of them whose weights were refitted
  std::string reason;           // if none were
  bool is_substituted = false;  // see LayerFit
};

// Refits each layer that loses inputs, a run of layers at each stop of one sweep. A later run also
// makes up for what the earlier layers lost. The model stays uncut, but may gain biases, so
// `groups` is found again, with the same numbering. Returns the layers in execution order. A
// collective of `worker`, which may be a task's.
std::vector<RepairedLayer> repair(Model& model, ChannelGroups& groups, const KeptUnits& kept,
                                  const RepairOptions& options, const Dataset& data,
                                  Worker& worker);

// A layer of a language model that writes to the residual stream.
struct ResidualLayer {
  std::string layer;
  std::vector<int64_t> kept;  // of its inputs
  double rows = 0;            // in all the data; 0 if they are not those of the original's layer
  std::string sum;            // the Add that reads its output, or ""
};

// The same as repair(), for a model that may already differ from its `original`. Each run is a
// stop, or several to fit the memory. No layer gains a bias, and each has all its inputs refitted.
std::vector<RepairedLayer> refit_readers(Model& model, const Model& original,
                                         const std::vector<std::vector<ResidualLayer>>& runs,
                                         const RepairOptions& options, const Dataset& data,
                                         Worker& worker);

void add_repairs(const std::vector<RepairedLayer>& layers, StepOutcome& outcome);

// Scales each group's scores to the harm that will remain once its readers are repaired, so that a
// budget is met where `data` suffices to make up for it.
UnitScores discounted_by_repair(UnitScores scores, const Model& model, const ChannelGroups& groups,
                                const Dataset& data);

// How many passes repair() takes, at most.
int count_repair_passes(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                        const RepairOptions& options);

}  // namespace wring
