#include "core/data/padding_masks.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <set>

#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Words = std::set<std::string>;

// A mask that is added to scores is at least this far below zero where it hides one.
constexpr float kHidesScore = -1000;

Words words_of(const std::string& name) {
  Words words;
  for (const std::string& word : words_in_name(name)) words.insert(word == "masks" ? "mask" : word);
  return words;
}

bool has_any_word(const std::string& name, const Words& wanted) {
  return std::ranges::any_of(words_of(name),
                             [&](const std::string& word) { return wanted.contains(word); });
}

bool is_image_input(const InputSpec* input) {
  return has_any_word(input->name, {"image", "images", "pixel"});
}
bool is_cache_input(const InputSpec* input) {
  return has_any_word(input->name, {"past", "cache", "present"});
}

// What a mask's name says.
struct MaskName {
  bool is_known = false;
  bool is_true_at_padding = false;  // PyTorch's key_padding_mask
  Words side;  // the rest of the name, such as "decoder", which its inputs' names have too
};

MaskName read_mask_name(const InputSpec& input) {
  Words words = words_of(input.name);
  // Longformer's and a few others' say who attends to whom, and not what is padding.
  if (words.erase("mask") == 0 ||
      has_any_word(input.name, {"global", "causal", "cross", "head", "local", "sliding"})) {
    return {};
  }
  if (words.contains("key") && words.contains("padding")) {
    words.erase("key");
    words.erase("padding");
    return {true, true, words};
  }
  // PyTorch's own attn_mask, which is bool or float, may be true where it hides.
  const bool is_integer = !is_floating(input.dtype) && input.dtype != DType::kBool;
  const bool is_known = words.erase("attention") > 0 || words.contains("pixel") ||
                        (is_integer && (words.erase("attn") > 0 || words.erase("input") > 0));
  return {is_known, false, is_known ? words : Words()};
}

// Bool, true at real positions. Floats with nothing above zero are those that are added to scores.
Tensor real_positions(const Tensor& mask, bool is_true_at_padding) {
  if (is_floating(mask.dtype()) && mask.size() > 0 &&
      reduce(ReduceOp::kMax, mask, all_axes(mask)).item<double>() <= 0) {
    return map(MapOp::kLess, Tensor::scalar(kHidesScore), cast(mask, DType::kFloat32));
  }
  const Tensor flags = cast(mask, DType::kBool);
  return is_true_at_padding ? map(MapOp::kNot, flags) : flags;
}

// For a mask [rows, ..., queries, keys]: the keys that some query sees. Undefined unless the last
// of those are the queries that see themselves, as they are when only padding hides a key from all.
Tensor visible_keys(const Tensor& pairs) {
  const int64_t queries = pairs.dim(-2);
  const int64_t keys = pairs.dim(-1);
  const Tensor seen =
      reduce(ReduceOp::kMax, cast(reshape(pairs, {pairs.dim(0), -1, queries, keys}), DType::kInt64),
             {1}, false);
  const Tensor visible = reduce(ReduceOp::kMax, seen, {1}, false);
  if (queries > keys) return {};
  const Tensor own =
      gather(slice(seen, 2, keys - queries, queries), reshape(iota(queries), {1, queries, 1}), 2);
  const bool agrees =
      own.to_vector<int64_t>() == slice(visible, 1, keys - queries, queries).to_vector<int64_t>();
  return agrees ? cast(visible, DType::kBool) : Tensor();
}

class MaskAssigner {
 public:
  MaskAssigner(Batch& batch, const std::vector<InputSpec>& inputs,
               const std::vector<std::string>& masks)
      : batch_(batch) {
    for (const InputSpec& input : inputs) {
      const Shape& shape = shape_of(&input);
      if (shape.empty() || shape[0] != batch.rows) continue;
      batch.input_masks[input.name] = {};
      (std::ranges::count(masks, input.name) > 0 ? masks_ : others_).push_back(&input);
    }
  }

  void assign() {
    if (masks_.empty() && batch_.mask.defined()) {
      batch_.mask = cast(batch_.mask, DType::kBool);
      cover(inputs_of({}), without_unit_axes(batch_.mask), /*may_be_longer=*/false);
      return;
    }
    batch_.mask = {};
    for (const InputSpec* input : masks_) {
      const MaskName name = read_mask_name(*input);
      const Tensor mask = read(*input, name);
      if (!mask.defined()) continue;
      const Tensor covering = cover(inputs_of(name.side), mask, /*may_be_longer=*/true);
      if (covering.defined() && without_unit_axes(value_of(input)).shape() == mask.shape()) {
        batch_.input_masks[input->name] = mask;
      }
      // Labels go with the decoder's tokens.
      if (!batch_.mask.defined() || name.side.contains("decoder") || name.side.contains("tgt")) {
        batch_.mask = covering.defined() ? covering : mask;
      }
    }
  }

 private:
  using Inputs = std::vector<const InputSpec*>;

  const Tensor& value_of(const InputSpec* input) const { return batch_.inputs.at(input->name); }
  const Shape& shape_of(const InputSpec* input) const { return value_of(input).shape(); }

