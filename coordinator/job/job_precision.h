#pragma once

#include "core/tensor/precision.h"

namespace wring {

struct Job;

// A collective, once the job's data is open: for the products of its training and packing.
Precision choose_precision(const Job& job);

}  // namespace wring
