// Between the table and the head, a model's state is [tokens, width]. So each layer is a Gemm that
// reads its matrix as the file holds it.
#include <cmath>
#include <functional>

#include "core/base/arithmetic.h"
#include "core/files/language/architecture.h"
#include "core/files/language/attention.h"
#include "core/files/language/feed_forward.h"
#include "core/files/language/step_graph.h"
#include "core/files/onnx.h"
#include "core/graph/packed/unpack_node.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::language {
namespace {

constexpr int64_t kOpsetWithRmsNorm = 23;
constexpr const char* kLogits = "logits";

class LanguageGraph {
 public:
  // With `stepped_length`, it is a step graph.
  LanguageGraph(const LanguageModel& model, std::optional<int64_t> stepped_length,
                Products products)
      : model_(model.architecture),
        weights_(model.weights),
        packed_(model.packed),
        roundings_(model.roundings),
        stepped_length_(stepped_length),
        products_(products) {}

  Model build() && {
    result_.file_header = header_for(model_);
    result_.graph.name = model_.family;
    result_.graph.outputs = {kLogits};
    add_input(kTokenIds, {DType::kInt64, {{{-1, "batch"}, {-1, "sequence"}}}});
    result_.types[kLogits] = {DType::kFloat32,
                              {{{-1, "batch"}, {-1, "sequence"}, {model_.vocabulary}}}};
    write_positions();
    std::string state = embed();
    for (; block_ < std::ssize(model_.blocks); ++block_) state = transform(state);
    write_logits(normalize(Part::kLastNorm, state));
    infer_types(result_);
    return std::move(result_);
  }

 private:
  using enum Part;

  std::string name_of(Part part, int64_t expert = 0) const {
    return numbered(model_.names.at(part), block_, expert);
  }

  // Matrices stay in their files. Vectors are widened, so that steps find them as constants.
  std::string constant(const std::string& name) {
    const Tensor& stored = weights_.at(name);
    (result_.graph.constants[name] = stored.rank() == 1 ? cast(stored, DType::kFloat32) : stored)
        .freeze();
    return name;
  }

  // `rows` are some or all of the matrix's.
  std::string as_floats(const GraphWriter& out, const std::string& matrix,
                        const std::string& rows) {
    if (weights_.at(matrix).dtype() == DType::kFloat32) return rows;
    if (!packed_.contains(matrix)) return out.as_float(rows);
    std::string floats = out.fresh(kUnpackOp);
    result_.graph.nodes.push_back(unpack_node(rows, floats, *packed_.at(matrix)));
    return floats;
  }

  std::string float_matrix(const std::string& name) {
    return as_floats(top_.within(name), name, constant(name));
  }

  std::string unflatten(const GraphWriter& out, const std::string& x, const Shape& rest) const {
    const std::string shape =
        out.node("Concat", {batch_shape_, out.integers(rest)}, {{"axis", int64_t{0}}});
    return out.node("Reshape", {x, shape});
  }

  // With few tokens, most of a product's time would go on its matrix. So that is widened in pieces,
  // which are still in the processor's cache when they are used; and it is the left operand, of
  // which no packed copy is made.
  std::string multiply_in_pieces(const GraphWriter& out, const std::string& x,
                                 const std::string& matrix) {
    constexpr int64_t kWeightsOfPiece = int64_t{1} << 19U;
    const Tensor& stored = weights_.at(matrix);
    const int64_t columns =
        packed_.contains(matrix) ? packed_.at(matrix)->columns_in(stored.dim(1)) : stored.dim(1);
    const int64_t rows = round_up(divide_up(kWeightsOfPiece, columns), 192);
    // Flattening turns it in memory too, once for all the pieces.
    const std::string turned =
        out.reshape(out.reshape(out.transpose(x, {1, 0}), {-1}), {columns, -1});
    GraphWriter::Names pieces;
    for (int64_t first = 0; first < stored.dim(0); first += rows) {
      const Tensor piece = slice(stored, 0, first, std::min(rows, stored.dim(0) - first));
      pieces.push_back(out.node("Gemm", {as_floats(out, matrix, out.constant(piece)), turned}));
    }
    return out.transpose(out.node("Concat", pieces, {{"axis", int64_t{0}}}), {1, 0});
  }

