#include "core/files/language/feed_forward.h"

namespace wring::language {
namespace {

struct FeedForward {
  using enum Part;

  std::string name_of(Part part, int64_t expert = 0) const {
    return numbered(model.names.at(part), block, expert);
  }

  std::string linear(Part part, const std::string& x, int64_t expert = 0) const {
    return write_layer(part, x, expert);
  }

  std::string activate(const GraphWriter& out, const std::string& x) const {
    switch (model.nonlinearity) {
      case Nonlinearity::kSilu:
        return out.node("Mul", {x, out.node("Sigmoid", {x})});
      case Nonlinearity::kGelu:
        return out.node("Gelu", {x});
      case Nonlinearity::kGeluTanh:
        return out.node("Gelu", {x}, {{"approximate", "tanh"}});
      default:
        return out.node("Relu", {x});
    }
  }

  std::string feed_forward(const std::string& x) const {
    const GraphWriter out = top.within(parent_of(name_of(kDown)));
    if (model.has(kGateUp)) {
      const auto halves = out.split(linear(kGateUp, x), {model.inner_width, model.inner_width});
      return linear(kDown, out.node("Mul", {activate(out, halves[0]), halves[1]}));
    }
    if (!model.has(kGate)) return linear(kDown, activate(out, linear(kUp, x)));
    return linear(kDown, out.node("Mul", {activate(out, linear(kGate, x)), linear(kUp, x)}));
  }

  std::string run_expert(int64_t expert, const std::string& x, const std::string& tokens) const {
    const GraphWriter out = top.within(parent_of(name_of(kExpertDown, expert)));
    const std::string own = out.node("Gather", {x, tokens});
    const std::string gated = out.node(
        "Mul", {activate(out, linear(kExpertGate, own, expert)), linear(kExpertUp, own, expert)});
    return linear(kExpertDown, gated, expert);
  }

  // A pick is one of a token's choices of an expert. Each expert runs on its own picks alone.
  std::string mix_experts(const std::string& x) const {
    const GraphWriter out = top.within(parent_of(name_of(kRouter)));
    const GraphWriter::Attributes first_axis{{"axis", int64_t{0}}};
    const auto best = out.outputs(
        2, "TopK", {out.node("Softmax", {linear(kRouter, x)}), out.integers({model.experts.used})},
        {});
    std::string shares = best[0];
    if (model.experts.renormalizes) {
      shares = out.node("Div", {shares, out.node("ReduceSum", {shares, out.integers({1})})});
    }
    const std::string chosen = out.reshape(best[1], {-1});
    const std::string picks = out.range(out.integer(0), out.node("Size", {chosen}));
    const std::string picks_of_token = out.integer(model.experts.used);

    GraphWriter::Names served;
    GraphWriter::Names results;
    for (int64_t expert = 0; expert < model.experts.count; ++expert) {
      const std::string is_own = out.node("Equal", {chosen, out.integer(expert)});
      served.push_back(out.node("Compress", {picks, is_own}, first_axis));
      results.push_back(run_expert(expert, x, out.node("Div", {served.back(), picks_of_token})));
    }
    // Each pick was served once, so this permutation takes the results back to the picks' order.
    const std::string places =
        out.node("ScatterElements", {picks, out.node("Concat", served, first_axis), picks});
    const std::string by_token = out.node(
        "Gather",
        {out.node("Concat", results, first_axis), out.reshape(places, {-1, model.experts.used})});
    const std::string weighed = out.node("Mul", {by_token, out.unsqueeze(shares, {2})});
    return out.node("ReduceSum", {weighed, out.integers({1})}, {{"keepdims", int64_t{0}}});
  }

  const GraphWriter& top;
  const Architecture& model;
  int64_t block;
  const WriteLayer& write_layer;
};

}  // namespace

std::string write_feed_forward(const GraphWriter& top, const Architecture& model, int64_t block,
                               const std::string& x, const WriteLayer& write_layer) {
  const FeedForward half{top, model, block, write_layer};
  return model.blocks[block].has_experts ? half.mix_experts(x) : half.feed_forward(x);
}

}  // namespace wring::language
