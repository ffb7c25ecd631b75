#include "core/files/language/architecture.h"

#include <algorithm>

#include "core/base/error.h"

namespace wring::language {
namespace {

bool block_has(const Block& block, Part part) {
  return part < Part::kGate || block.has_experts == (part >= Part::kRouter);
}

// Outputs first.
Shape shape_of(const Architecture& model, Part part) {
  using enum Part;
  const int64_t queries = model.heads * model.head_width;
  const int64_t keys = model.key_heads * model.head_width;
  switch (part) {
    case kTable:
    case kHead:
      return {model.vocabulary, model.width};
    case kPositions:
      return {model.context, model.width};
    case kQuery:
      return {queries, model.width};
    case kKey:
    case kValue:
      return {keys, model.width};
    case kQueryKeyValue:
      return {queries + 2 * keys, model.width};
    case kQueryNorm:
    case kKeyNorm:
      return {model.head_width};
    case kOutput:
      return {model.width, queries};
    case kGate:
    case kUp:
      return {model.inner_width, model.width};
    case kGateUp:
      return {2 * model.inner_width, model.width};
    case kDown:
      return {model.width, model.inner_width};
    case kRouter:
      return {model.experts.count, model.width};
    case kExpertGate:
    case kExpertUp:
      return {model.experts.width, model.width};
    case kExpertDown:
      return {model.width, model.experts.width};
    default:
      return {model.width};
  }
}

void require_fitting_sizes(const Architecture& model) {
  if (model.heads % model.key_heads != 0) {
    throw InputError("{} heads cannot share {} heads of keys evenly; correct those numbers",
                     model.heads, model.key_heads);
  }
  if (model.experts.used > model.experts.count) {
    throw InputError("a token cannot use {} of {} experts; correct those numbers",
                     model.experts.used, model.experts.count);
  }
  for (const std::optional<Rope>& rope : {model.rope, model.window_rope}) {
    if (rope && (rope->width < 2 || rope->width % 2 != 0 || rope->width > model.head_width)) {
      throw InputError("RoPE cannot turn {} of a head's {} values in pairs; correct those numbers",
                       rope->width, model.head_width);
    }
  }
}

void visit_part(const Architecture& model, Part part, int64_t block,
                const std::function<void(const Weight&)>& visit) {
  const Shape shape = shape_of(model, part);
  const bool is_turned = model.stores_inputs_first && is_in_blocks(part);
  const Shape stored = is_turned ? Shape(shape.rbegin(), shape.rend()) : shape;
  for (int64_t expert = 0; expert < (is_of_expert(part) ? model.experts.count : 1); ++expert) {
    const std::string name = numbered(model.names.at(part), block, expert);
    visit({part, block, expert, false, name + ".weight", stored});
    if (model.biased.contains(part)) visit({part, block, expert, true, name + ".bias", {shape[0]}});
  }
}

// How many modules of that part the model has, if a block with experts has `experts`.
int64_t count_modules(const Architecture& model, Part part, int64_t experts) {
  if (!is_in_blocks(part)) return 1;
  const auto has_part = [&](const Block& block) { return block_has(block, part); };
  return std::ranges::count_if(model.blocks, has_part) * (is_of_expert(part) ? experts : 1);
}

}  // namespace

std::string numbered(const std::string& name, int64_t block, int64_t expert) {
  std::string result;
  for (const char letter : name) {
    if (letter == '#' || letter == '%') {
      result += std::to_string(letter == '#' ? block : expert);
    } else {
      result += letter;
    }
  }
  return result;
}

std::array<std::string, 2> cache_names(const Architecture& model, int64_t block) {
  const std::string output = numbered(model.names.at(Part::kOutput), block);
  const std::string attention = parent_of(output);
  return {attention + ".k", attention + ".v"};
}

void for_each_weight(const Architecture& model, const std::function<void(const Weight&)>& visit) {
  require_fitting_sizes(model);
  for (const auto& [part, name] : model.names) {
    if (!is_in_blocks(part)) visit_part(model, part, 0, visit);
  }
  for (int64_t block = 0; block < std::ssize(model.blocks); ++block) {
    for (const auto& [part, name] : model.names) {
      if (is_in_blocks(part) && block_has(model.blocks[block], part)) {
        visit_part(model, part, block, visit);
      }
    }
  }
}

int64_t count_weights(const Architecture& model) {
  int64_t count = 0;
  for (const auto& [part, name] : model.names) {
    const Shape shape = shape_of(model, part);
    count += count_modules(model, part, model.experts.count) *
             (element_count(shape) + (model.biased.contains(part) ? shape[0] : 0));
  }
  return count;
}

int64_t count_token_multiply_adds(const Architecture& model) {
  int64_t count = element_count(shape_of(model, Part::kHead));
  for (const auto& [part, name] : model.names) {
    const Shape shape = shape_of(model, part);
    if (!is_in_blocks(part) || shape.size() == 1) continue;
    count += count_modules(model, part, model.experts.used) * element_count(shape);
  }
  return count;
}

}  // namespace wring::language
