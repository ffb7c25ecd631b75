#include "core/files/gguf/gguf.h"

#include "tests/fuzz/fuzzing.h"

void read_input(std::string_view bytes) { build_graph(wring::gguf::parse_model(bytes, nullptr)); }
