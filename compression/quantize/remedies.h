#pragma once

#include <string>
#include <vector>

#include "quant/options.h"

namespace wring {

// A change to how a model is quantized that may win back accuracy, and costs no precision.
struct Remedy {
  std::string name;
  bool recalibrates;
  // False if it changes nothing: it is on already, or does not go with these options.
  bool (*apply)(QuantizeOptions& options);
};

// The cheapest first.
const std::vector<Remedy>& remedies();

// Their names, and those of the means that a repair applies layer by layer.
std::vector<std::string> remedy_names();

}  // namespace wring
