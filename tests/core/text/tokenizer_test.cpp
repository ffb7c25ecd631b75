// tests/e2e/test_tokenizer.py compares tokens with those of Hugging Face's `tokenizers`.
#include "core/text/tokenizer.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/base/error.h"
#include "core/base/random.h"
#include "core/text/token_stream.h"

namespace wring {
namespace {

using nlohmann::json;
using Texts = std::vector<std::string>;

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}
  size_t below(size_t count) { return random_bits(seed_, throws_++) % count; }
  template <typename List>
  const auto& pick(const List& list) {
    return list[below(list.size())];
  }
  std::string text(const Texts& parts, size_t count) {
    std::string result;
    while (count-- > 0) result += pick(parts);
    return result;
  }

 private:
  uint64_t seed_;
  uint64_t throws_ = 0;
};

// Its merges join anything, spaces too, so that many places are bad for a cut.
json random_model(Texts tokens, size_t merge_count, Dice& dice) {
  json merges = json::array();
  while (merges.size() < merge_count) {
    const std::string left = dice.pick(tokens);
    const std::string right = dice.pick(tokens);
    if (left.size() + right.size() > 8 || std::ranges::count(tokens, left + right) > 0) continue;
    merges.push_back(json::array({left, right}));
    tokens.push_back(left + right);
  }
  json vocabulary;
  for (size_t token = 0; token < tokens.size(); ++token) vocabulary[tokens[token]] = token;
  return {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", merges}};
}

json random_tokenizer(uint64_t kind, Dice& dice) {
  const std::array outlines{
      R"({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Digits", "individual_digits": true},
            {"type": "ByteLevel", "add_prefix_space": true}]}})",
      R"({"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"},
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}})",
      R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first",
            "split": false}})",
      R"~({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "[ab]+\\n*|\\s+(?!\\S)"},
            "behavior": "Isolated"}})~"};
  json file = json::parse(outlines.at(kind % outlines.size()));
  file["model"] = random_model({"a", "b", "1", "é", " ", "\n", "▁", "Ġ", "Ċ"}, 60, dice);
  file["added_tokens"] = json::parse(R"([{"content": "<s>", "special": true},
      {"content": "<a b>", "rstrip": true, "special": true},
      {"content": "<l>", "lstrip": true, "normalized": true}])");
  file["post_processor"] = json::parse(R"({"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
      "special_tokens": {"<s>": {"ids": [69]}}})");
  return file;
}

std::string random_prose(size_t parts, Dice& dice) {
  return dice.text({"a", "b", "ab", "1", "é", "e\u0301", " ", " ", "\n", "<s>", "<a b>", "<l>"},
                   parts);
}

Tokens encode_whole(Tokenizer& tokenizer, std::string_view text) {
  Tokens tokens;
  tokenizer.encode({text}, tokens);
  return tokens;
}

TEST(Tokenizer, MergesAsTheDefinitionSays) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    Dice dice(seed);
    const json model = random_model({"a", "b", "c"}, 30, dice);
    const std::string text = dice.text({"a", "a", "b", "c"}, 200);
    Texts symbols;
    for (const char letter : text) symbols.emplace_back(1, letter);
    for (const json& merge : model["merges"]) {
      const Texts halves = merge;
      for (size_t at = 0; at + 1 < symbols.size(); ++at) {
        if (symbols[at] != halves[0] || symbols[at + 1] != halves[1]) continue;
        symbols[at] += halves[1];
        symbols.erase(symbols.begin() + at + 1);
      }
    }
    Tokens expected;
    for (const std::string& symbol : symbols) expected.push_back(model["vocab"][symbol]);
    Tokenizer tokenizer = Tokenizer::parse(json{{"model", model}}.dump());
    EXPECT_EQ(encode_whole(tokenizer, text), expected) << seed;
  }
}

