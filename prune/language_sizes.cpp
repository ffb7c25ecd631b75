#include "prune/language_sizes.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/base/error.h"
#include "core/files/gguf/architectures.h"
#include "prune/budget.h"

namespace wring {
namespace {

using language::Architecture;

// The blocks of ggml's packed types.
constexpr int64_t kShortPackedBlock = 32;
constexpr int64_t kLongPackedBlock = 256;
constexpr double kHarmForLongBlocks = 1.05;

bool has_blocks(const Architecture& model, bool with_experts) {
  return std::ranges::count(model.blocks, with_experts, &language::Block::has_experts) > 0;
}

int64_t dense_width(const Architecture& model, int64_t feed_forward) {
  if (!has_blocks(model, true)) return feed_forward;
  // Mixtral has one key for both.
  if (model.inner_width == model.experts.width) return feed_forward;
  if (!has_blocks(model, false) || feed_forward == model.experts.width) return model.inner_width;
  const int64_t step = std::gcd(std::gcd(feed_forward, model.inner_width), kShortPackedBlock);
  return std::max(model.inner_width * feed_forward / model.experts.width / step * step, step);
}

// Where llama.cpp has windows, it aborts on a model with no block that sees everything.
int64_t fewest_blocks(const Architecture& model) {
  const auto full = std::ranges::find(model.blocks, 0, &language::Block::window);
  const bool needs_one = gguf::dialect_of(model).window_period > 0 && full != model.blocks.end();
  return needs_one ? full - model.blocks.begin() + 1 : 1;
}

std::vector<int64_t> best_places(const std::vector<double>& scores, int64_t count) {
  return best_units({.units = std::ssize(scores)}, scores, count);
}

double sum_at(const std::vector<double>& scores, const std::vector<int64_t>& places) {
  double sum = 0;
  for (const int64_t place : places) sum += scores[place];
  return sum;
}

// Each key head that stays keeps its own best queries. Returns the harm.
double keep_heads(const Architecture& model, const std::vector<double>& scores,
                  const LanguageSizes& sizes, KeptBlock& kept) {
  const std::vector<int64_t> best =
      best_units({.units = model.heads, .granularity = model.key_heads}, scores,
                 sizes.heads / sizes.key_heads * model.key_heads);
  const int64_t sharing = model.heads / model.key_heads;
  std::vector<double> by_key(model.key_heads);
  for (const int64_t head : best) by_key[head / sharing] += scores[head];
  kept.key_heads = best_places(by_key, sizes.key_heads);
  double harm = 0;
  for (int64_t head = 0; head < model.heads; ++head) {
    if (std::ranges::binary_search(best, head) &&
        std::ranges::binary_search(kept.key_heads, head / sharing)) {
      kept.heads.push_back(head);
    } else {
      harm += scores[head];
    }
  }
  return harm;
}

// Neither a config nor llama.cpp can put windows and experts in any order. So each block that stays
// must be of the kind that its new place had: of Gemma's, whole periods go, or the last blocks.
class BlockChooser {
 public:
  BlockChooser(const Architecture& model, const std::vector<BlockScores>& scores)
      : best_(scores.size() + 1, std::vector(scores.size() + 1, -HUGE_VAL)) {
    best_[0][0] = 0;
    for (size_t block = 0; block < scores.size(); ++block) {
      best_[block + 1] = best_[block];
      for (size_t place = 0; place <= block; ++place) {
        if (model.blocks[block] != model.blocks[place]) continue;
        double& own = best_[block + 1][place + 1];
        own = std::max(own, best_[block][place] + scores[block].whole);
      }
    }
  }

  std::vector<int64_t> keep(int64_t count) const {
    std::vector<int64_t> kept(count);
    for (int64_t block = std::ssize(best_) - 1; count > 0; --block) {
      if (best_[block][count] > best_[block - 1][count]) kept[--count] = block - 1;
    }
    return kept;
  }

 private:
  std::vector<std::vector<double>> best_;  // [i][n]: the most that n of the first i blocks score
};

// The harm of keeping n channels, for n from 0 to all.
LossCurve harm_by_width(std::vector<double> scores) {
  std::ranges::sort(scores, std::greater());
  LossCurve harms(scores.size() + 1);
  std::partial_sum(scores.rbegin(), scores.rend(), harms.rbegin() + 1);
  return harms;
}

// Tries every depth, shape of heads and number of experts, each with the widest that then fits.
class SizeSearch {
 public:
  struct Found {
    LanguageSizes sizes;
    double excess = HUGE_VAL;  // of its cost
    double harm = HUGE_VAL;
    bool spends_budget = false;
  };

