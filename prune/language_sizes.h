#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/files/language/architecture.h"

// Which sizes a pruned language model has, and what each block keeps. Its config.json gives all
// blocks the same sizes, and llama.cpp must be able to load them too.
namespace wring {

struct LanguageSizes {
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t feed_forward = 0;  // of an expert, if there are any; dense blocks then follow in step
  int64_t experts = 0;

  bool operator==(const LanguageSizes&) const = default;
};

LanguageSizes sizes_of(const language::Architecture& model);
// Its blocks are of the same kinds as the first of `model`'s.
language::Architecture resized(language::Architecture model, const LanguageSizes& sizes);

// Why the model must keep all its heads, or "".
std::string why_heads_stay(const language::Architecture& model);
// The sizes that differ from the model's in their heads alone, and it may have; its own come first.
std::vector<LanguageSizes> head_shapes(const language::Architecture& model);
// A size that is 0 in `named` agrees with any.
bool agrees_on_heads(const LanguageSizes& named, const LanguageSizes& shape);

// The harm of losing each part of a block.
struct BlockScores {
  double whole = 0;
  std::vector<double> heads;
  std::vector<double> experts;                // empty in a dense block
  std::vector<std::vector<double>> channels;  // by expert; a dense block has one list
};

struct SizeRequest {
  LanguageSizes named;  // 0 for a size that is left open
  int64_t (*cost)(const language::Architecture& model) = nullptr;
  double most_cost = 0;
  double max_ratio = 1;
  std::optional<int64_t> align;
  // Scores of different parts are comparable. If not, only `feed_forward` gives way to the budget.
  bool may_trade = false;
};

// The multiple of channels that `feed_forward` keeps, unless a larger one costs little.
int64_t usual_alignment(const LanguageSizes& whole);

// The least harmful sizes within the budget, or else the cheapest. What is named must be possible.
LanguageSizes choose_sizes(const language::Architecture& model,
                           const std::vector<BlockScores>& scores, const SizeRequest& request);

// All by their numbers in the uncut model, ascending.
struct KeptBlock {
  int64_t block = 0;
  std::vector<int64_t> heads;
  std::vector<int64_t> key_heads;
  std::vector<int64_t> experts;                // a dense block has expert 0
  std::vector<std::vector<int64_t>> channels;  // for each of `experts`
};

std::vector<KeptBlock> keep_best_parts(const language::Architecture& model,
                                       const std::vector<BlockScores>& scores,
                                       const LanguageSizes& sizes);

}  // namespace wring
