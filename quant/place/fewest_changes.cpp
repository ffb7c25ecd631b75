#include "quant/place/fewest_changes.h"

#include <algorithm>
#include <numeric>

namespace wring {

Changes first_changes(size_t count) {
  Changes changes(count);
  std::iota(changes.begin(), changes.end(), 0);
  return changes;
}

std::optional<size_t> leading_run(size_t known_too_few, size_t count, const Suffices& suffices) {
  size_t too_few = known_too_few;
  size_t enough = too_few;
  for (size_t stride = 1; enough == too_few; stride *= 2) {
    if (too_few == count) return std::nullopt;
    enough = std::min(too_few + stride, count);
    if (!suffices(first_changes(enough))) too_few = enough;
  }
  while (enough - too_few > 1) {
    const size_t middle = std::midpoint(too_few, enough);
    (suffices(first_changes(middle)) ? enough : too_few) = middle;
  }
  return enough;
}

Changes without_needless(Changes changes, const Suffices& suffices) {
  for (size_t position = changes.size(); position-- > 0;) {
    Changes fewer = changes;
    fewer.erase(fewer.begin() + static_cast<ptrdiff_t>(position));
    if (suffices(fewer)) changes = std::move(fewer);
  }
  return changes;
}

}  // namespace wring
