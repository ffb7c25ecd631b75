#pragma once

#include <cstdint>
#include <vector>

#include "core/files/model_file.h"

namespace wring {

// What a language model's tokenizer puts before every text; nothing if it has no tokenizer. Throws
// InputError.
std::vector<int64_t> opening_tokens(const ModelFile& model);

}  // namespace wring
