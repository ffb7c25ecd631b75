#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/data/dataset.h"

// The two orders in which people keep numbered names: 1, 10, 2 and 1, 2, 10.
namespace wring {

using NameOfIndex = std::function<std::string(int64_t)>;

// Of names in bytewise order, the place of each if runs of digits counted by their value. Empty if
// none would move.
std::vector<int64_t> find_numeric_places(int64_t count, const NameOfIndex& name_of);

// "'10' comes before '2'": two names whose order depends on the rule. `numeric_places` is not
// empty.
std::string describe_disorder(const std::vector<int64_t>& numeric_places,
                              const NameOfIndex& name_of);

// The place of each file's labels in `options.labels`; empty if it is the file's own. Throws
// InputError if the two orders differ, and the options choose neither.
std::vector<int64_t> places_of_labels(std::vector<int64_t> numeric_places,
                                      const NameOfIndex& name_of, const DatasetOptions& options);

}  // namespace wring
