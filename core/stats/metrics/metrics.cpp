#include "core/stats/metrics/metrics.h"

#include "core/base/log.h"
#include "core/base/text.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr std::string_view kIncomparable = "incomparable ";

}  // namespace

Counted::Counted(const Tensor& valid, const Shape& shape) {
  if (!valid.defined()) return;
  storage_ = row_major(broadcast_to(valid, shape));
  flags_ = storage_.values<bool>();
}

Counted::Counted(const MetricInput& batch, const Shape& positions)
    : Counted(batch.valid_positions ? batch.valid_positions(positions) : Tensor(), positions) {}

Tensor dense_floats(const Tensor& x) { return row_major(cast(x, DType::kFloat32)); }

Shape without_ones(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

bool is_comparable(const MetricOutput& output, MetricState& state) {
  if (output.value.shape() == output.reference.shape()) return true;
  ++state.counts[std::string(kIncomparable) + output.name];
  return false;
}

void warn_of_incomparable(const std::string& metric, const MetricState& state) {
  for (const auto& [name, batches] : state.counts) {
    if (!name.starts_with(kIncomparable)) continue;
    log_warning(fmt::format(
        "{} leaves out output '{}' in {}, where the two models gave it different shapes", metric,
        name.substr(kIncomparable.size()), count_of(batches, "batch", "batches")));
  }
}

}  // namespace wring