  // `bias` may be empty.
  std::string multiply(const GraphWriter& out, const std::string& x, const std::string& matrix,
                       const std::string& bias, bool is_turned) {
    if (products_ == Products::kInPieces && !is_turned) {
      const std::string product = multiply_in_pieces(out, x, matrix);
      return bias.empty() ? product : out.node("Add", {product, constant(bias)});
    }
    GraphWriter::Names inputs{x, float_matrix(matrix)};
    if (!bias.empty()) inputs.push_back(constant(bias));
    return out.module("Gemm", inputs, {{"transB", int64_t{is_turned ? 0 : 1}}});
  }

  // `x` itself, unless the model rounds what goes by that name. Layers may share the result.
  std::string rounded(const std::string& name, const std::string& x) {
    const auto found = roundings_.find(name);
    if (found == roundings_.end()) return x;
    for (auto [each, end] = rounded_.equal_range(x); each != end; ++each) {
      if (each->second.first == found->second) return each->second.second;
    }
    std::string output = top_.within(name).fresh(kRoundActivationsOp);
    result_.graph.nodes.push_back(activation_rounding_node(x, output, found->second));
    rounded_.insert({x, {found->second, output}});
    return output;
  }

  std::string linear(Part part, const std::string& x, int64_t expert = 0) {
    const std::string name = name_of(part, expert);
    return multiply(top_.within(name), rounded(name, x), name + ".weight",
                    model_.biased.contains(part) ? name + ".bias" : "",
                    model_.stores_inputs_first && !packed_.contains(name + ".weight"));
  }

  void add_input(const std::string& name, TensorType type) {
    result_.graph.inputs.push_back(name);
    result_.types[name] = std::move(type);
  }

  // `x` itself, if the model has no such norm.
  std::string normalize(Part part, const std::string& x) {
    if (!model_.has(part)) return x;
    const std::string name = name_of(part);
    const GraphWriter out = top_.within(name);
    GraphWriter::Names inputs{x, constant(name + ".weight")};
    if (model_.norm == Norm::kRmsPlusOne) inputs[1] = out.node("Add", {inputs[1], out.real(1)});
    if (model_.biased.contains(part)) inputs.push_back(constant(name + ".bias"));
    return out.module(model_.norm == Norm::kLayer ? "LayerNormalization" : "RMSNormalization",
                      inputs, {{"epsilon", static_cast<float>(model_.epsilon)}});
  }

  std::string look_up(Part part, const std::string& rows) {
    const std::string table = constant(name_of(part) + ".weight");
    const GraphWriter out = top_.within(name_of(part));
    return as_floats(out, table, out.module("Gather", {table, rows}));
  }

  void write_positions() {
    batch_shape_ = top_.node("Shape", {kTokenIds});
    if (stepped_length_) {
      add_input(kPosition, {DType::kInt64, std::vector<Dimension>()});
      length_ = top_.integer(*stepped_length_);
      positions_ = top_.unsqueeze(kPosition, {0});
    } else {
      length_ = top_.node("Gather", {batch_shape_, top_.integer(1)});
      positions_ = top_.range(top_.integer(0), length_);
    }
    const GraphWriter out = top_.within("model.rotary_emb");
    if (model_.rope) turns_ = write_turns(out, *model_.rope, positions_, length_);
    if (model_.window_rope)
      window_turns_ = write_turns(out, *model_.window_rope, positions_, length_);
  }

  std::string embed() {
    std::string x = look_up(kTable, kTokenIds);
    if (model_.scales_table) x = top_.times(x, std::sqrt(model_.width));
    if (model_.has(kPositions)) {
      x = top_.node("Add", {x, look_up(kPositions, positions_)});
    }
    return top_.reshape(x, {-1, model_.width});
  }

