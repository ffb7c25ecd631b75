#pragma once

#include "core/files/model_file.h"

namespace wring {

struct Job;
struct Recipe;

// Leaves the model in the operators and constants that `format` takes. Its results are the same.
void prepare_for(const FileFormat& format, Model& model);

// Of what `model`, which was read from `source`, has and a result lacks: packed types but those
// `kept`, and unless it `keeps_rounding`, a server's rounding of activations.
void warn_of_lost_forms(const Model& model, const ModelFile& source,
                        const std::vector<std::string>& kept, bool keeps_rounding);

// Throws InputError, naming the nodes, if the recipe's format cannot hold what the steps gave.
void require_writable(Model model, const Recipe& recipe);

// By name, the content of the files that the result's runtime reads beside the model's own.
std::map<std::string, std::string> make_files_beside(const Model& model, const Recipe& recipe);

// A decoder with a cache, where `original` has none, is made to take its inputs and give logits.
Model load_result(const ModelFile& file, const Model& original);

// A collective. Lowers `model` to the recipe's target, on rank 0 at least, and writes it to `file`.
// Where the format has pieces, the ranks share them. Where it has external data, rank 0 leaves room
// for the external tables in the data file, and every rank encodes its share of their rows straight
// into it. Their constants in `model` then hold only a shape and a type.
void write_deployable(Job& job, Model& model, const ModelFile& file);

}  // namespace wring
