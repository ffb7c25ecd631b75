#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

namespace wring {

struct PackedFormat;

// What some work is expected to take of one rank.
struct Forecast {
  // At their peaks, in bytes.
  int64_t memory = 0;     // private, beyond what the program itself takes
  int64_t temporary = 0;  // in the temporary folder

  // Of its busiest thread. Products count multiply-adds.
  double products = 0;  // in the worker's precision
  double exact_products = 0;
  double elements = 0;                              // passed over by lighter operations
  std::map<const PackedFormat*, double> roundings;  // weights

  // For work that comes later, when the memory is free again.
  void then(const Forecast& next) {
    memory = std::max(memory, next.memory);
    temporary += next.temporary;
    products += next.products;
    exact_products += next.exact_products;
    elements += next.elements;
    for (const auto& [format, weights] : next.roundings) roundings[format] += weights;
  }
};

}  // namespace wring