  std::string transform(const std::string& state) {
    const GraphWriter out = top_.within(parent_of(name_of(kAttentionNorm)));
    const std::string attended = attend(normalize(kAttentionNorm, state));
    const std::string middle = out.node("Add", {state, normalize(kAfterAttentionNorm, attended)});
    const std::string x = normalize(kFeedNorm, middle);
    const std::string fed =
        write_feed_forward(top_, model_, block_, x, std::bind_front(&LanguageGraph::linear, this));
    return out.node("Add", {middle, normalize(kAfterFeedNorm, fed)});
  }

  std::string attend(const std::string& x) {
    const GraphWriter out = top_.within(parent_of(name_of(kOutput)));
    const int64_t width = model_.head_width;
    const int64_t keys = model_.key_heads * width;
    const GraphWriter::Names flat =
        model_.has(kQueryKeyValue)
            ? out.split(linear(kQueryKeyValue, x), {model_.heads * width, keys, keys})
            : GraphWriter::Names{linear(kQuery, x), linear(kKey, x), linear(kValue, x)};
    const auto by_head = [&](const std::string& values, int64_t sharing) {
      return unflatten(out, values, {model_.key_heads, sharing, width});
    };
    Heads heads{normalize(kQueryNorm, by_head(flat[0], model_.heads / model_.key_heads)),
                normalize(kKeyNorm, by_head(flat[1], 1)), by_head(flat[2], 1)};
    const Block& block = model_.blocks[block_];
    if (const auto& turns = block.window > 0 && window_turns_ ? window_turns_ : turns_) {
      heads.queries = write_rotation(out, heads.queries, width, *turns);
      heads.keys = write_rotation(out, heads.keys, width, *turns);
    }
    const auto [of_keys, of_values] = cache_names(model_, block_);
    heads.keys = rounded(of_keys, heads.keys);
    heads.values = rounded(of_values, heads.values);
    return linear(kOutput, stepped_length_ ? attend_to_cache(out, heads)
                                           : write_attention(out, model_, block, heads, length_,
                                                             result_.types));
  }

  std::string attend_to_cache(const GraphWriter& out, const Heads& heads) {
    const auto type_for = [&](int64_t tokens) {
      return TensorType{DType::kFloat32,
                        {{{2}, {-1, "batch"}, {model_.key_heads}, {tokens}, {model_.head_width}}}};
    };
    const std::string cache = cache_input(block_);
    add_input(cache, type_for(-1));
    const CachedAttention result =
        write_cached_attention(out, model_, model_.blocks[block_], heads, cache);
    result_.graph.outputs.push_back(result.entry);
    result_.types[result.entry] = type_for(1);
    return result.attended;
  }

  void write_logits(const std::string& x) {
    const GraphWriter out = top_.within("lm_head");
    const std::string matrix = name_of(model_.has(kHead) ? kHead : kTable) + ".weight";
    std::string logits = multiply(out, rounded("lm_head", x), matrix, "", /*is_turned=*/false);
    if (const double cap = model_.logit_cap; cap > 0) {
      logits = out.times(out.node("Tanh", {out.times(logits, 1 / cap)}), cap);
    }
    unflatten(out, logits, {model_.vocabulary});
    out.last_node().outputs = {kLogits};
  }

  const Architecture& model_;
  const NamedTensors& weights_;
  const std::map<std::string, const PackedFormat*>& packed_;
  const std::map<std::string, ActivationRounding>& roundings_;
  std::optional<int64_t> stepped_length_;
  Products products_;
  Model result_{.opset = kOpsetWithRmsNorm};
  NameMaker names_{Graph()};
  GraphWriter top_{result_.graph, names_, "model"};
  int64_t block_ = 0;  // the one that is being written
  std::multimap<std::string, std::pair<ActivationRounding, std::string>> rounded_;  // by input
  std::string batch_shape_;
  std::string length_;
  std::string positions_;
  std::optional<Turns> turns_;
  std::optional<Turns> window_turns_;
};

}  // namespace

Model build_graph(const LanguageModel& model) {
  return LanguageGraph(model, std::nullopt, Products::kWhole).build();
}

Model build_step_graph(const LanguageModel& model, int64_t length, Products products) {
  return LanguageGraph(model, length, products).build();
}

}  // namespace wring::language
