#include "prune/groups.h"

#include <array>

namespace wring {

const char* name_of(GroupKind kind) {
  constexpr std::array kNames = {"channels", "feed-forward", "heads"};
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace wring
