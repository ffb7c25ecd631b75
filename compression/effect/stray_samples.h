#pragma once

#include <set>

#include "worker/worker.h"

namespace wring {

// A collective, which reads the data and runs no model. Finds the samples, at most one in twenty,
// whose greatest magnitude in some floating input is far beyond that of all the others.
std::set<int64_t> find_stray_samples(const Dataset& data, Worker& worker);

}  // namespace wring
