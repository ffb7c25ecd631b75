#include "core/text/normalizer.h"

#include "core/base/error.h"
#include "core/text/pattern.h"
#include "core/text/unicode.h"

namespace wring {
namespace {

// NFKC makes a character up to 11 times longer, and a SentencePiece space is 3 bytes.
constexpr size_t kMostGrowth = 32;

void require_bounded(const std::string& text, size_t most_bytes) {
  if (text.size() <= most_bytes) return;
  throw InputError(
      "the tokenizer's normalizer makes text over {} times longer; check that tokenizer.json is "
      "the model's own",
      kMostGrowth);
}

TextNormalizer::Step read_prepend(const JsonPart& part) {
  part.allow_only({"type", "prepend"});
  return [prefix = part["prepend"].text()](TextPiece piece, size_t /*most_bytes*/) {
    const bool is_due = !piece.text.empty() && piece.start != PieceStart::kContinued;
    return std::string(is_due ? prefix : "").append(piece.text);
  };
}

TextNormalizer::Step read_replace(const JsonPart& part) {
  part.allow_only({"type", "pattern", "content"});
  const TextPattern pattern = TextPattern::read(part["pattern"]);
  return [pattern, content = part["content"].text()](TextPiece piece, size_t most_bytes) {
    std::string result;
    pattern.divide(piece.text, [&](size_t begin, size_t end, bool is_match) {
      result += is_match ? content : piece.text.substr(begin, end - begin);
      require_bounded(result, most_bytes);
    });
    return result;
  };
}

TextNormalizer::Step read_normalizer_step(const JsonPart& part) {
  const std::string type = part["type"].text();
  if (type == "Prepend") return read_prepend(part);
  if (type == "Replace") return read_replace(part);
  if (type != "NFC" && type != "NFD" && type != "NFKC" && type != "NFKD") {
    part.refuse(fmt::format("the normalizer '{}'", type));
  }
  part.allow_only({"type"});
  const NormalForm form{.is_composed = type.ends_with('C'), .is_compatible = type[2] == 'K'};
  return
      [form](TextPiece piece, size_t /*most_bytes*/) { return to_normal_form(piece.text, form); };
}

}  // namespace

TextNormalizer::TextNormalizer(const JsonPart& part) {
  for (const JsonPart& step : part.steps("normalizers")) {
    steps_.push_back(read_normalizer_step(step));
  }
}

std::string TextNormalizer::apply(TextPiece piece) const {
  const size_t most_bytes = kMostGrowth * piece.text.size();
  std::string text(piece.text);
  for (const Step& step : steps_) {
    text = step({text, piece.start}, most_bytes);
    require_bounded(text, most_bytes);
  }
  return text;
}

}  // namespace wring
