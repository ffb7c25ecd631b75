// ONNX Runtime's RotaryEmbedding and GroupQueryAttention, as its CPU kernels compute them.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "core/base/error.h"
#include "core/runtime/operators/attention.h"
#include "core/runtime/registry.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

struct Rotation {
  Tensor cosines;  // [positions, pairs]
  Tensor sines;
  bool is_interleaved;  // neighbours make a pair, and not values of the two halves

  // `heads` are float32 [rows, heads, tokens, values], and `positions` [rows or 1, tokens].
  Tensor turn(const Tensor& heads, const Tensor& positions, int64_t pairs) const {
    if (cosines.rank() != 2 || cosines.shape() != sines.shape() || pairs > cosines.dim(1) ||
        2 * pairs > heads.dim(3)) {
      throw InputError("the cosines and sines do not fit heads of {} values", heads.dim(3));
    }
    const auto at_positions = [&](const Tensor& all) {
      return unsqueeze(cast(take(slice(all, 1, 0, pairs), positions, 0), DType::kFloat32), 1);
    };
    const Tensor cosine = at_positions(cosines);
    const Tensor sine = at_positions(sines);
    const int64_t step = is_interleaved ? 2 : 1;
    const Tensor x = slice(heads, 3, 0, pairs, step);
    const Tensor y = slice(heads, 3, is_interleaved ? 1 : pairs, pairs, step);
    const int64_t axis = is_interleaved ? 4 : 3;
    const Tensor both = concatenate(
        {unsqueeze(x * cosine - y * sine, axis), unsqueeze(y * cosine + x * sine, axis)}, axis);
    const Tensor turned = reshape(both, {x.dim(0), x.dim(1), x.dim(2), 2 * pairs});
    const int64_t rest = heads.dim(3) - 2 * pairs;
    return rest == 0 ? turned : concatenate({turned, slice(heads, 3, 2 * pairs, rest)}, 3);
  }
};

// From [rows, tokens, features] to float32 [rows, heads, tokens, values], and back.
Tensor by_head(const Tensor& x, int64_t heads) {
  if (x.rank() != 3 || heads < 1 || x.dim(2) % heads != 0) {
    throw InputError("an input must be [rows, positions, features], for {} heads", heads);
  }
  const Shape shape{x.dim(0), x.dim(1), heads, x.dim(2) / heads};
  return swap_axes(reshape(cast(x, DType::kFloat32), shape), 1, 2);
}

Tensor side_by_side(const Tensor& heads) {
  return reshape(swap_axes(heads, 1, 2), {heads.dim(0), heads.dim(2), heads.dim(1) * heads.dim(3)});
}

Tensor counting_from(const Tensor& first, int64_t count) {
  return reshape(cast(first, DType::kInt64), {-1, 1}) + iota(count);
}

Kernel build_rotary_embedding(NodeReader& node) {
  const bool is_interleaved = node.flag("interleaved", false);
  const auto heads = node.get<int64_t>("num_heads", 0);
  const auto width = node.get<int64_t>("rotary_embedding_dim", 0);
  if (node.get("scale", 1.0F) != 1) node.refuse("scale", "must be 1");
  if (node.flag("is_packed_batching", false)) node.refuse("is_packed_batching", "is not supported");
  return [=](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const int64_t pairs = width > 0 ? width / 2 : inputs[2].dim(1);
    const Tensor split =
        x.rank() == 4 ? cast(x, DType::kFloat32)
                      : by_head(x, heads > 0 ? heads : x.dim(-1) / std::max<int64_t>(2 * pairs, 1));
    const Tensor positions =
        inputs[1].rank() < 2 ? counting_from(inputs[1], split.dim(2)) : inputs[1];
    const Tensor turned =
        Rotation{inputs[2], inputs[3], is_interleaved}.turn(split, positions, pairs);
    return single(cast(x.rank() == 4 ? turned : side_by_side(turned), x.dtype()));
  };
}

