#include "core/files/language/attention.h"

#include <algorithm>
#include <limits>

#include "core/base/arithmetic.h"

namespace wring::language {
namespace {

constexpr int64_t kLongestRun = 128;  // of queries

// The first half of a head turns the other way, which spares negating it.
std::string for_both_halves(const GraphWriter& out, const std::vector<float>& pairs, float sign) {
  std::vector<float> values = pairs;
  for (float& value : values) value *= sign;
  values.insert(values.end(), pairs.begin(), pairs.end());
  return out.constant(Tensor::of(values));
}

// By how much a theta that has grown with the sequence changes each frequency.
std::string write_slowing(const GraphWriter& out, const Rope& rope, const std::string& length) {
  const std::string trained = out.integer(rope.trained_length);
  const std::string beyond = out.node("Sub", {out.node("Max", {length, trained}), trained});
  const double slope = rope.factor / static_cast<double>(rope.trained_length);
  const std::string growth = out.node("Add", {out.times(out.as_float(beyond), slope), out.real(1)});
  std::vector<float> exponents(rope.width / 2);
  for (size_t pair = 1; pair < exponents.size(); ++pair) {
    exponents[pair] = -2.0F * static_cast<float>(pair) / static_cast<float>(rope.width - 2);
  }
  return out.node("Pow", {growth, for_both_halves(out, exponents, 1)});
}

std::string write_frequencies(const GraphWriter& out, const Rope& rope, const std::string& length) {
  std::string usual = for_both_halves(out, frequencies(rope), -1);
  if (rope.scaling == Rope::Scaling::kDynamic) {
    return out.node("Mul", {usual, write_slowing(out, rope, length)});
  }
  if (rope.scaling != Rope::Scaling::kLong) return usual;
  return out.node("Where", {out.node("Greater", {length, out.integer(rope.trained_length)}),
                            for_both_halves(out, frequencies(rope, /*is_long=*/true), -1), usual});
}

std::string write_division_up(const GraphWriter& out, const std::string& count,
                              const std::string& divisor) {
  const std::string most_left = out.node("Sub", {divisor, out.integer(1)});
  return out.node("Div", {out.node("Add", {count, most_left}), divisor});
}

// [queries, keys], from their positions: 0 where the query sees the key.
std::string write_mask(const GraphWriter& out, const std::string& queries, const std::string& keys,
                       int64_t window) {
  const std::string distance = out.node("Sub", {out.unsqueeze(queries, {1}), keys});
  std::string is_seen = out.node("GreaterOrEqual", {distance, out.integer(0)});
  if (window > 0) {
    is_seen = out.node("And", {is_seen, out.node("Less", {distance, out.integer(window)})});
  }
  return out.node("Where", {is_seen, out.real(0), out.real(std::numeric_limits<float>::lowest())});
}

std::string write_scaled_queries(const GraphWriter& out, const std::string& queries,
                                 const Architecture& model, const Block& block) {
  return out.times(queries, block.score_scale / (model.score_cap > 0 ? model.score_cap : 1));
}

// The queries are already divided by the cap.
std::string write_scores(const GraphWriter& out, const std::string& queries,
                         const std::string& keys, double cap) {
  const std::string scores = out.node("MatMul", {queries, keys});
  return cap > 0 ? out.times(out.node("Tanh", {scores}), cap) : scores;
}

struct Run {
  std::string number;
  std::string size;
};

// Positions are the last axis but one of the queries and values here, and the last of the keys. All
// runs have one size, so the last may repeat the last query.
std::string write_run(const GraphWriter& out, const Heads& heads, const std::string& length,
                      const Run& run, int64_t window, double cap) {
  const std::string start = out.node("Mul", {run.number, run.size});
  const std::string full_end = out.node("Add", {start, run.size});
  const std::string end = out.node("Min", {full_end, length});
  const std::string rows =
      out.node("Min", {out.range(start, full_end), out.node("Sub", {length, out.integer(1)})});
  std::string first_key = out.integer(0);
  if (window > 0) {
    first_key = out.node("Max", {out.node("Sub", {start, out.integer(window - 1)}), first_key});
  }
  const std::string mask = write_mask(out, rows, out.range(first_key, end), window);

  const std::string queries = out.node("Gather", {heads.queries, rows}, {{"axis", int64_t{3}}});
  const std::string scores =
      write_scores(out, queries, out.slice(heads.keys, 4, first_key, end), cap);
  const std::string shares = out.node("Softmax", {out.node("Add", {scores, mask})});
  return out.node("MatMul", {shares, out.slice(heads.values, 3, first_key, end)});
}

}  // namespace

Turns write_turns(const GraphWriter& out, const Rope& rope, const std::string& positions,
                  const std::string& length) {
  const std::string column = out.unsqueeze(out.as_float(positions), {1, 2, 3});
  const std::string angles = out.node("Mul", {column, write_frequencies(out, rope, length)});
  return {rope.width, out.times(out.node("Cos", {angles}), rope.amplitude),
          out.times(out.node("Sin", {angles}), rope.amplitude)};
}

std::string write_rotation(const GraphWriter& out, const std::string& heads, int64_t head_width,
                           const Turns& turns) {
  const GraphWriter::Attributes last_axis{{"axis", int64_t{-1}}};
  if (turns.width < head_width) {
    const auto parts = out.split(heads, {turns.width, head_width - turns.width});
    const std::string turned = write_rotation(out, parts[0], turns.width, turns);
    return out.node("Concat", {turned, parts[1]}, last_axis);
  }
  const auto halves = out.split(heads, {head_width / 2, head_width / 2});
  const std::string swapped = out.node("Concat", {halves[1], halves[0]}, last_axis);
  return out.node(
      "Add", {out.node("Mul", {heads, turns.cosines}), out.node("Mul", {swapped, turns.sines})});
}

std::string write_attention(const GraphWriter& out, const Architecture& model, const Block& block,
                            const Heads& heads, const std::string& length,
                            std::map<std::string, TensorType>& types) {
  const Heads by_head{
      out.transpose(write_scaled_queries(out, heads.queries, model, block), {0, 2, 3, 1, 4}),
      out.transpose(heads.keys, {0, 2, 3, 4, 1}), out.transpose(heads.values, {0, 2, 3, 1, 4})};
  const std::string runs = write_division_up(out, length, out.integer(kLongestRun));
  const Run run{out.fresh("run"), write_division_up(out, length, runs)};

  Graph body{.name = out.fresh("body"), .role = "body", .inputs = {run.number, out.fresh("on")}};
  const GraphWriter inner = out.of_body(body);
  body.outputs = {inner.node("Identity", {body.inputs[1]}),
                  write_run(inner, by_head, length, run, block.window, model.score_cap)};
  types[run.number] = {DType::kInt64, std::vector<Dimension>()};
  types[body.inputs[1]] = types[body.outputs[0]] = {DType::kBool, std::vector<Dimension>()};
  types[body.outputs[1]] = {DType::kFloat32};
  const std::string stacked = out.node("Loop", {runs, out.constant(Tensor::scalar(true))});
  out.last_node().subgraphs.push_back(std::move(body));

  const int64_t width = model.heads * model.head_width;
  const std::string padded =
      out.reshape(out.transpose(stacked, {1, 0, 4, 2, 3, 5}), {0, -1, width});
  return out.reshape(out.slice(padded, 1, out.integer(0), length), {-1, width});
}

int64_t count_attention_multiply_adds(const Architecture& model, int64_t length) {
  const int64_t run = divide_up(length, divide_up(length, kLongestRun));
  int64_t pairs = 0;
  for (const Block& block : model.blocks) {
    for (int64_t start = 0; start < length; start += run) {
      const int64_t first_key =
          block.window > 0 ? std::max<int64_t>(start - block.window + 1, 0) : 0;
      pairs += run * (std::min(start + run, length) - first_key);
    }
  }
  return 2 * pairs * model.heads * model.head_width;
}

CachedAttention write_cached_attention(const GraphWriter& out, const Architecture& model,
                                       const Block& block, const Heads& heads,
                                       const std::string& cache) {
  const auto by_head = [&](const std::string& x) { return out.transpose(x, {1, 0, 2, 3, 4}); };
  const std::string entry =
      out.node("Concat", {by_head(heads.keys), by_head(heads.values)}, {{"axis", int64_t{0}}});
  const std::string seen = out.node("Concat", {entry, cache}, {{"axis", int64_t{3}}});
  const auto half = [&](int64_t which) {
    return out.slice(seen, 0, out.integer(which), out.integer(which + 1));
  };
  const std::string scores =
      write_scores(out, by_head(write_scaled_queries(out, heads.queries, model, block)),
                   out.transpose(half(0), {0, 1, 2, 4, 3}), model.score_cap);
  const std::string attended = out.node("MatMul", {out.node("Softmax", {scores}), half(1)});
  return {out.reshape(attended, {-1, model.heads * model.head_width}), entry};
}

}  // namespace wring::language
