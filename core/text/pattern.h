#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "core/text/json_part.h"

struct pcre2_real_code_8;

namespace wring {

// Something to look for in text. It never matches the empty string. Threads may share it.
class TextPattern {
 public:
  // From {"String": ...} or {"Regex": ...}. Regular expressions there are Oniguruma's, and one that
  // PCRE2 would read differently is an InputError.
  static TextPattern read(const JsonPart& part);
  // These are wring's own, and valid.
  static TextPattern literal(std::string_view text);
  static TextPattern regex(std::string_view expression);
  // As Python's `re.match` reads it. Throws InputError if it is not valid.
  static TextPattern at_start(std::string_view expression);

  // Visits all of `text` in order, as the matches and the stretches between them, none empty.
  // Throws InputError if the expression backtracks without end.
  using Visitor = std::function<void(size_t begin, size_t end, bool is_match)>;
  void divide(std::string_view text, const Visitor& visit) const;

 private:
  TextPattern(std::string_view source, uint32_t options);

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace wring
