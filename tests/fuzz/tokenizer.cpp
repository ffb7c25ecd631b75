// tokenizer.json, and the text that it is given.
#include "core/text/token_stream.h"
#include "core/text/unicode.h"
#include "tests/fuzz/fuzzing.h"

// The first zero byte divides the two.
void read_input(std::string_view bytes) {
  const std::string_view json = bytes.substr(0, bytes.find('\0'));
  wring::Tokenizer tokenizer = wring::Tokenizer::parse(json);
  std::string_view text = bytes.substr(json.size());
  text = text.substr(0, wring::valid_utf8_length(text));
  if (text.empty()) return;
  wring::TokenStream stream(tokenizer, [](const wring::Tokens& /*tokens*/) {}, 256);
  // Enough for a few passages.
  for (size_t added = 0; added < 5000; added += text.size()) stream.add(text);
  stream.finish();
}
