#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "prune/criteria.h"

// The passes of pruning, for any step that prunes. Each is a collective of `worker`, which may be a
// task's.
namespace wring {

class Dataset;
class Worker;

struct ScoreOptions {
  Criterion criterion = Criterion::kL1;
  bool use_labels = true;  // for kTaylor, if the data has them
  uint64_t seed = 0;
};

// Thrown on every rank, before the pass begins.
class NoGradient : public InputError {
 public:
  using InputError::InputError;
};

// Groups that stay whole, and units that are already masked, score 0. Only kTaylor reads `data`, in
// one pass; it may throw NoGradient.
UnitScores score_units(const Model& model, const ChannelGroups& groups, const ScoreOptions& options,
                       const Dataset* data, Worker& worker);

// Whether any axis of an input but its first may vary.
bool has_free_sample_axes(const Model& model);
inline constexpr int64_t kAssumedSize = 64;

// By node. Free axes are those of the first batch of `data`, or kAssumedSize if that is null.
std::map<std::string, int64_t> multiply_adds_on(const Model& model, const Dataset* data);

struct RepairOptions {
  int passes = 3;                            // at least, if there are that many layers
  int64_t most_bytes = int64_t{512} << 20U;  // of one pass's moments
  uint64_t seed = 0;
};

struct RepairedLayer {
  std::string name;
  int64_t inputs = 0;    // the channels that it still reads
  int64_t refitted = 0;  // those of them whose weights were refitted
  std::string reason;    // if none were
};

// Refits each layer that loses inputs, a run of layers in each pass over `data`. A later pass also
// makes up for what the earlier layers lost. The model stays uncut, but may gain biases, so
// `groups` is found again, with the same numbering. Returns the layers in execution order.
std::vector<RepairedLayer> repair(Model& model, ChannelGroups& groups, const KeptUnits& kept,
                                  const RepairOptions& options, const Dataset& data,
                                  Worker& worker);

// How many passes that takes.
int count_repair_passes(const Model& model, const ChannelGroups& groups, const KeptUnits& kept,
                        const RepairOptions& options);

}  // namespace wring
