#include "compression/effect/probe_samples.h"

#include <algorithm>

#include "core/data/pieces.h"
#include "core/runtime/cost.h"
#include "worker/worker.h"

namespace wring {
namespace {

// In multiply-adds. A backward pass keeps every activation, so its batches must be small.
constexpr double kBackwardBatch = 2.5e8;
constexpr double kFirstLook = 1e8;
constexpr int64_t kMostBackwardRows = 32;

// A look takes its usual samples, unless they cost over `most` multiply-adds or under `least`.
struct Look {
  int64_t fewest;
  int64_t usual;
  int64_t greatest;
  double least;
  double most;

  int64_t samples(double each) const {
    const double wanted = std::clamp(static_cast<double>(usual), least / each, most / each);
    return static_cast<int64_t>(
        std::clamp(wanted, static_cast<double>(fewest), static_cast<double>(greatest)));
  }
};
constexpr Look kCloseLook{8, 64, 256, 5e9, 1e11};
constexpr Look kEffects{4, 16, 128, 1e9, 2.5e10};

}  // namespace

ProbeSamples::ProbeSamples(const Model& model, const Dataset& data, bool takes_any_rows)
    : data_(data), takes_any_rows_(takes_any_rows), inputs_(input_specs(model)) {
  const bool branches = std::ranges::any_of(
      model.graph.nodes, [](const Node& node) { return !node.subgraphs.empty(); });
  double total = 0;
  int64_t rows = 0;
  const auto add = [&](const std::map<std::string, int64_t>& counts, int64_t rows_counted) {
    for (const auto& [node, count] : counts) {
      work_[node] += static_cast<double>(count);
      total += static_cast<double>(count);
    }
    rows += rows_counted;
  };
  if (has_fixed_sample_shape(model) && !branches && !inputs_.empty()) {
    const Shape& first = *inputs_.front().shape;
    add(count_multiply_adds(model), first.empty() ? 1 : std::max<int64_t>(first[0], 1));
  } else {
    const std::unique_ptr<Dataset> few = pieces(branches ? 4 * data.batch_size() : 1, 1);
    for (int64_t piece = 0; piece < std::min<int64_t>(few->batch_count(), 4); ++piece) {
      const Batch batch = few->read(piece);
      add(count_multiply_adds(model, batch.inputs), batch.rows);
    }
  }
  for (auto& [node, share] : work_) share /= std::max(total, 1.0);
  multiply_adds_ = std::max(total / static_cast<double>(rows), 1.0);
}

std::unique_ptr<Dataset> ProbeSamples::pieces(int64_t samples, int64_t most_rows) const {
  return spread_pieces(data_, inputs_, samples, takes_any_rows_ ? most_rows : data_.batch_size());
}

int64_t ProbeSamples::backward_rows() const {
  return std::clamp<int64_t>(samples_worth(kBackwardBatch), 1, kMostBackwardRows);
}

int64_t ProbeSamples::samples_worth(double multiply_adds) const {
  return static_cast<int64_t>(multiply_adds / multiply_adds_);
}

std::unique_ptr<Dataset> ProbeSamples::first_look() const {
  const int64_t samples = std::max(samples_worth(kFirstLook), data_.sample_count() / 64 + 1);
  // Even ranks get equal shares.
  const int64_t count = std::clamp<int64_t>(samples + samples % 2, 2, 128);
  return pieces(count, backward_rows());
}

std::unique_ptr<Dataset> ProbeSamples::close_look() const {
  const int64_t samples = kCloseLook.samples(multiply_adds_);
  return pieces(samples, std::max<int64_t>(samples / 2, 1));
}

std::unique_ptr<Dataset> ProbeSamples::for_effects() const {
  return pieces(kEffects.samples(multiply_adds_), backward_rows());
}

std::unique_ptr<Dataset> ProbeSamples::some(int64_t count) const {
  return pieces(count, data_.batch_size());
}

int64_t ProbeSamples::projections_for(const Dataset& samples) const {
  const int64_t affordable = std::min(kEffects.samples(multiply_adds_), kEffects.usual);
  return std::max<int64_t>(affordable / samples.sample_count(), 1);
}

}  // namespace wring
