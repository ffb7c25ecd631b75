#pragma once

#include "core/graph/graph.h"

namespace wring {

class Team;

// A collective. Plans ask of every weight whether it is finite, and would each read the whole
// model for that. After this they know, and each large weight was read on one rank.
void share_finite_checks(Team& team, const Model& model);

}  // namespace wring
