#pragma once

#include "core/files/model_file.h"

namespace wring {

struct Job;
struct Recipe;

// Leaves the model in the operators and constants that `format` takes. Its results are the same.
void prepare_for(const FileFormat& format, Model& model);

// Throws InputError, naming the nodes, if the recipe's format cannot hold what the steps gave.
void require_writable(Model model, const Recipe& recipe);

// A collective. Lowers `model` to the recipe's target, on rank 0 at least, and writes it to `file`.
// Where the format has external data, rank 0 leaves room for the external tables in the data file,
// and every rank encodes its share of their rows straight into it. Their constants in `model` then
// hold only a shape and a type.
void write_deployable(Job& job, Model& model, const ModelFile& file);

}  // namespace wring