  // Bool [rows, positions...], or undefined if the input turns out to say nothing of padding.
  Tensor read(const InputSpec& input, const MaskName& name) const {
    const Tensor& value = value_of(&input);
    if (!name.is_known) return without_unit_axes(cast(value, DType::kBool));
    if (value.size() == 0) return {};
    const Tensor real = real_positions(value, name.is_true_at_padding);
    const auto is_tokens = [&](const InputSpec* other) {
      return !is_floating(other->dtype) && shape_of(other) == value.shape();
    };
    const Tensor plain = without_unit_axes(real);
    const bool is_of_pairs =
        plain.rank() > 2 && !is_image_input(&input) && std::ranges::none_of(others_, is_tokens);
    return is_of_pairs ? visible_keys(real) : plain;
  }

  // A mask with no side, or whose side has no inputs, goes with the inputs that no other claims.
  Inputs inputs_of(const Words& side) const {
    const auto is_on = [](const InputSpec* input, const Words& words) {
      return !words.empty() && std::ranges::includes(words_of(input->name), words);
    };
    Inputs found = others_;
    std::erase_if(found, [&](const InputSpec* input) { return !is_on(input, side); });
    for (const Words& foreign : {Words{"decoder", "encoder", "tgt"}, Words{"decoder", "tgt"}, {}}) {
      if (!found.empty()) break;
      std::ranges::copy_if(others_, std::back_inserter(found), [&](const InputSpec* input) {
        return !has_any_word(input->name, foreign) &&
               std::ranges::none_of(masks_, [&](const InputSpec* mask) {
                 return is_on(input, read_mask_name(*mask).side);
               });
      });
    }
    return found;
  }

  // Those of `inputs` that have the positions of `mask`. Where sizes may agree by chance, an input
  // is left out, since it gets its padding from the others as soon as it meets them.
  Inputs fitting(Inputs inputs, const Tensor& mask) const {
    const std::span positions = std::span(mask.shape()).subspan(1);
    if (positions.empty()) return inputs;
    const auto fits = [&](const InputSpec* input, bool is_dynamic) {
      const Shape& shape = shape_of(input);
      for (size_t axis = 1; axis + positions.size() <= shape.size(); ++axis) {
        if (std::ranges::equal(positions, std::span(shape).subspan(axis, positions.size())) &&
            (!is_dynamic || !input->shape || input->shape->at(axis) < 0)) {
          return true;
        }
      }
      return false;
    };
    const auto prefer = [&](const auto& is_likely) {
      if (std::ranges::any_of(inputs, is_likely)) std::erase_if(inputs, std::not_fn(is_likely));
    };
    std::erase_if(inputs, [&](const InputSpec* input) { return !fits(input, false); });
    prefer([&](const InputSpec* input) { return fits(input, true); });
    prefer([&](const InputSpec* input) { return is_image_input(input) == (positions.size() > 1); });
    prefer([&](const InputSpec* input) {
      return !is_floating(input->dtype) || shape_of(input).size() > 2 || fits(input, true);
    });
    return inputs;
  }

  bool give(const Inputs& inputs, const Tensor& mask) {
    for (const InputSpec* input : inputs) batch_.input_masks[input->name] = mask;
    return !inputs.empty();
  }

  // Returns the part of `mask` that the new tokens have, or nothing if it fits no input.
  Tensor cover(Inputs inputs, const Tensor& mask, bool may_be_longer) {
    Inputs caches;
    std::ranges::copy_if(inputs, std::back_inserter(caches), is_cache_input);
    std::erase_if(inputs, is_cache_input);
    if (give(fitting(inputs, mask), mask)) return mask;

    // With a cache that grows, the mask has the past's positions and then the new ones. One of a
    // fixed size has them all, and does not say which are new.
    const auto tokens = std::ranges::find_if(inputs, [&](const InputSpec* input) {
      const Shape& shape = shape_of(input);
      return mask.rank() == 2 && shape.size() > 1 && shape[1] < mask.dim(1) &&
             (!caches.empty() || (may_be_longer && !is_floating(input->dtype)));
    });
    const Inputs whole = fitting(caches, mask);
    if (tokens == inputs.end()) return give(whole, mask) ? mask : Tensor();
    const int64_t count = shape_of(*tokens)[1];
    const Tensor past = slice(mask, 1, 0, mask.dim(1) - count);
    Tensor fresh = slice(mask, 1, past.dim(1), count);
    if (!give(fitting(caches, past), past) && give(whole, mask)) return mask;
    give(fitting(inputs, fresh), fresh);
    return fresh;
  }

  Batch& batch_;
  Inputs masks_;
  Inputs others_;
};

}  // namespace

std::vector<std::string> words_in_name(const std::string& name) {
  std::vector<std::string> words;
  std::string word;
  for (const unsigned char letter : name.substr(0, name.rfind(':')) + " ") {
    if (std::isalnum(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
    } else if (!word.empty()) {
      words.push_back(word);
      word.clear();
    }
  }
  return words;
}

Tensor without_unit_axes(const Tensor& mask) {
  Shape shape = {mask.dim(0)};
  std::copy_if(mask.shape().begin() + 1, mask.shape().end(), std::back_inserter(shape),
               [](int64_t size) { return size != 1; });
  return reshape(mask, shape);
}

bool is_padding_mask(const InputSpec& input) {
  return read_mask_name(input).is_known && (!input.shape || input.shape->size() > 1);
}

void assign_masks(Batch& batch, const std::vector<InputSpec>& inputs,
                  const std::vector<std::string>& masks) {
  MaskAssigner(batch, inputs, masks).assign();
}

}  // namespace wring
