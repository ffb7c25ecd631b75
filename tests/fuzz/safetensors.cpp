// A config.json, then a separator, then a safetensors file.
#include "core/files/huggingface/weights.h"
#include "tests/fuzz/fuzzing.h"

void read_input(std::string_view bytes) {
  using namespace wring::huggingface;
  constexpr std::string_view kSeparator = "=WEIGHTS=";
  const size_t end = std::min(bytes.find(kSeparator), bytes.size());
  const std::string_view config = bytes.substr(0, end);
  bytes.remove_prefix(std::min(end + kSeparator.size(), bytes.size()));

  const StoredTensors stored = parse_safetensors(bytes, nullptr);
  build_graph(place_weights(describe(parse_json(config)), stored));
}
