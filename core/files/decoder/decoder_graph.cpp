// The state is [batch, sequence, width], as GroupQueryAttention takes it. Each norm also adds the
// half-block before it to the residual stream.

#include "core/files/decoder/decoder_graph.h"

#include <algorithm>
#include <functional>

#include "core/base/error.h"
#include "core/files/fused_domain.h"
#include "core/files/language/feed_forward.h"
#include "core/files/language/step_graph.h"
#include "core/files/onnx.h"
#include "core/graph/packed/unpack_node.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::language {
namespace {

constexpr int64_t kOpsetOfDecoders = 21;
constexpr const char* kMask = "attention_mask";
constexpr const char* kPositionIds = "position_ids";

void require_fitting_heads(const Architecture& model) {
  const bool can_turn = !model.rope || (model.rope->width % 16 == 0 && model.head_width % 16 == 0);
  if (can_turn && model.head_width % 8 == 0) return;
  throw InputError(
      "GroupQueryAttention takes heads of a multiple of 8 values, or with RoPE of 16, and this "
      "model's have {}; set `target: onnxruntime` for a model with no cache",
      model.rope ? model.rope->width : model.head_width);
}

class DecoderGraph {
 public:
  explicit DecoderGraph(const LanguageModel& model) : whole_(model), model_(model.architecture) {}

  Model build() && {
    result_.graph.name = model_.family;
    add_input(kTokenIds, {DType::kInt64, {{batch_, sequence_}}});
    add_input(kMask, {DType::kInt64, {{batch_, total_}}});
    add_output("logits", {DType::kFloat32, {{batch_, sequence_, {model_.vocabulary}}}});
    write_lengths();
    if (model_.rope) turns_ = write_turns(*model_.rope);
    if (model_.window_rope) window_turns_ = write_turns(*model_.window_rope);

    stream_ = embed();
    std::string addend;
    for (; block_ < std::ssize(model_.blocks); ++block_) {
      addend = normalize(kAfterAttentionNorm, attend(add_and_normalize(kAttentionNorm, addend)));
      addend = normalize(kAfterFeedNorm, feed(add_and_normalize(kFeedNorm, addend)));
    }
    write_logits(add_and_normalize(kLastNorm, addend));
    return std::move(result_);
  }

 private:
  using enum Part;
  using Names = GraphWriter::Names;

  std::string name_of(Part part, int64_t expert = 0) const {
    return numbered(model_.names.at(part), block_, expert);
  }

  void add_input(const std::string& name, TensorType type) {
    result_.types[result_.graph.inputs.emplace_back(name)] = std::move(type);
  }

  void add_output(const std::string& name, TensorType type) {
    result_.types[result_.graph.outputs.emplace_back(name)] = std::move(type);
  }

  std::string constant(const std::string& name, const Tensor& values) {
    (result_.graph.constants[name] = values).freeze();
    return name;
  }

  std::string vector(const std::string& name, double addend = 0) {
    return constant(name, cast(whole_.weights.at(name), DType::kFloat32) + addend);
  }

  const PackedFormat* format_of(const std::string& matrix) const {
    return whole_.packed.contains(matrix) ? whole_.packed.at(matrix) : nullptr;
  }

  // `rows` are some or all of a matrix's.
  std::string as_floats(const GraphWriter& out, const std::string& rows, DType dtype,
                        const PackedFormat* format) {
    if (format == nullptr) return dtype == DType::kFloat32 ? rows : out.as_float(rows);
    return result_.graph.nodes.emplace_back(unpack_node(rows, out.fresh(kUnpackOp), *format)).name;
  }

  // `stored` is as the model holds it.
  std::string multiply(const GraphWriter& out, const std::string& x, const std::string& matrix,
                       const Tensor& stored, const PackedFormat* format, bool is_in_block) {
    const std::string floats = as_floats(out, constant(matrix, stored), stored.dtype(), format);
    const bool is_turned = model_.stores_inputs_first && is_in_block && format == nullptr;
    return out.module("MatMul", {x, is_turned ? floats : out.transpose(floats, {1, 0})});
  }

  std::string linear(Part part, const std::string& x, int64_t expert = 0) {
    const std::string name = name_of(part, expert);
    const std::string matrix = name + ".weight";
    const GraphWriter out = top_.within(name);
    const std::string product =
        multiply(out, x, matrix, whole_.weights.at(matrix), format_of(matrix), true);
    return model_.biased.contains(part) ? out.node("Add", {product, vector(name + ".bias")})
                                        : product;
  }

