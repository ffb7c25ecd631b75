#include "coordinator/report/markup.h"

#include <fmt/format.h>

#include <cctype>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

namespace wring {
namespace {

constexpr std::string_view kReplacement = "\uFFFD";

constexpr std::string_view kHead = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --ink: #1d232b; --dim: #5d6875; --rule: #d9dee4; --paper: #fff;
  --good: #17753d; --bad: #c0271c; --doubt: #955f00; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ec; --dim: #9ba6b2; --rule: #39424c;
  --paper: #15191e; --good: #5ec986; --bad: #ff8378; --doubt: #e5b04c; } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 76rem; margin: 0 auto; padding: 1.5rem; overflow-wrap: break-word; }
h1 { font-size: 1.8rem; margin: 0; }
h2 { font-size: 1.25rem; margin: 2.2rem 0 .5rem; border-bottom: 1px solid var(--rule); }
h3 { font-size: 1rem; margin: 1.2rem 0 .3rem; }
p { margin: .4rem 0; }
header { border-left: .4rem solid; padding: .3rem 1rem; margin-bottom: 1rem; }
header p { color: var(--ink); }
.good { color: var(--good); } .bad { color: var(--bad); } .doubt { color: var(--doubt); }
.note, th, summary { color: var(--dim); }
summary { cursor: pointer; margin: .4rem 0; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: .9rem; }
th, td { text-align: left; vertical-align: top; padding: .25rem 1.2rem .25rem 0;
  border-bottom: 1px solid var(--rule); overflow-wrap: normal; }
.name { display: block; min-width: 8rem; }
.piece { display: inline-block; max-width: 100%; }
.cards { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 1rem; margin: 1rem 0; }
.card { border: 1px solid var(--rule); border-radius: .4rem; padding: .6rem 1rem; }
.change { font-size: 1.4rem; }
.change > * { white-space: nowrap; }
.next h3 { margin-top: 0; }
.number { text-align: right; font-variant-numeric: tabular-nums; }
td.number, .figures td { white-space: nowrap; }
body:has(.dense) { max-width: 92rem; }
.dense table { font-size: .8rem; }
.dense th, .dense td { padding-right: .7rem; }
.dense .name { min-width: 13rem; }
meter { width: 7rem; }
meter::-webkit-meter-optimum-value { background: #4f86c6; }
meter::-moz-meter-bar { background: #4f86c6; }
.charts, .histograms { display: grid; gap: 1rem 1.5rem;
  grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); }
.histograms { grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); }
figure { margin: .5rem 0; font-size: .85rem; }
svg { display: block; width: 100%; }
svg text { fill: var(--dim); font-size: 12px; }
.grid { stroke: var(--rule); }
.limit { stroke: var(--bad); stroke-width: 1.5; stroke-dasharray: 4 3; }
.bars { fill: #4f86c6; }
.key { margin-right: 1rem; display: inline-block; }
@media (max-width: 40rem) {
  body { font-size: 14px; line-height: 1.35; padding: .7rem; }
  h1 { font-size: 1.35rem; }
  header { padding: 0 0 0 .6rem; margin-bottom: .6rem; }
  .cards { gap: .4rem; margin: .6rem 0; }
  .card { padding: .3rem .4rem; font-size: .75rem; }
  .change { font-size: 1rem; }
}
</style>
)";

std::string as_utf8(const std::string& text) {
  using Json = nlohmann::json;
  return Json::parse(Json(text).dump(-1, ' ', false, Json::error_handler_t::replace));
}

Markup table_of(const std::vector<HtmlTable::Column>& columns,
                std::span<const std::vector<Markup>> rows) {
  const auto cell = [&](const char* tag, size_t column, const Markup& content) {
    return columns[column].holds_numbers ? styled(tag, "number", content) : element(tag, content);
  };
  Markup head;
  for (size_t at = 0; at < columns.size(); ++at) head += cell("th", at, columns[at].title);
  Markup body;
  for (const std::vector<Markup>& row : rows) {
    Markup cells;
    for (size_t at = 0; at < columns.size(); ++at) {
      cells += cell("td", at, at < row.size() ? row[at] : Markup());
    }
    body += element("tr", cells) + "\n";
  }
  return styled("div", "scroll",
                element("table", element("thead", element("tr", head)) + element("tbody", body)));
}

// So much fits beside another column on a phone.
constexpr size_t kLongestUnbroken = 24;

// A new piece begins with a letter: after a separator, or anywhere once the last is long.
Markup in_pieces(const std::string& name) {
  Markup pieces;
  std::string piece;
  for (const char letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    const bool may_begin =
        std::isalpha(code) != 0 || code >= 0xC0;  // or a longer character's start
    const bool is_due =
        piece.size() >= kLongestUnbroken ||
        (piece.size() > 1 && std::string_view("/._-:").find(piece.back()) != std::string::npos);
    if (may_begin && is_due) pieces += styled("span", "piece", std::exchange(piece, ""));
    piece += letter;
  }
  return pieces + styled("span", "piece", piece);
}

}  // namespace

Markup wrappable(const std::string& text) {
  Markup all;
  bool is_cut = false;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of(" \n", start), text.size());
    const std::string word = text.substr(start, end - start);
    all += (word.size() > kLongestUnbroken ? in_pieces(word) : word) + text.substr(end, 1);
    is_cut = is_cut || word.size() > kLongestUnbroken;
    start = end + 1;
  }
  // So that a search of the file still finds it.
  return is_cut ? element("span", all, {{"title", text}}) : all;
}

