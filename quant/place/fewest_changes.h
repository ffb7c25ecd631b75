#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

// Finds few of a ranked list of changes that together are enough, in few trials.
namespace wring {

// Positions in the list, ascending.
using Changes = std::vector<size_t>;
using Suffices = std::function<bool(const Changes&)>;

Changes first_changes(size_t count);

// The length of a leading run that suffices, where one change fewer does not; absent if all `count`
// fail. The first `known_too_few` are taken to fail. It makes about 2 log(length) trials.
std::optional<size_t> leading_run(size_t known_too_few, size_t count, const Suffices& suffices);

// Takes back, last first, each change that the others suffice without.
Changes without_needless(Changes changes, const Suffices& suffices);

}  // namespace wring
