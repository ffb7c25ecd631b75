#pragma once

#include <map>
#include <optional>
#include <string>

#include "core/graph/packed/activation_rounding.h"
#include "worker/worker.h"

namespace wring {

// A collective, on a few thousand tokens of `text`. It divides the large channels of these layers'
// inputs, in the norm or the layer that makes them, and multiplies the weights that read them. The
// factors are powers of two, so weights keep their type, and the model its values.
void smooth_language_model(Model& model, const std::map<std::string, ActivationRounding>& layers,
                           std::optional<double> alpha, const Dataset& text, Worker& worker);

// Of the changed weights that it puts in the temporary folder.
int64_t count_smoothed_bytes(const Model& model,
                             const std::map<std::string, ActivationRounding>& layers);

}  // namespace wring
