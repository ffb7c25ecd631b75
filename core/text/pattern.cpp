#include "core/text/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "core/base/error.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

constexpr size_t kMostPatternBytes = 4096;

std::string describe_pcre2_error(int code) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(code, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// Rewrites an Oniguruma expression for PCRE2. It lets through only what both read alike: they
// differ over \w, \b, \h, scripts, anchors, flags, classes within classes, and what follows {n,m}.
class RegexTranslator {
 public:
  explicit RegexTranslator(std::string_view expression) : rest_(expression) {
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        take_escape();
      } else if (is_in_class_) {
        take_in_class();
      } else {
        take_outside_class();
      }
    }
  }

  const std::string& result() const { return result_; }

 private:
  void copy(size_t count) {
    result_ += rest_.substr(0, count);
    rest_.remove_prefix(std::min(count, rest_.size()));
  }

  bool comes_next(std::initializer_list<std::string_view> starts) const {
    return std::ranges::any_of(starts, [&](auto start) { return rest_.starts_with(start); });
  }

  [[noreturn]] void reject(size_t count) const {
    throw InputError("`{}` in a regular expression",
                     rest_.substr(0, start_of_character(rest_, std::min(count, rest_.size()))));
  }

  void take_escape() {
    if (comes_next({"\\s", "\\S"})) {
      // PCRE2's own \s also takes U+180E.
      result_ += rest_[1] == 's' ? "\\p{White_Space}" : "\\P{White_Space}";
      rest_.remove_prefix(2);
    } else if (comes_next({"\\p{", "\\P{"})) {
      const size_t length = std::min(rest_.find('}'), rest_.size() - 1) + 1;
      const bool is_category = (length == 5 || length == 6) &&
                               std::string_view("CLMNPSZ").find(rest_[3]) != std::string_view::npos;
      if (!is_category) reject(length);
      copy(length);
    } else if (comes_next({"\\d", "\\D", "\\f", "\\n", "\\r", "\\t"}) || rest_.size() == 1 ||
               std::isalnum(static_cast<unsigned char>(rest_[1])) == 0) {
      copy(2);
    } else {
      reject(2);
    }
  }

  void take_in_class() {
    if (comes_next({"[", "&&"})) reject(2);
    is_in_class_ = rest_[0] != ']';
    copy(1);
  }

  void take_outside_class() {
    if (comes_next({"^", "$"})) reject(1);
    if (comes_next({"}+", "}?", "(*", "[]", "[^]"})) reject(2);
    if (comes_next({"(?"}) && !comes_next({"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"})) {
      reject(4);
    }
    is_in_class_ = rest_[0] == '[';
    copy(1);
  }

  std::string_view rest_;
  std::string result_;
  bool is_in_class_ = false;
};

}  // namespace

TextPattern::TextPattern(std::string_view source, uint32_t options) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            options | PCRE2_UTF, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) throw InputError("this regular expression ({})", describe_pcre2_error(error));
  uint32_t may_be_empty = 0;
  pcre2_pattern_info(code_.get(), PCRE2_INFO_MATCHEMPTY, &may_be_empty);
  if (may_be_empty != 0) throw InputError("a pattern that matches the empty string");
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where it cannot, matching is only slower
}

TextPattern TextPattern::literal(std::string_view text) { return {text, PCRE2_LITERAL}; }

TextPattern TextPattern::regex(std::string_view expression) {
  return {RegexTranslator(expression).result(), PCRE2_UCP};
}

TextPattern TextPattern::at_start(std::string_view expression) {
  return {expression, PCRE2_UCP | PCRE2_ANCHORED};
}

TextPattern TextPattern::read(const JsonPart& part) {
  const bool is_regex = part["Regex"].present();
  const char* key = is_regex ? "Regex" : "String";
  part.allow_only({key});
  const std::string source = part[key].text();
  if (source.size() > kMostPatternBytes) {
    part.refuse(fmt::format("a pattern of over {} bytes", kMostPatternBytes));
  }
  try {
    return is_regex ? regex(source) : literal(source);
  } catch (const InputError& error) {
    part.refuse(error.what());
  }
}

void TextPattern::divide(std::string_view text, const Visitor& visit) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  for (size_t at = 0; at < text.size(); at = bounds[1]) {
    const int status = pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()),
                                   text.size(), at, PCRE2_NO_UTF_CHECK, match.get(), nullptr);
    if (status == PCRE2_ERROR_NOMATCH) return visit(at, text.size(), false);
    if (status < 0) {
      throw InputError(
          "a regular expression of the tokenizer cannot finish on this text ({}); check that "
          "tokenizer.json is the model's own",
          describe_pcre2_error(status));
    }
    if (bounds[0] > at) visit(at, bounds[0], false);
    visit(bounds[0], bounds[1], true);
  }
}

}  // namespace wring
