// A Paddle program in either format, then a separator, then its parameters.
#include "core/files/paddle/import.h"
#include "tests/fuzz/fuzzing.h"

void read_input(std::string_view bytes) {
  using namespace wring::paddle;
  constexpr std::string_view kSeparator = "=PARAMS=";
  const size_t end = std::min(bytes.find(kSeparator), bytes.size());
  // A copy, so that reading past its end is caught.
  const std::vector<char> first(bytes.begin(), bytes.begin() + end);
  const std::string_view text(first.data(), first.size());
  bytes.remove_prefix(std::min(end + kSeparator.size(), bytes.size()));

  Program program = is_pir(text) ? parse_pir(text) : parse_program(text);
  const wring::NamedTensors parameters = parse_parameters(bytes, nullptr, parameters_of(program));
  import_program(std::move(program), parameters);
}
