#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "core/data/array_file.h"
#include "core/data/input_binding.h"

namespace wring {

// What each array of a file is for.
struct ArrayRoles {
  std::map<std::string, std::string> inputs;  // the array for each fed input
  std::vector<std::string> labels;            // those of the wanted label arrays that are present
  int64_t samples = 0;
};

enum class ArrayUse : uint8_t {
  kSliced,  // every array but a scalar has samples along axis 0
  kWhole,   // the file is one batch
};

// Matches arrays to inputs, and checks their shapes and the mask's from the headers alone. Throws
// InputError.
ArrayRoles assign_roles(const ArrayFile& file, ArrayUse use, const InputBinding& binding,
                        const DatasetOptions& options);

// Warns if the inputs look like images that nothing has scaled.
void warn_of_raw_pixels(const ArrayFile& file, const ArrayRoles& roles,
                        const InputBinding& binding);

}  // namespace wring