class GroupQueryAttention {
 public:
  explicit GroupQueryAttention(NodeReader& node)
      : heads_(node.require<int64_t>("num_heads")),
        key_heads_(node.require<int64_t>("kv_num_heads")),
        window_(node.get<int64_t>("local_window_size", -1)),
        scale_(node.get("scale", 0.0F)),
        cap_(node.get("softcap", 0.0F)),
        rotates_(node.flag("do_rotary", false)),
        is_interleaved_(node.flag("rotary_interleaved", false)) {
    if (key_heads_ < 1 || heads_ < 1 || heads_ % key_heads_ != 0) {
      node.refuse("kv_num_heads", "must divide num_heads");
    }
    if (node.get<int64_t>("smooth_softmax", 0) > 0)
      node.refuse("smooth_softmax", "is not supported");
    if (node.get<int64_t>("qk_output", 0) != 0) node.refuse("qk_output", "is not supported");
    for (size_t input = kPositions + 1; input < node.node().inputs.size(); ++input) {
      if (node.has_input(input)) throw InputError("input {} is not supported", input);
    }
    if (!node.has_input(kLastPositions) || !node.has_input(kTotalLength) ||
        node.has_input(kKey) != node.has_input(kValue) ||
        node.has_input(kPastKeys) != node.has_input(kPastValues) ||
        (rotates_ && !(node.has_input(kCosines) && node.has_input(kSines)))) {
      throw InputError("an input is missing");
    }
  }