Markup::Markup(const std::string& text) {
  for (const char letter : as_utf8(text)) {
    if (std::string_view("<>&\"'").find(letter) != std::string_view::npos) {
      source_ += fmt::format("&#{};", static_cast<int>(letter));
    } else if (static_cast<unsigned char>(letter) < ' ' && letter != '\n' && letter != '\t') {
      source_ += kReplacement;
    } else {
      source_ += letter;
    }
    if (source_.ends_with("\xEF\xBF\xBE") || source_.ends_with("\xEF\xBF\xBF")) {  // U+FFFE, U+FFFF
      source_.back() = kReplacement.back();
    }
  }
}

Markup& Markup::operator+=(const Markup& more) {
  source_ += more.source_;
  return *this;
}

Markup element(const char* tag, const Markup& content, const Markup::Attributes& attributes) {
  Markup result;
  result.source_ = fmt::format("<{}", tag);
  for (const auto& [name, value] : attributes) {
    result.source_ += fmt::format(" {}=\"{}\"", name, Markup(value).source_);
  }
  result.source_ += fmt::format(">{}</{}>", content.source_, tag);
  return result;
}

Markup styled(const char* tag, const char* style, const Markup& content) {
  return element(tag, content, {{"class", style}});
}

Markup section(const char* title, const Markup& introduction, const Markup& content) {
  if (content.source().empty()) return {};
  return element("section", element("h2", title) + introduction + content) + "\n";
}

Markup warning_list(const std::vector<std::string>& warnings) {
  constexpr size_t kWarningsShown = 2;
  Markup shown;
  Markup others;
  for (size_t at = 0; at < warnings.size(); ++at) {
    (at < kWarningsShown ? shown : others) += element("p", wrappable("Warning: " + warnings[at]));
  }
  if (warnings.size() > kWarningsShown) {
    shown += folded(fmt::format("{} more", warnings.size() - kWarningsShown), others);
  }
  return warnings.empty() ? shown : styled("header", "doubt", shown);
}

Markup folded(const Markup& label, const Markup& content) {
  return element("details", element("summary", label) + content);
}

Markup HtmlTable::whole() const { return table_of(columns, rows); }

Markup HtmlTable::shortened(size_t shown) const {
  if (rows.size() <= shown) return whole();
  const std::span all(rows);
  return table_of(columns, all.first(shown)) +
         folded(fmt::format("{} more", rows.size() - shown), table_of(columns, all.subspan(shown)));
}

std::string html_page(const std::string& title, const Markup& body) {
  return fmt::format("{}{}\n{}\n</html>\n", kHead, element("title", title).source(),
                     element("body", body).source());
}

}  // namespace wring