  SizeSearch(const Architecture& model, const std::vector<BlockScores>& scores,
             const SizeRequest& request, int64_t align)
      : model_(model), scores_(scores), request_(request), whole_(sizes_of(model)) {
    const LanguageSizes& named = request.named;
    // llama.cpp tells the largest Gemma by its depth, and scales its scores by its heads.
    const bool may_trade =
        request.may_trade && whole_.layers != gguf::dialect_of(model).blocks_of_largest;
    depths_ =
        counts_for(named.layers, whole_.layers, may_trade ? fewest_blocks(model) : whole_.layers);
    experts_ = counts_for(named.experts, whole_.experts,
                          request.may_trade ? model.experts.used : whole_.experts);
    widths_ = counts_for(named.feed_forward, whole_.feed_forward, 1, align);
    for (const LanguageSizes& shape : head_shapes(model)) {
      const bool is_named = named.heads > 0 || named.key_heads > 0;
      const bool is_open = may_trade && is_within_ratio(shape.heads, whole_.heads);
      if (is_named ? agrees_on_heads(named, shape) : is_open || shape == whole_) {
        shapes_.push_back(shape);
      }
    }
    for (const BlockScores& block : scores) harms_.push_back(tabulate(block));
  }

  Found run() const {
    const BlockChooser chooser(model_, scores_);
    Found best;
    for (const int64_t depth : depths_) {
      const std::vector<int64_t> blocks = chooser.keep(depth);
      for (size_t shape = 0; shape < shapes_.size(); ++shape) {
        for (size_t experts = 0; experts < experts_.size(); ++experts) {
          const Found own = widest(blocks, shape, experts);
          if (std::pair(own.excess, own.harm) < std::pair(best.excess, best.harm)) best = own;
        }
      }
    }
    return best;
  }

 private:
  struct BlockHarms {
    std::vector<double> heads;               // by shape
    std::vector<std::vector<double>> feeds;  // by number of experts, then by width
  };

  bool is_within_ratio(int64_t count, int64_t whole) const {
    return share(whole - count, whole) <= request_.max_ratio;
  }

  // Descending.
  std::vector<int64_t> counts_for(int64_t named, int64_t whole, int64_t least,
                                  int64_t step = 1) const {
    std::vector<int64_t> counts{named > 0 ? named : whole};
    for (int64_t count = (whole - 1) / step * step;
         named == 0 && count >= std::max<int64_t>(least, 1) && is_within_ratio(count, whole);
         count -= step) {
      counts.push_back(count);
    }
    return counts;
  }

  BlockHarms tabulate(const BlockScores& block) const {
    BlockHarms harms;
    for (const LanguageSizes& shape : shapes_) {
      KeptBlock kept;
      harms.heads.push_back(keep_heads(model_, block.heads, shape, kept));
    }
    std::vector<LossCurve> curves;
    std::ranges::transform(block.channels, std::back_inserter(curves), harm_by_width);
    const bool is_dense = block.experts.empty();
    for (const int64_t count : experts_) {
      const auto kept = is_dense ? std::vector<int64_t>{0} : best_places(block.experts, count);
      const double lost = is_dense
                              ? 0
                              : std::accumulate(block.experts.begin(), block.experts.end(), 0.0) -
                                    sum_at(block.experts, kept);
      std::vector<double>& by_width = harms.feeds.emplace_back(widths_.size(), lost);
      for (size_t at = 0; at < widths_.size(); ++at) {
        const int64_t width = is_dense ? dense_width(model_, widths_[at]) : widths_[at];
        for (const int64_t expert : kept) by_width[at] += curves[expert][width];
      }
    }
    return harms;
  }

  Found widest(const std::vector<int64_t>& blocks, size_t shape, size_t experts) const {
    Found found{shapes_[shape], 0, 0};
    found.sizes.layers = std::ssize(blocks);
    found.sizes.experts = experts_[experts];
    const auto excess_at = [&](int64_t width) {
      found.sizes.feed_forward = width;
      if (request_.cost == nullptr) return 0.0;
      return static_cast<double>(request_.cost(resized(model_, found.sizes))) - request_.most_cost;
    };
    const auto width = std::partition_point(widths_.begin(), widths_.end() - 1,
                                            [&](int64_t own) { return excess_at(own) > 0; });
    const double excess = excess_at(*width);
    found.excess = std::max(excess, 0.0);
    found.spends_budget = std::abs(excess) <= kBudgetTolerance * request_.most_cost;
    for (int64_t block = 0; block < whole_.layers; ++block) {
      const BlockHarms& own = harms_[block];
      found.harm += std::ranges::binary_search(blocks, block)
                        ? own.heads[shape] + own.feeds[experts][width - widths_.begin()]
                        : scores_[block].whole;
    }
    return found;
  }