  Tensors operator()(Tensors& inputs) const {
    auto [queries, keys, values] = split_heads(inputs);
    const auto total = inputs[kTotalLength].item<int64_t>();
    const std::vector<int64_t> pasts = count_past(inputs, total);
    if (rotates_) {
      const Rotation rotation{inputs[kCosines], inputs[kSines], is_interleaved_};
      // A first call starts at 0, whatever positions it is given.
      const bool is_given = optional_input(inputs, kPositions).defined() && total > queries.dim(2);
      const Tensor positions =
          is_given ? inputs[kPositions] : counting_from(Tensor::of(pasts), queries.dim(2));
      for (Tensor* each : {&queries, &keys}) {
        *each = rotation.turn(*each, positions, rotation.cosines.dim(-1));
      }
    }
    keys = after_past(inputs[kPastKeys], keys, pasts, total);
    values = after_past(inputs[kPastValues], values, pasts, total);

    Tensors rows(pasts.size());
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const auto own = [&](const Tensor& all) { return squeeze(slice(all, 0, row, 1), 0); };
      rows[row] = unsqueeze(attend(own(queries), own(keys), own(values), pasts[row]), 0);
    }
    const DType dtype = inputs[kQuery].dtype();
    return {cast(side_by_side(concatenate(rows, 0)), dtype), cast(keys, dtype),
            cast(values, dtype)};
  }

 private:
  enum Input : uint8_t {
    kQuery,
    kKey,
    kValue,
    kPastKeys,
    kPastValues,
    kLastPositions,
    kTotalLength,
    kCosines,
    kSines,
    kPositions
  };
  static constexpr int64_t kLongestRun = 128;  // of queries

  std::array<Tensor, 3> split_heads(const Tensors& inputs) const {
    if (inputs[kKey].defined()) {
      return {by_head(inputs[kQuery], heads_), by_head(inputs[kKey], key_heads_),
              by_head(inputs[kValue], key_heads_)};
    }
    const Tensor all = by_head(inputs[kQuery], heads_ + 2 * key_heads_);
    return {slice(all, 1, 0, heads_), slice(all, 1, heads_, key_heads_),
            slice(all, 1, heads_ + key_heads_, key_heads_)};
  }

  // By row. In a first call, shorter rows are padded on the right.
  static std::vector<int64_t> count_past(const Tensors& inputs, int64_t total) {
    const int64_t tokens = inputs[kQuery].dim(1);
    const int64_t held = inputs[kPastKeys].defined() ? inputs[kPastKeys].dim(2) : 0;
    std::vector<int64_t> pasts = inputs[kLastPositions].to_vector<int64_t>();
    for (int64_t& past : pasts) past = total == tokens ? 0 : past + 1 - tokens;
    const auto fits = [&](int64_t past) {
      return past >= 0 && past <= held && past + tokens <= total;
    };
    if (std::ssize(pasts) != inputs[kQuery].dim(0) || !std::ranges::all_of(pasts, fits) ||
        total > held + tokens) {
      throw InputError("the lengths do not fit {} tokens after a cache of {}", tokens, held);
    }
    return pasts;
  }

  static Tensor after_past(const Tensor& cache, const Tensor& fresh,
                           const std::vector<int64_t>& pasts, int64_t total) {
    if (!cache.defined() || cache.dim(2) == 0) return fresh;
    Tensors rows(pasts.size());
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      const Tensor past = cast(slice(slice(cache, 0, row, 1), 2, 0, pasts[row]), DType::kFloat32);
      const int64_t spare = std::max(total, cache.dim(2)) - pasts[row] - fresh.dim(2);
      rows[row] = pad(concatenate({past, slice(fresh, 0, row, 1)}, 2), {0, 0, 0, 0},
                      {0, 0, spare, 0}, Tensor::scalar(0.0F));
    }
    return concatenate(rows, 0);
  }

  // [queries, keys]: 0 where the query sees the key.
  Tensor mask_between(const Tensor& queries, const Tensor& keys) const {
    const Tensor distance = unsqueeze(queries, 1) - keys;
    Tensor is_seen = map(MapOp::kLessEqual, Tensor::scalar<int64_t>(0), distance);
    if (window_ > 0) {
      is_seen = map(MapOp::kAnd, is_seen, map(MapOp::kLess, distance, Tensor::scalar(window_)));
    }
    return map(MapOp::kSelect, is_seen, Tensor::scalar(0.0F),
               Tensor::scalar(std::numeric_limits<float>::lowest()));
  }

  // Of one row: [heads, positions, values]. Runs of queries keep memory in step with the length.
  Tensor attend(const Tensor& queries, const Tensor& keys, const Tensor& values,
                int64_t past) const {
    const int64_t tokens = queries.dim(1);
    const int64_t width = queries.dim(2);
    const double scale = scale_ != 0 ? scale_ : 1 / std::sqrt(static_cast<double>(width));
    const Tensor grouped = reshape(queries * scale, {key_heads_, -1, tokens, width});
    Tensors runs;
    for (int64_t first = 0; first < tokens; first += kLongestRun) {
      const int64_t count = std::min(kLongestRun, tokens - first);
      const int64_t start = window_ > 0 ? std::max<int64_t>(past + first + 1 - window_, 0) : 0;
      const int64_t length = past + first + count - start;
      const auto seen = [&](const Tensor& all) {
        return unsqueeze(slice(all, 1, start, length), 1);
      };
      Tensor scores = matmul(slice(grouped, 2, first, count), swap_axes(seen(keys), 2, 3));
      if (cap_ > 0) scores = map(MapOp::kTanh, std::move(scores) * (1.0 / cap_)) * cap_;
      const Tensor mask = mask_between(iota(count) + Tensor::scalar(past + first),
                                       iota(length) + Tensor::scalar(start));
      runs.push_back(matmul(softmax(std::move(scores) + mask, 3), seen(values)));
    }
    return reshape(concatenate(runs, 2), {heads_, tokens, width});
  }

  int64_t heads_;
  int64_t key_heads_;
  int64_t window_;  // the keys that a query sees, its own included; -1 for all
  float scale_;     // 0 for the usual one
  float cap_;
  bool rotates_;
  bool is_interleaved_;
};

}  // namespace

OperatorTable decoder_operators() {
  return {{attention::kGroupedOp, [](NodeReader& node) { return GroupQueryAttention(node); }},
          {"RotaryEmbedding", build_rotary_embedding}};
}

}  // namespace wring
