#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "core/text/tokenizer.h"

namespace wring {

// Tokenizes one text of any length in bounded memory, a passage at a time. A passage ends beside a
// space or a line break, at a place where the text around it gives the same tokens cut as whole.
// Only where 16 passages' length has no such place may the tokens at a cut differ from the whole
// text's.
class TokenStream {
 public:
  // `tokenizer` must outlive this. `take` is given the tokens in order.
  TokenStream(Tokenizer& tokenizer, std::function<void(const Tokens&)> take,
              size_t passage_bytes = size_t{16} << 10U);

  // The parts must together be valid UTF-8. How it is divided among them changes nothing.
  void add(std::string_view part);
  // Call it once, last.
  void finish();

 private:
  size_t find_cut();
  bool is_clean_cut(size_t at);
  void pass_on(size_t bytes);

  Tokenizer& tokenizer_;
  std::function<void(const Tokens&)> take_;
  size_t shortest_;  // passage
  size_t longest_;
  std::string waiting_;
  PieceStart start_ = PieceStart::kOfText;
};

}  // namespace wring
