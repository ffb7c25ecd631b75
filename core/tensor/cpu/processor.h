#pragma once

#include <string>

namespace wring::cpu {

// The model of processor and its caches, by whose sizes oneDNN divides its sums. It has no setting
// for them, so processors that differ in this may round differently.
std::string describe_processor();

}  // namespace wring::cpu
