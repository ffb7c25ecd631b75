#include "tests/fuzz/arrays.h"
#include "tests/fuzz/fuzzing.h"

void read_input(std::string_view bytes) {
  if (wring::is_idx(bytes)) read_array(bytes);
}
