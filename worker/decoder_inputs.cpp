#include "worker/decoder_inputs.h"

#include <algorithm>

#include "core/data/padding_masks.h"
#include "core/files/language/graph_writer.h"
#include "core/files/onnx.h"
#include "core/graph/edit.h"
#include "core/runtime/operators/attention.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "worker/worker.h"

namespace wring {
namespace {

bool has_word_of(const std::string& name, std::initializer_list<std::string_view> wanted) {
  const std::vector<std::string> words = words_in_name(name);
  return std::ranges::find_first_of(words, wanted) != words.end();
}

// What `past_key_values.0.key` and `present.0.key` have in common, or `key_cache_0` and
// `new_key_cache_0`.
std::vector<std::string> place_in_cache(const std::string& name) {
  std::vector<std::string> words;
  for (const std::string& word : words_in_name(name)) {
    if (word == "values" && !words.empty() && words.back() == "key") {
      words.pop_back();
    } else if (!has_word_of(word, {"past", "present", "new", "next", "updated", "in", "input",
                                   "out", "output"})) {
      words.push_back(word);
    }
  }
  return words;
}

std::optional<CacheInput> as_cache(const Model& model, const InputSpec& input,
                                   const InputSpec& tokens) {
  if (!input.shape || !is_floating(input.dtype) || !has_word_of(input.name, {"past", "cache"})) {
    return std::nullopt;
  }
  const auto output = std::ranges::find_if(model.graph.outputs, [&](const std::string& name) {
    return has_word_of(name, {"present", "past", "cache"}) &&
           place_in_cache(name) == place_in_cache(input.name);
  });
  if (output == model.graph.outputs.end()) return std::nullopt;

  const std::vector<Dimension>& axes = *model.types.at(input.name).shape;
  std::vector<int64_t> dynamic;
  for (int64_t axis = 0; axis < std::ssize(axes); ++axis) {
    if (axes[axis].size < 0) dynamic.push_back(axis);
  }
  // One of them counts the rows: that with the name of the tokens' rows, or else the first.
  const Dimension& rows = model.types.at(tokens.name).shape->front();
  if (!dynamic.empty() && (rows.size < 0 || dynamic.size() > 1)) {
    const auto named = std::ranges::find_if(
        dynamic, [&](int64_t axis) { return axes[axis].symbol == rows.symbol; });
    dynamic.erase(named == dynamic.end() || rows.symbol.empty() ? dynamic.begin() : named);
  }
  // GroupQueryAttention takes the width of a head from its queries, and its files may leave it
  // open.
  const bool has_open_heads =
      dynamic == std::vector<int64_t>{2, 3} &&
      std::ranges::any_of(model.graph.nodes, [&](const Node& node) {
        return node.op == attention::kGroupedOp && std::ranges::count(node.inputs, input.name) > 0;
      });
  if (dynamic.size() > 1 && !has_open_heads) return std::nullopt;
  CacheInput cache{.name = input.name,
                   .output = *output,
                   .dtype = input.dtype,
                   .empty = *input.shape,
                   .axis = dynamic.empty() ? -1 : dynamic.front(),
                   .is_of_encoder = has_word_of(input.name, {"encoder", "cross"})};
  for (const int64_t axis : dynamic) cache.empty[axis] = 0;
  return cache;
}

// Each token's place among the real ones of its row.
Tensor positions_under(const Tensor& mask) {
  std::vector<int64_t> places = cast(mask, DType::kBool).to_vector<int64_t>();
  int64_t seen = 0;
  for (int64_t at = 0; at < std::ssize(places); ++at) {
    seen = places[at] + (at % mask.dim(1) == 0 ? 0 : seen);
    places[at] = std::max<int64_t>(seen - 1, 0);
  }
  return Tensor::of(mask.shape(), places);
}

// The mask of whichever input beside the tokens has `length` positions.
Tensor mask_of_source(const Batch& whole, const DecoderInputs& decoder, int64_t length) {
  for (const auto& [name, mask] : whole.input_masks) {
    const bool is_own = name == decoder.tokens.name ||
                        (decoder.mask && name == decoder.mask->name) ||
                        std::ranges::count(decoder.beside_tokens, name) > 0;
    if (!is_own && mask.defined() && mask.shape() == Shape{whole.rows, length}) return mask;
  }
  return {};
}

}  // namespace

std::optional<DecoderInputs> find_decoder_inputs(const Model& model) {
  const std::vector<InputSpec> inputs = input_specs(model);
  const auto named = [&](const std::string& name) -> std::optional<InputSpec> {
    const auto found = std::ranges::find_if(inputs, [&](const InputSpec& input) {
      return words_in_name(input.name) == words_in_name(name);
    });
    return found == inputs.end() ? std::nullopt : std::optional(*found);
  };
  const auto is_of_rank = [](const std::optional<InputSpec>& input, size_t rank) {
    return input && input->shape && input->shape->size() == rank;
  };
  // In a whole encoder and decoder, the plain names are the encoder's.
  const std::string side = named("decoder_input_ids") ? "decoder_" : "";
  std::optional<InputSpec> tokens;
  for (const char* name : {"input_ids", "inputs_embeds", "tokens", "input_tokens", "ids"}) {
    if (!tokens) tokens = named(side + name);
  }
  if (!is_of_rank(tokens, 2) && !is_of_rank(tokens, 3)) return std::nullopt;

  DecoderInputs decoder{.tokens = *tokens, .mask = named("decoder_attention_mask")};
  if (!decoder.mask) decoder.mask = named(side + "attention_mask");
  decoder.positions = named(side + "position_ids");
  decoder.cache_positions = named("cache_position");
  decoder.has_past = named("use_cache_branch");
  for (const char* name : {"inputs_embeds", "token_type_ids", "position_ids"}) {
    const std::optional<InputSpec> input = named(side + name);
    if (input && input->name != tokens->name) decoder.beside_tokens.push_back(input->name);
  }
  for (const InputSpec& input : inputs) {
    if (const auto cache = as_cache(model, input, *tokens)) decoder.caches.push_back(*cache);
  }
  const bool grows = std::ranges::any_of(decoder.caches, [](const CacheInput& cache) {
    return cache.axis >= 0 && !cache.is_of_encoder;
  });
  const bool can_follow = tokens->shape->at(1) <= 1 &&
                          (!decoder.mask || is_of_rank(decoder.mask, 2)) &&
                          (!decoder.positions || is_of_rank(decoder.positions, 2));
  return grows && can_follow ? std::optional(decoder) : std::nullopt;
}

void supply_first_call(Model& model, const std::vector<std::string>& given) {
  const std::optional<DecoderInputs> decoder = find_decoder_inputs(model);
  const auto is_given = [&](const std::string& name) {
    return std::ranges::count(given, name) > 0;
  };
  if (!decoder || std::ranges::any_of(decoder->caches, is_given, &CacheInput::name)) return;

  NameMaker names(model.graph);
  const language::GraphWriter out(model.graph, names, "first_call");
  const std::string sizes = out.node("Shape", {decoder->tokens.name});
  const std::string rows = out.node("Gather", {sizes, out.integers({0})});
  const std::string shape = out.node("Gather", {sizes, out.integers({0, 1})});
  const std::string places = out.range(out.integer(0), out.node("Gather", {sizes, out.integer(1)}));
  const auto supply = [&](const std::string& input, const std::string& values) {
    if (is_given(input)) return;
    out.node("Cast", {values}, {{"to", dtype_to_onnx(model.types.at(input).dtype)}});
    out.last_node().outputs = {input};
    std::erase(model.graph.inputs, input);
  };

  if (decoder->mask) supply(decoder->mask->name, out.node("Expand", {out.integer(1), shape}));
  if (decoder->positions) supply(decoder->positions->name, out.node("Expand", {places, shape}));
  if (decoder->cache_positions) supply(decoder->cache_positions->name, places);
  if (decoder->has_past) supply(decoder->has_past->name, out.integers({0}));
  for (const CacheInput& cache : decoder->caches) {
    language::GraphWriter::Names axes;
    for (const int64_t size : cache.empty) axes.push_back(size < 0 ? rows : out.integers({size}));
    supply(cache.name,
           out.node("ConstantOfShape", {out.node("Concat", axes, {{"axis", int64_t{0}}})}));
  }
  sort_nodes(model.graph);
  remove_unused(model);
}

Tensor real_tokens(const DecoderInputs& decoder, const Batch& whole) {
  const auto found = whole.input_masks.find(decoder.tokens.name);
  if (found == whole.input_masks.end() || !found->second.defined()) return {};
  const int64_t length = whole.inputs.at(decoder.tokens.name).dim(1);
  return broadcast_to(reshape(found->second, {whole.rows, -1}), {whole.rows, length});
}

Batch decoder_call(const DecoderInputs& decoder, const Batch& whole, int64_t start, int64_t count,
                   const NamedTensors& past) {
  const Tensor real = real_tokens(decoder, whole);
  const auto part = [](const Tensor& x, int64_t first, int64_t length) {
    return x.defined() && length > 0 ? row_major(slice(x, 1, first, length)) : Tensor();
  };
  Batch call = whole;
  const auto give = [&](const InputSpec& input, const Tensor& value) {
    call.inputs.try_emplace(input.name, cast(value, input.dtype));
  };

  const Shape shape{whole.rows, whole.inputs.at(decoder.tokens.name).dim(1)};
  Tensor mask = real.defined() ? real : full(shape, 1, DType::kBool);
  if (decoder.mask) {
    give(*decoder.mask, mask);
    mask = call.inputs.at(decoder.mask->name);
    if (mask.shape() != shape) {
      throw InputError(
          "'{}' has shape {}, but the tokens have {}; with no cache in the data, give the mask of "
          "the tokens alone",
          decoder.mask->name, to_string(mask.shape()), to_string(shape));
    }
    call.inputs[decoder.mask->name] = part(mask, 0, start + count);
    call.input_masks[decoder.mask->name] = part(real, 0, start + count);
  }
  if (decoder.positions) give(*decoder.positions, positions_under(mask));
  if (decoder.cache_positions) {
    give(*decoder.cache_positions, row_major(slice(iota(start + count), 0, start, count)));
  }
  if (decoder.has_past) {
    const Shape flag(decoder.has_past->shape.value_or(Shape{1}).size(), 1);
    give(*decoder.has_past, full(flag, past.empty() ? 0 : 1, DType::kBool));
  }

  std::vector<std::string> new_ones = decoder.beside_tokens;
  new_ones.push_back(decoder.tokens.name);
  for (const std::string& name : new_ones) {
    call.inputs[name] = part(call.inputs.at(name), start, count);
    call.input_masks[name] = part(real, start, count);
  }
  if (real.defined()) call.mask = part(real, start, count);

  for (const CacheInput& cache : decoder.caches) {
    Shape empty = cache.empty;
    std::ranges::replace(empty, -1, whole.rows);
    const Tensor& value = call.inputs[cache.name] =
        past.empty() ? full(empty, 0, cache.dtype) : past.at(cache.name);
    if (cache.axis < 1 || empty.front() != whole.rows) continue;
    call.input_masks[cache.name] = cache.is_of_encoder
                                       ? mask_of_source(whole, decoder, value.dim(cache.axis))
                                       : part(real, 0, start);
  }
  return call;
}

}  // namespace wring