TEST(TokenStream, GivesTheTokensOfTheWholeTextHoweverItArrives) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Dice dice(seed);
    Tokenizer tokenizer = Tokenizer::parse(random_tokenizer(seed, dice).dump());
    const std::string text = random_prose(6000, dice);
    Tokens streamed;
    int64_t passages = 0;
    const auto take = [&](const Tokens& tokens) {
      streamed.insert(streamed.end(), tokens.begin(), tokens.end());
      ++passages;
    };
    TokenStream stream(tokenizer, take, 256);
    for (size_t at = 0, count = 0; at < text.size(); at += count) {
      count = dice.below(seed < 4 ? 9 : 9000);
      stream.add(std::string_view(text).substr(at, count));
    }
    stream.finish();
    EXPECT_GT(passages, 20);
    EXPECT_EQ(streamed, encode_whole(tokenizer, text)) << seed;
  }
}

TEST(TokenStream, CutsTextWithNoSpacesBetweenCharacters) {
  Tokenizer tokenizer = Tokenizer::parse(R"({"model": {"vocab": {"語": 0}, "merges": []}})");
  std::vector<size_t> counts;
  TokenStream stream(
      tokenizer, [&](const Tokens& tokens) { counts.push_back(tokens.size()); }, 256);
  for (int character = 0; character < 3000; ++character) stream.add("語");
  stream.finish();
  EXPECT_THAT(counts, testing::ElementsAre(1365, 1365, 270));
}

TEST(Tokenizer, ADamagedFileWorksOrIsBadInput) {
  const json strays = json::parse(R"([null, true, -1, 1.5, 4294967296, "", "a", "Sequence", "(",
                                      [], [[]], ["a", "b", "c"], {}, {"type": 1}])");
  int64_t refused = 0;
  constexpr int64_t kTrials = 400;
  for (int64_t seed = 0; seed < kTrials; ++seed) {
    Dice dice(seed);
    json file = random_tokenizer(seed, dice);
    json* value = &file;
    while (value->is_structured() && (value == &file || dice.below(4) > 0)) {
      value = &*std::next(value->begin(), dice.below(value->size()));
    }
    *value = dice.pick(strays);
    try {
      Tokenizer tokenizer = Tokenizer::parse(file.dump());
      EXPECT_THAT(encode_whole(tokenizer, random_prose(20, dice)), testing::Each(testing::Ge(0)));
    } catch (const InputError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kTrials / 2);
  EXPECT_LT(refused, kTrials);
}

TEST(Tokenizer, StopsAtItsLimits) {
  const auto refusal = [](const std::string& parts, const std::string& text = "") -> std::string {
    try {
      Tokenizer tokenizer =
          Tokenizer::parse(R"({"model": {"vocab": {}, "merges": []}, )" + parts + "}");
      encode_whole(tokenizer, text);
    } catch (const InputError& error) {
      return error.what();
    }
    return "";
  };
  const auto replace = [](const std::string& regex, const std::string& content) {
    const json step{{"type", "Replace"}, {"pattern", {{"Regex", regex}}}, {"content", content}};
    return R"("normalizer": )" + step.dump();
  };
  std::string nested = R"("normalizer": )";
  for (int level = 0; level < 1000; ++level) nested += R"({"type": "Sequence", "normalizers": [)";
  for (int level = 0; level < 1000; ++level) nested += "]}";
  using testing::HasSubstr;
  EXPECT_THAT(refusal(nested), HasSubstr("over 32 steps"));
  EXPECT_THAT(refusal(R"("decoder": )" + std::string(5'000'001, '[')), HasSubstr("5000000 values"));
  EXPECT_THAT(refusal(R"("added_tokens": [{"content": ")" + std::string(257, 'a') + R"("}])"),
              HasSubstr("over 256 bytes"));
  EXPECT_THAT(refusal(replace(std::string(4097, 'a'), "")), HasSubstr("over 4096 bytes"));
  EXPECT_THAT(refusal(replace("a", std::string(33, 'b')), "aa"), HasSubstr("32 times longer"));
  EXPECT_THAT(refusal(replace("(a|aa)+(?=[bc])", ""), std::string(90, 'a')),
              HasSubstr("cannot finish"));
}

}  // namespace
}  // namespace wring