  std::string look_up(Part part, const std::string& rows) {
    const std::string table = name_of(part) + ".weight";
    const Tensor& stored = whole_.weights.at(table);
    const GraphWriter out = top_.within(name_of(part));
    return as_floats(out, out.module("Gather", {constant(table, stored), rows}), stored.dtype(),
                     format_of(table));
  }

  std::string embed() {
    std::string x = look_up(kTable, kTokenIds);
    if (model_.scales_table) x = top_.times(x, std::sqrt(model_.width));
    if (!model_.has(kPositions)) return x;
    add_input(kPositionIds, {DType::kInt64, {{batch_, sequence_}}});
    return top_.node("Add", {x, look_up(kPositions, kPositionIds)});
  }

  void write_lengths() {
    const auto narrowed = [&](const std::string& x) {
      return top_.node("Cast", {x}, {{"to", dtype_to_onnx(DType::kInt32)}});
    };
    const std::string counts =
        top_.node("ReduceSum", {kMask, top_.integers({1})}, {{"keepdims", int64_t{0}}});
    lengths_ = {narrowed(top_.node("Sub", {counts, top_.integer(1)})),
                narrowed(top_.node("Gather", {top_.node("Shape", {kMask}), top_.integer(1)}))};
  }

  // The cosines and sines at every position, which the runtime computes once, as it loads.
  Names write_turns(const Rope& rope) const {
    const GraphWriter out = top_.within("model.rotary_emb");
    const std::string positions = out.range(out.integer(0), out.integer(decoder_context(model_)));
    const std::string angles = out.node("Mul", {out.unsqueeze(out.as_float(positions), {1}),
                                                out.constant(Tensor::of(frequencies(rope)))});
    return {out.times(out.node("Cos", {angles}), rope.amplitude),
            out.times(out.node("Sin", {angles}), rope.amplitude)};
  }

  // `operands` are the input, and anything to add to it first.
  std::string write_norm(Part part, Names operands) {
    const std::string name = name_of(part);
    const bool adds = operands.size() > 1;
    operands.push_back(vector(name + ".weight", model_.norm == Norm::kRmsPlusOne ? 1 : 0));
    if (model_.biased.contains(part)) operands.push_back(vector(name + ".bias"));
    const std::string op = std::string(adds ? "Skip" : "") +
                           (model_.norm == Norm::kLayer ? "" : "Simplified") + "LayerNormalization";
    return top_.within(name).module(op, std::move(operands),
                                    {{"epsilon", static_cast<float>(model_.epsilon)}});
  }

  // `x` itself, if the model has no such norm.
  std::string normalize(Part part, const std::string& x) {
    return model_.has(part) ? write_norm(part, {x}) : x;
  }

  // Of the residual stream, once that has taken any `addend`.
  std::string add_and_normalize(Part part, const std::string& addend) {
    if (addend.empty()) return normalize(part, stream_);
    std::string normalized = write_norm(part, {stream_, addend});
    Node& node = top_.last_node();
    node.domain = kFusedDomain;
    if (part != kLastNorm)
      node.outputs = {normalized, "", "", stream_ = names_.make(node.name + "/sum")};
    return normalized;
  }

  // One product is quicker than three. Empty if they cannot be joined.
  std::string project_together(const GraphWriter& out, const std::string& x) {
    const PackedFormat* format = format_of(name_of(kQuery) + ".weight");
    Tensors matrices;
    Tensors biases;
    for (const Part part : {kQuery, kKey, kValue}) {
      if (format == nullptr || format_of(name_of(part) + ".weight") != format) return "";
      matrices.push_back(whole_.weights.at(name_of(part) + ".weight"));
      if (model_.biased.contains(part))
        biases.push_back(whole_.weights.at(name_of(part) + ".bias"));
    }
    const int64_t rows = matrices[0].dim(0) + 2 * matrices[1].dim(0);
    Tensor bytes = broadcast_to(full({}, 0, DType::kUInt8), {rows, matrices[0].dim(1)});
    if (!PackedMatrix{format, matrices[0]}.is_placeholder()) {
      spill_.move_out({&(bytes = concatenate(matrices, 0))});
    }
    const std::string name = parent_of(name_of(kQuery)) + ".qkv_proj";
    std::string product = multiply(out.within(name), x, name + ".weight", bytes, format, true);
    if (biases.empty()) return product;
    for (Tensor& bias : biases) bias = cast(bias, DType::kFloat32);
    return out.node("Add", {product, constant(name + ".bias", concatenate(biases, 0))});
  }

