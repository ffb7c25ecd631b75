#include "coordinator/job/finite_weights.h"

#include "core/tensor/finite.h"
#include "worker/comm/team.h"

namespace wring {

void share_finite_checks(Team& team, const Model& model) {
  constexpr int64_t kFewestElementsShared = int64_t{1} << 20U;
  Tensors weights;
  for (const auto& [name, value] : model.graph.constants) {
    if (is_floating(value.dtype()) && value.size() >= kFewestElementsShared)
      weights.push_back(value);
  }
  std::vector<int64_t> are_finite(weights.size());
  team.guard([&] {
    WorkTrace::Span span(team.trace(), WorkTrace::Kind::kDealtTasks, std::ssize(weights),
                         "reading weights");
    for (int64_t at = team.rank(); at < std::ssize(weights); at += team.size()) {
      span.time(at, [&] { are_finite[at] = is_finite(weights[at]) ? 1 : 0; });
    }
  });
  team.max(are_finite);
  for (size_t at = 0; at < weights.size(); ++at)
    remember_is_finite(weights[at], are_finite[at] != 0);
}

}  // namespace wring
