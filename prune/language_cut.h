#pragma once

#include <string>
#include <vector>

#include "core/graph/index.h"
#include "prune/groups.h"
#include "prune/language_sizes.h"

// Where a language model's heads, channels, experts and blocks lie, and how they are removed. Each
// graph here is as build_graph left it.
namespace wring {

std::string module_name(const language::Architecture& model, language::Part part, int64_t block,
                        int64_t expert = 0);

// The rows of a part that make some heads, channels or experts; or its columns that read them.
std::vector<int64_t> unit_indices(const language::Architecture& model, language::Part part,
                                  const std::vector<int64_t>& units);

// For the criteria: a block's heads of queries, its experts by their rows in the router, or the
// channels of its feed-forward half or of one expert. The model must have separate queries for the
// first.
Group head_group(const language::Architecture& model, int64_t block);
Group expert_group(const language::Architecture& model, int64_t block);
Group channel_group(const language::Architecture& model, int64_t block, int64_t expert);

// The Adds that take a block's halves into the residual stream, which is their first input.
struct BlockSums {
  const Node& attention;
  const Node& feed;
};
BlockSums find_block_sums(const language::Architecture& model, const GraphIndex& index,
                          int64_t block);

// Makes the graph do without the other blocks and experts, while all that stays keeps its name.
void bypass_lost_parts(Model& graph, const language::Architecture& model,
                       const std::vector<KeptBlock>& kept);

// Blocks and experts are renumbered. What is cut goes to the temporary folder.
language::LanguageModel cut(const language::LanguageModel& model, const LanguageSizes& sizes,
                            const std::vector<KeptBlock>& kept);
// The same shapes, with placeholder values that take no memory.
language::LanguageModel placeholder_cut(const language::LanguageModel& model,
                                        const LanguageSizes& sizes);

}  // namespace wring
