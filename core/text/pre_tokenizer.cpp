#include "core/text/pre_tokenizer.h"

#include <fmt/format.h>

#include <array>
#include <map>

#include "core/text/pattern.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

// What becomes of a match.
enum class SplitRule : uint8_t { kIsolated, kRemoved, kWithPrevious, kWithNext, kContiguous };

bool stay_together(SplitRule rule, bool first_matches, bool second_matches) {
  if (rule == SplitRule::kWithPrevious) return !first_matches && second_matches;
  if (rule == SplitRule::kWithNext) return first_matches && !second_matches;
  return rule == SplitRule::kContiguous && first_matches == second_matches;
}

PreTokenizer::Step splitting(const TextPattern& pattern, SplitRule rule, bool is_inverted = false) {
  return [=](TextPiece piece, const PieceVisitor& visit) {
    size_t start = 0;
    bool last_matches = false;
    const auto end_word = [&](size_t end) {
      if (rule != SplitRule::kRemoved || !last_matches) visit(piece.part(start, end));
      start = end;
    };
    pattern.divide(piece.text, [&](size_t begin, size_t /*end*/, bool is_match) {
      const bool matches = is_match != is_inverted;
      if (begin > 0 && !stay_together(rule, last_matches, matches)) end_word(begin);
      last_matches = matches;
    });
    end_word(piece.text.size());
  };
}

PreTokenizer::Step read_split(const JsonPart& part) {
  static const std::map<std::string, SplitRule> kRules{
      {"Isolated", SplitRule::kIsolated},
      {"Removed", SplitRule::kRemoved},
      {"MergedWithPrevious", SplitRule::kWithPrevious},
      {"MergedWithNext", SplitRule::kWithNext},
      {"Contiguous", SplitRule::kContiguous}};
  part.allow_only({"type", "pattern", "behavior", "invert"});
  const JsonPart behavior = part["behavior"];
  const auto rule = kRules.find(behavior.text());
  if (rule == kRules.end()) behavior.refuse(fmt::format("'{}'", behavior.text()));
  return splitting(TextPattern::read(part["pattern"]), rule->second, part["invert"].flag(false));
}

PreTokenizer::Step read_digits(const JsonPart& part) {
  part.allow_only({"type", "individual_digits"});
  const bool are_single = part["individual_digits"].flag(false);
  return splitting(TextPattern::regex(R"(\p{N})"),
                   are_single ? SplitRule::kIsolated : SplitRule::kContiguous);
}

void add_leading_space(TextPiece piece, const PieceVisitor& visit) {
  if (piece.text.starts_with(' ') || piece.start == PieceStart::kContinued) return visit(piece);
  visit({std::string(" ").append(piece.text), piece.start});
}

// Bytes that are visible in Latin-1 stand for themselves. The others take U+0100 onwards.
void spell_bytes(TextPiece piece, const PieceVisitor& visit) {
  static const std::array<std::string, 256> kLetters = [] {
    std::array<std::string, 256> letters;
    for (int32_t byte = 0, spare = 256; byte < 256; ++byte) {
      const bool is_visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      letters[byte] = utf8_of(is_visible ? byte : spare++);
    }
    return letters;
  }();
  std::string word;
  for (const unsigned char byte : piece.text) word += kLetters[byte];
  visit({word, piece.start});
}

void add_byte_level(const JsonPart& part, std::vector<PreTokenizer::Step>& steps) {
  constexpr std::string_view kGpt2Words =
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
  part.allow_only({"type", "add_prefix_space", "use_regex", "trim_offsets"});
  if (part["add_prefix_space"].flag(true)) steps.emplace_back(add_leading_space);
  if (part["use_regex"].flag(true)) {
    steps.push_back(splitting(TextPattern::regex(kGpt2Words), SplitRule::kIsolated));
  }
  steps.emplace_back(spell_bytes);
}

void add_metaspace(const JsonPart& part, std::vector<PreTokenizer::Step>& steps) {
  part.allow_only(
      {"type", "replacement", "str_rep", "prepend_scheme", "add_prefix_space", "split"});
  const std::string mark = part["replacement"].text();
  if (mark.empty() || first_character(mark) != mark) {
    part["replacement"].fail("expected one character");
  }
  std::string scheme = part["prepend_scheme"].present() ? part["prepend_scheme"].text() : "always";
  if (scheme != "always" && scheme != "first" && scheme != "never") {
    part["prepend_scheme"].refuse(fmt::format("'{}'", scheme));
  }
  if (!part["add_prefix_space"].flag(true)) scheme = "never";
  steps.emplace_back([mark, scheme](TextPiece piece, const PieceVisitor& visit) {
    std::string text;
    for (const char& byte : piece.text) text += byte == ' ' ? mark : std::string_view(&byte, 1);
    const bool is_due = piece.start == PieceStart::kOfText
                            ? scheme != "never"
                            : piece.start == PieceStart::kOfPiece && scheme == "always";
    if (is_due && !text.starts_with(mark)) text.insert(0, mark);
    visit({text, piece.start});
  });
  if (part["split"].flag(true)) {
    steps.push_back(splitting(TextPattern::literal(mark), SplitRule::kWithNext));
  }
}

}  // namespace

PreTokenizer::PreTokenizer(const JsonPart& part) {
  bool spells_bytes = false;
  for (const JsonPart& step : part.steps("pretokenizers")) {
    const std::string type = step["type"].text();
    if (type == "Split") {
      steps_.push_back(read_split(step));
    } else if (type == "Digits") {
      steps_.push_back(read_digits(step));
    } else if (type == "Metaspace") {
      add_metaspace(step, steps_);
    } else if (type == "ByteLevel") {
      if (spells_bytes) step.refuse("a second ByteLevel");  // each may double the text
      spells_bytes = true;
      add_byte_level(step, steps_);
    } else {
      step.refuse(fmt::format("the pre-tokenizer '{}'", type));
    }
  }
}

void PreTokenizer::split_from(size_t step, TextPiece piece, const PieceVisitor& visit) const {
  if (step == steps_.size()) return visit(piece);
  if (step + 1 == steps_.size()) return steps_[step](piece, visit);
  steps_[step](piece, [&](TextPiece part) { split_from(step + 1, part, visit); });
}

}  // namespace wring