  const Architecture& model_;
  const std::vector<BlockScores>& scores_;
  const SizeRequest& request_;
  LanguageSizes whole_;
  std::vector<int64_t> depths_;
  std::vector<LanguageSizes> shapes_;
  std::vector<int64_t> experts_;
  std::vector<int64_t> widths_;
  std::vector<BlockHarms> harms_;
};

}  // namespace

LanguageSizes sizes_of(const Architecture& model) {
  const bool has_experts = has_blocks(model, true);
  return {std::ssize(model.blocks), model.heads, model.key_heads,
          has_experts ? model.experts.width : model.inner_width,
          has_experts ? model.experts.count : 0};
}

Architecture resized(Architecture model, const LanguageSizes& sizes) {
  model.inner_width = dense_width(model, sizes.feed_forward);
  if (has_blocks(model, true)) {
    model.experts.width = sizes.feed_forward;
    model.experts.count = sizes.experts;
  }
  model.heads = sizes.heads;
  model.key_heads = sizes.key_heads;
  model.blocks.resize(sizes.layers);
  return model;
}

std::string why_heads_stay(const Architecture& model) {
  if (gguf::dialect_of(model).has_own_head_width) return "";
  return fmt::format("in llama.cpp, a {} model's heads must fill its width", model.family);
}

std::vector<LanguageSizes> head_shapes(const Architecture& model) {
  std::vector<LanguageSizes> shapes{sizes_of(model)};
  if (!why_heads_stay(model).empty()) return shapes;
  // transformers refuses any other config of these, whatever its `head_dim`.
  const bool must_divide = model.family == "llama" || model.family.starts_with("gemma");
  LanguageSizes shape = shapes.front();
  for (shape.key_heads = model.key_heads; shape.key_heads > 0; --shape.key_heads) {
    for (int64_t sharing = model.heads / model.key_heads; sharing > 0; --sharing) {
      shape.heads = shape.key_heads * sharing;
      if (shape.heads < model.heads && (!must_divide || model.width % shape.heads == 0)) {
        shapes.push_back(shape);
      }
    }
  }
  return shapes;
}

bool agrees_on_heads(const LanguageSizes& named, const LanguageSizes& shape) {
  return (named.heads == 0 || named.heads == shape.heads) &&
         (named.key_heads == 0 || named.key_heads == shape.key_heads);
}

int64_t usual_alignment(const LanguageSizes& whole) {
  const bool is_narrow = whole.feed_forward < kLongPackedBlock;
  return is_narrow ? default_alignment({.units = whole.feed_forward}) : kShortPackedBlock;
}

LanguageSizes choose_sizes(const Architecture& model, const std::vector<BlockScores>& scores,
                           const SizeRequest& request) {
  if (request.named.layers > 0 && request.named.layers < fewest_blocks(model)) {
    throw InputError("llama.cpp needs a layer with no window; keep at least {} `layers`",
                     fewest_blocks(model));
  }
  const LanguageSizes whole = sizes_of(model);
  const auto fine =
      SizeSearch(model, scores, request, request.align.value_or(usual_alignment(whole))).run();
  if (request.align || whole.feed_forward % kLongPackedBlock != 0) return fine.sizes;
  const auto coarse = SizeSearch(model, scores, request, kLongPackedBlock).run();
  const bool serves =
      coarse.excess == 0 && coarse.spends_budget && coarse.harm <= kHarmForLongBlocks * fine.harm;
  return serves ? coarse.sizes : fine.sizes;
}

std::vector<KeptBlock> keep_best_parts(const Architecture& model,
                                       const std::vector<BlockScores>& scores,
                                       const LanguageSizes& sizes) {
  std::vector<KeptBlock> blocks;
  for (const int64_t block : BlockChooser(model, scores).keep(sizes.layers)) {
    const BlockScores& own = scores[block];
    KeptBlock& kept = blocks.emplace_back(KeptBlock{.block = block, .experts = {0}});
    keep_heads(model, own.heads, sizes, kept);
    const bool is_dense = own.experts.empty();
    if (!is_dense) kept.experts = best_places(own.experts, sizes.experts);
    const int64_t width = is_dense ? dense_width(model, sizes.feed_forward) : sizes.feed_forward;
    for (const int64_t expert : kept.experts) {
      kept.channels.push_back(best_places(own.channels[expert], width));
    }
  }
  return blocks;
}

}  // namespace wring
