#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace wring {

// A piece of HTML, SVG or XML. Text gets in only by being escaped, so a name stays text.
class Markup {
 public:
  using Attributes = std::vector<std::pair<const char*, std::string>>;

  Markup() = default;
  // What is not UTF-8, or has no place in XML, becomes U+FFFD.
  Markup(const std::string& text);
  Markup(const char* text) : Markup(std::string(text)) {}

  Markup& operator+=(const Markup& more);
  friend Markup operator+(Markup first, const Markup& second) { return first += second; }
  const std::string& source() const { return source_; }

  friend Markup element(const char* tag, const Markup& content, const Attributes& attributes);

 private:
  std::string source_;
};

Markup element(const char* tag, const Markup& content = {},
               const Markup::Attributes& attributes = {});

// An element of a class that the page's style sheet knows.
Markup styled(const char* tag, const char* style, const Markup& content);

// The same text, whose long names a line may break between their words, and never in a number.
Markup wrappable(const std::string& text);

// Nothing, if there is no content.
Markup section(const char* title, const Markup& introduction, const Markup& content);

// Nothing, if there are none.
Markup warning_list(const std::vector<std::string>& warnings);

// `content`, hidden until the reader asks for it.
Markup folded(const Markup& label, const Markup& content);

struct HtmlTable {
  struct Column {
    std::string title;
    bool holds_numbers = false;
  };
  std::vector<Column> columns;
  std::vector<std::vector<Markup>> rows;  // a row may stop short

  Markup whole() const;
  // The first `shown` rows, and the others folded.
  Markup shortened(size_t shown) const;
};

// A whole file, which runs no script and loads nothing.
std::string html_page(const std::string& title, const Markup& body);

}  // namespace wring
