#include "quant/pack/codebook_search.h"

#include <cmath>
#include <limits>

namespace wring {

CodebookSearch::CodebookSearch(const BlockScheme& scheme)
    : scheme_(scheme),
      halved_(*scheme.codebook),
      unconstrained_(scheme),
      levels_(scheme.group),
      tried_(scheme.group) {}

GroupGrids CodebookSearch::fit_factors(const std::vector<GroupProblem>& groups) {
  // A codebook has few entries with many large magnitudes, so it wants larger scales.
  constexpr float kHeadroom = 1.1F;
  GroupGrids factors = unconstrained_.fit_factors(groups);
  for (float& factor : factors.scale) {
    factor = storable_factor(scheme_.factor_type, kHeadroom * std::abs(factor));
  }
  return factors;
}

GroupGrids CodebookSearch::search(const GroupProblem& group, const GroupGrids& factors) {
  const auto [lowest, highest] = scheme_.multiples;
  GroupGrids best;
  Lanes least;
  least.fill(std::numeric_limits<float>::quiet_NaN());  // which no error reaches
  // The good ones are mostly large, and once one is known, the small ones are soon given up.
  for (int64_t multiple = highest; multiple >= lowest; multiple -= scheme_.multiple_step) {
    Lanes scales = factors.scale;
    for (float& scale : scales) scale *= static_cast<float>(multiple);
    const Lanes errors = round_to_codebook(group, halved_, scales, least, tried_.data());
    for (size_t lane = 0; lane < kOutputsAtOnce; ++lane) {
      const bool is_better = multiple == highest || errors[lane] < least[lane];
      if (!is_better) continue;
      least[lane] = errors[lane];
      best.scale[lane] = scales[lane];
      for (size_t k = 0; k < levels_.size(); ++k) levels_[k][lane] = tried_[k][lane];
    }
  }
  return best;
}

}  // namespace wring
