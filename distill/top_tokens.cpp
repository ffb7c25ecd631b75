#include "distill/top_tokens.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "core/runtime/operator.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int64_t kMostTopTokens = 256;
// Four million positions. A longer run seldom meets a sequence twice.
constexpr size_t kMostStoredBytes = size_t{8} << 30U;

// So that a share can be divided by, and has a logarithm.
Tensor above_zero(Tensor shares) {
  return map(MapOp::kClamp, std::move(shares),
             MapScalars{1e-30, std::numeric_limits<double>::infinity()});
}

std::string_view bytes_of_row(const Tensor& row) {
  return {static_cast<const char*>(row.address()), static_cast<size_t>(row.byte_count())};
}

// Overwrites `all`. Among equal shares, the lower token wins.
void choose_top(std::span<float> all, std::span<int32_t> tokens, std::span<float> shares) {
  const auto is_likelier = [&](int32_t a, int32_t b) {
    return all[a] > all[b] || (all[a] == all[b] && a < b);
  };
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::make_heap(tokens, is_likelier);
  float least = all[tokens.front()];
  for (size_t token = tokens.size(); token < all.size(); ++token) {
    if (all[token] <= least) continue;
    std::ranges::pop_heap(tokens, is_likelier);
    tokens.back() = static_cast<int32_t>(token);
    std::ranges::push_heap(tokens, is_likelier);
    least = all[tokens.front()];
  }
  for (size_t at = 0; at < tokens.size(); ++at) shares[at] = std::exchange(all[tokens[at]], 0);
}

// `logits` is [positions, vocabulary], and `row` has the same positions.
void fill_top_tokens(const Tensor& logits, double temperature, TopTokens row) {
  constexpr int64_t kPositionsAtOnce = 16;
  const int64_t vocabulary = logits.dim(1);
  const int64_t count = row.tokens.dim(-1);
  for (int64_t first = 0; first < logits.dim(0); first += kPositionsAtOnce) {
    const int64_t positions = std::min(kPositionsAtOnce, logits.dim(0) - first);
    const Tensor cooled = slice(logits, 0, first, positions) * (1 / temperature);
    Tensor all = row_major(to_device(softmax(cooled, 1), host()));
    for (int64_t at = 0; at < positions; ++at) {
      choose_top(all.mutable_values<float>().subspan(at * vocabulary, vocabulary),
                 row.tokens.mutable_values<int32_t>().subspan((first + at) * count, count),
                 row.shares.mutable_values<float>().subspan((first + at) * (count + 1), count));
    }
    assign(slice(slice(row.shares, 0, first, positions), 1, count, 1),
           reduce(ReduceOp::kSum, all, {1}));
  }
}

Tensor row_of(const Tensor& all, int64_t row) { return squeeze(slice(all, 0, row, 1), 0); }

}  // namespace

// The rest is summed by itself, since 1 less the top shares would keep none of its digits.
Tensor divergence_from(const TopTokens& teacher, const Tensor& logits) {
  const int64_t count = teacher.tokens.dim(-1);
  const Tensor tokens = cast(teacher.tokens, DType::kInt64);
  Tensor others = softmax(detach(logits), -1);
  const Tensor top = gather(others, tokens, -1);
  others = scatter(ScatterOp::kAssign, std::move(others), tokens, Tensor::scalar(0.0F), -1);
  const Tensor own = concatenate({top, reduce(ReduceOp::kSum, others, {-1})}, -1);
  const Tensor ratios = above_zero(teacher.shares) / above_zero(own);
  Tensor divergence = reduce(ReduceOp::kSum, teacher.shares * map(MapOp::kLog, ratios), {-1});
  auto rule = [others = std::move(others), tokens,
               of_top = top - slice(teacher.shares, -1, 0, count),
               of_others = slice(ratios, -1, count, 1) * -1 + 1](const Tensor& gradient) mutable {
    return single(scatter(ScatterOp::kAssign, std::move(others) * (of_others * gradient), tokens,
                          of_top * gradient, -1));
  };
  return with_gradient(std::move(divergence), {logits}, std::move(rule));
}

StoredTeacher::StoredTeacher(const Model& model, int64_t vocabulary, double temperature,
                             Device& device)
    : input_(model.graph.inputs.front()),
      vocabulary_(vocabulary),
      temperature_(temperature),
      executor_(model, device, {}, WeightCopies::kPerUse),
      file_("the teacher's likeliest tokens cannot go to", "train on fewer tokens") {}

TopTokens StoredTeacher::operator()(const Tensor& sequences) {
  const Tensor all = row_major(to_device(sequences, host()));
  const int64_t count = std::min(kMostTopTokens, vocabulary_);
  TopTokens top{Tensor::empty({all.dim(0), all.dim(1), count}, DType::kInt32),
                Tensor::empty({all.dim(0), all.dim(1), count + 1}, DType::kFloat32)};
  const auto key = [&](int64_t row) { return std::string(bytes_of_row(row_of(all, row))); };
  const auto part = [&](int64_t row) {
    return TopTokens{row_of(top.tokens, row), row_of(top.shares, row)};
  };
  std::vector<int64_t> unknown;
  for (int64_t row = 0; row < all.dim(0); ++row) {
    if (!recall(key(row), part(row))) unknown.push_back(row);
  }
  if (unknown.empty()) return top;
  const Tensor logits = executor_.run({{input_, take(all, Tensor::of(unknown), 0)}}).front();
  for (int64_t at = 0; at < std::ssize(unknown); ++at) {
    fill_top_tokens(slice(row_of(logits, at), 1, 0, vocabulary_), temperature_, part(unknown[at]));
    store(key(unknown[at]), part(unknown[at]));
  }
  return top;
}

bool StoredTeacher::recall(const std::string& sequence, const TopTokens& row) {
  const std::scoped_lock lock(mutex_);
  const auto start = starts_.find(sequence);
  if (start == starts_.end()) return false;
  const size_t of_tokens = row.tokens.byte_count();
  const auto bytes = file_.map(start->second, of_tokens + row.shares.byte_count());
  std::memcpy(row.tokens.address(), bytes.get(), of_tokens);
  std::memcpy(row.shares.address(), bytes.get() + of_tokens, row.shares.byte_count());
  return true;
}

void StoredTeacher::store(const std::string& sequence, const TopTokens& row) {
  const std::scoped_lock lock(mutex_);
  if (file_.size() > kMostStoredBytes) return;
  starts_[sequence] = file_.append(bytes_of_row(row.tokens));
  file_.append(bytes_of_row(row.shares));
}

}  // namespace wring
