#pragma once

#include <filesystem>

#include "core/graph/graph.h"

namespace wring {

struct Job;

// A collective. Lowers `model` to the recipe's target, on rank 0 at least, and writes it to `file`.
// Rank 0 leaves room for the external tables in the data file, and every rank encodes its share of
// their rows straight into it. Their constants in `model` then hold only a shape and a type.
void write_deployable(Job& job, Model& model, const std::filesystem::path& file);

}  // namespace wring
