#include "core/files/gguf/splitting.h"

#include <algorithm>

#include "core/base/error.h"

namespace wring::gguf {
namespace {

using huggingface::Json;
using huggingface::member;

constexpr const char* kSpaceMark = "▁";

[[noreturn]] void refuse_stage(const std::string& stage) {
  throw InputError(
      "llama.cpp has no tokenizer that wring knows to match this `{}`; use its "
      "convert_hf_to_gguf.py, or name an .onnx file",
      stage);
}

// A pre-tokenizer's part in words, or "?" for one that no known rules have.
std::string describe_cut(const Json& part) {
  const Json& type = member(part, "type");
  if (type == "ByteLevel" && member(part, "add_prefix_space") != true) {
    return member(part, "use_regex") == false ? "bytes" : "words as bytes";
  }
  if (type == "Digits" && member(part, "individual_digits") == true) return "digits";
  const Json& pattern = member(member(part, "pattern"), "Regex");
  const bool keeps_matches =
      member(part, "behavior") == (member(part, "invert") == true ? "Removed" : "Isolated");
  return type == "Split" && keeps_matches && pattern.is_string() ? pattern.get<std::string>() : "?";
}

Json cut_described_as(const std::string& words) {
  if (words == "digits") return {{"type", "Digits"}, {"individual_digits", true}};
  if (words == "bytes" || words == "words as bytes") {
    return {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"use_regex", words != "bytes"}};
  }
  return {{"type", "Split"}, {"pattern", {{"Regex", words}}}, {"behavior", "Isolated"}};
}

struct Rules {
  std::string name;
  std::vector<std::string> cuts;
  bool ignores_merges = false;  // for a word that is a token
};

std::vector<Rules> known_rules() {
  const std::string endings = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string capital = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string small = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string spaces = R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const auto by_letters = [&](const std::string& digits) {
    return endings + "|" + lead + R"(\p{L}+|)" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*)" + spaces;
  };
  const auto by_case = [&](const std::string& ending, const std::string& digits) {
    return lead + capital + "*" + small + "+" + ending + "|" + lead + capital + "+" + small + "*" +
           ending + "|" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*)" + spaces;
  };
  return {
      {"gpt-2", {"words as bytes"}},
      {"smollm", {"digits", "words as bytes"}},
      {"llama-bpe", {by_letters(R"(\p{N}{1,3})"), "bytes"}, true},
      {"dbrx", {by_letters(R"(\p{N}{1,3})"), "bytes"}},
      {"qwen2", {by_letters(R"(\p{N})"), "bytes"}},
      {"tekken", {by_case("", R"(\p{N})"), "bytes"}, true},
      {"gpt-4o", {by_case(endings + "?", R"(\p{N}{1,3})"), "bytes"}},
  };
}

// llama.cpp takes text to be composed already, so NFC passes.
Splitting find_byte_level(const Json& tokenizer) {
  for (const Json& part : parts_of_stage(member(tokenizer, "normalizer"))) {
    if (member(part, "type") != "NFC") refuse_stage("normalizer");
  }
  std::vector<std::string> cuts;
  std::ranges::transform(parts_of_stage(member(tokenizer, "pre_tokenizer")),
                         std::back_inserter(cuts), describe_cut);
  const bool ignores_merges = member(member(tokenizer, "model"), "ignore_merges") == true;
  std::string nearest;
  for (const Rules& rules : known_rules()) {
    // Older versions of `tokenizers` dropped that flag when they saved a file.
    if (rules.cuts == cuts && (nearest.empty() || rules.ignores_merges == ignores_merges)) {
      nearest = rules.name;
    }
  }
  if (nearest.empty()) refuse_stage("pre_tokenizer");
  return {.is_byte_level = true, .rules = nearest};
}

Splitting find_sentence_piece(const Json& tokenizer) {
  Splitting splitting{.rules = "default"};
  bool marks_spaces = false;
  const auto finds_spaces = [](const Json& part) {
    return member(member(part, "pattern"), "String") == " ";
  };
  for (const Json& part : parts_of_stage(member(tokenizer, "normalizer"))) {
    if (member(part, "prepend") == kSpaceMark) {
      splitting.adds_space = true;
    } else if (finds_spaces(part) && member(part, "content") == kSpaceMark) {
      marks_spaces = true;
    } else {
      refuse_stage("normalizer");
    }
  }
  for (const Json& part : parts_of_stage(member(tokenizer, "pre_tokenizer"))) {
    if (marks_spaces && finds_spaces(part)) continue;  // there are none left
    if (member(part, "replacement") != kSpaceMark || member(part, "split") != false) {
      refuse_stage("pre_tokenizer");
    }
    marks_spaces = true;
    splitting.adds_space = splitting.adds_space || member(part, "prepend_scheme") != "never";
  }
  if (!marks_spaces) refuse_stage("pre_tokenizer");
  return splitting;
}

}  // namespace

std::vector<Json> parts_of_stage(const Json& stage) {
  if (stage.is_null()) return {};
  if (member(stage, "type") != "Sequence") return std::vector<Json>(1, stage);
  std::vector<Json> parts;
  for (const char* key : {"normalizers", "pretokenizers", "processors"}) {
    for (const Json& part : member(stage, key)) {
      std::ranges::move(parts_of_stage(part), std::back_inserter(parts));
    }
  }
  return parts;
}

Json stages_of(const Splitting& splitting) {
  Json tokenizer{{"model", {{"type", "BPE"}, {"byte_fallback", !splitting.is_byte_level}}}};
  if (!splitting.is_byte_level) {
    Json& stage = tokenizer["normalizer"] = {{"type", "Sequence"}};
    if (splitting.adds_space) {
      stage["normalizers"].push_back({{"type", "Prepend"}, {"prepend", kSpaceMark}});
    }
    stage["normalizers"].push_back(
        {{"type", "Replace"}, {"pattern", {{"String", " "}}}, {"content", kSpaceMark}});
    return tokenizer;
  }
  for (const Rules& rules : known_rules()) {
    if (rules.name != splitting.rules) continue;
    tokenizer["model"]["ignore_merges"] = rules.ignores_merges;
    Json& stage = tokenizer["pre_tokenizer"] = {{"type", "Sequence"}};
    for (const std::string& cut : rules.cuts)
      stage["pretokenizers"].push_back(cut_described_as(cut));
    return tokenizer;
  }
  throw InputError(
      "wring does not know how '{}' splits text; start from the Hugging Face folder, or give the "
      "tokens as arrays",
      splitting.rules);
}

Splitting find_splitting(const Json& tokenizer) {
  const Json& model = member(tokenizer, "model");
  if (!member(model, "merges").is_array() || !member(model, "vocab").is_object()) {
    refuse_stage("model");
  }
  const auto maps_bytes = [](const Json& part) { return member(part, "type") == "ByteLevel"; };
  if (std::ranges::any_of(parts_of_stage(member(tokenizer, "pre_tokenizer")), maps_bytes)) {
    return find_byte_level(tokenizer);
  }
  if (member(model, "byte_fallback") != true) refuse_stage("model");
  return find_sentence_piece(tokenizer);
}

}  // namespace wring::gguf
