#pragma once

#include <string>
#include <vector>

#include "prune/groups.h"

// Takes a sub-network out of a network that was trained to work at several widths.
namespace wring {

// Asks for the leading floor(size * ratio) entries along one axis of some weights.
struct SliceRequest {
  enum class Axis : uint8_t { kOutput, kInput, kFirst, kSecond };
  std::string pattern;  // of the names of weights, or of the layers that they belong to
  Axis axis = Axis::kOutput;
  double ratio = 1;
  std::string where;
};

// The units that the requests leave. Of two requests for one axis of one weight the later decides,
// and axes that none names follow the others. Throws InputError if no cut gives every slice.
KeptUnits leading_units(const Model& model, const ChannelGroups& groups,
                        const std::vector<SliceRequest>& requests);

// Gives each of the model's weights the leading part of the tensor of its name in `source`. Returns
// the weights that have none. Throws InputError if a tensor is too small, or if all have none.
std::vector<std::string> take_weights(Model& model, const NamedTensors& source);

}  // namespace wring