  // Queries, keys and values; or all side by side, and two absent inputs.
  Names project(const GraphWriter& out, const std::string& x) {
    if (model_.has(kQueryKeyValue)) return {linear(kQueryKeyValue, x), "", ""};
    if (!model_.has(kQueryNorm)) {
      if (std::string all = project_together(out, x); !all.empty()) return {all, "", ""};
      return {linear(kQuery, x), linear(kKey, x), linear(kValue, x)};
    }
    const auto by_head = [&](Part part, Part norm) {
      const std::string heads = out.reshape(linear(part, x), {0, 0, -1, model_.head_width});
      return out.reshape(normalize(norm, heads), {0, 0, -1});
    };
    return {by_head(kQuery, kQueryNorm), by_head(kKey, kKeyNorm), linear(kValue, x)};
  }

  std::string cache_name(std::string pattern) const {
    return pattern.replace(pattern.find("%d"), 2, std::to_string(block_));
  }

  TensorType cache_type(const Dimension& length) const {
    return {DType::kFloat32, {{batch_, {model_.key_heads}, length, {model_.head_width}}}};
  }

  std::string attend(const std::string& x) {
    const Block& block = model_.blocks[block_];
    const GraphWriter out = top_.within(parent_of(name_of(kOutput)));
    const Names& turns = block.window > 0 && model_.window_rope ? window_turns_ : turns_;
    Names inputs = project(out, x);
    for (const char* pattern : {kPastKeys, kPastValues}) {
      add_input(inputs.emplace_back(cache_name(pattern)), cache_type({-1, "past_sequence_length"}));
    }
    inputs.insert(inputs.end(), lengths_.begin(), lengths_.end());
    inputs.insert(inputs.end(), turns.begin(), turns.end());

    const std::string attended =
        out.node("GroupQueryAttention", inputs,
                 {{"num_heads", model_.heads},
                  {"kv_num_heads", model_.key_heads},
                  {"scale", static_cast<float>(block.score_scale)},
                  {"softcap", static_cast<float>(model_.score_cap)},
                  {"local_window_size", block.window > 0 ? block.window : int64_t{-1}},
                  {"do_rotary", int64_t{!turns.empty()}}});
    out.last_node().domain = kFusedDomain;
    for (const char* pattern : {kPresentKeys, kPresentValues}) {
      add_output(out.last_node().outputs.emplace_back(cache_name(pattern)), cache_type(total_));
    }
    return linear(kOutput, attended);
  }

  std::string feed(const std::string& x) {
    const auto write = [&](const std::string& input) {
      return write_feed_forward(top_, model_, block_, input,
                                std::bind_front(&DecoderGraph::linear, this));
    };
    if (!model_.blocks[block_].has_experts) return write(x);
    const std::string mixed = write(top_.reshape(x, {-1, model_.width}));
    return top_.node("Reshape", {mixed, top_.node("Shape", {x})});
  }

  void write_logits(const std::string& x) {
    const GraphWriter out = top_.within("lm_head");
    const std::string matrix = name_of(model_.has(kHead) ? kHead : kTable) + ".weight";
    const std::string logits =
        multiply(out, x, matrix, whole_.weights.at(matrix), format_of(matrix), false);
    if (const double cap = model_.logit_cap; cap > 0) {
      out.node("Mul", {out.node("Tanh", {out.times(logits, 1 / cap)}), out.real(cap)});
    }
    out.last_node().outputs = {result_.graph.outputs.front()};
  }

  const LanguageModel& whole_;
  const Architecture& model_;
  const Dimension batch_{-1, "batch_size"};
  const Dimension sequence_{-1, "sequence_length"};
  const Dimension total_{-1, "total_sequence_length"};
  Model result_{.opset = kOpsetOfDecoders};
  NameMaker names_{Graph()};
  GraphWriter top_{result_.graph, names_, "model"};
  Spill spill_;
  int64_t block_ = 0;  // the one that is being written
  std::string stream_;
  Names lengths_;  // each row's last position, and the longest row's length
  Names turns_;
  Names window_turns_;
};

}  // namespace

// Beyond it, these kinds of RoPE would turn the cached keys anew.
int64_t decoder_context(const Architecture& model) {
  const bool changes = model.rope && (model.rope->scaling == Rope::Scaling::kLong ||
                                      model.rope->scaling == Rope::Scaling::kDynamic);
  return changes ? std::min(model.context, model.rope->trained_length) : model.context;
}

Model build_decoder(const LanguageModel& model) {
  require_fitting_heads(model.architecture);
  return DecoderGraph(model).build();
}

}  // namespace wring::language
