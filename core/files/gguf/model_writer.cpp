#include <algorithm>
#include <cmath>
#include <utility>

#include "core/base/log.h"
#include "core/base/mapped_file.h"
#include "core/files/file_format.h"
#include "core/files/gguf/architectures.h"
#include "core/files/gguf/gguf.h"
#include "core/files/gguf/vocabulary.h"
#include "core/files/output_file.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring::gguf {
namespace {

namespace fs = std::filesystem;
using language::Architecture;
using language::Block;
using language::Part;
using language::Rope;
using language::Weight;

// Keys hold float32.
bool is_close(double a, double b) { return std::abs(a - b) <= 1e-6 * std::abs(a); }

bool turn_alike(const std::optional<Rope>& a, const std::optional<Rope>& b) {
  if (!a || !b) return !a && !b;
  return is_close(a->amplitude, b->amplitude) &&
         std::ranges::equal(frequencies(*a), frequencies(*b), is_close) &&
         std::ranges::equal(frequencies(*a, true), frequencies(*b, true), is_close);
}

// What two models compute differently within the first's context, or null.
const char* find_difference(const Architecture& ours, const Architecture& theirs) {
  if (ours.head_width != theirs.head_width) return "`head_dim`";
  if (ours.biased != theirs.biased) return "biases";
  if (ours.has(Part::kHead) != theirs.has(Part::kHead)) return "untied head";
  if (ours.nonlinearity != theirs.nonlinearity) return "activation function";
  if (!is_close(ours.score_cap, theirs.score_cap) || !is_close(ours.logit_cap, theirs.logit_cap)) {
    return "soft caps";
  }
  for (size_t at = 0; at < ours.blocks.size(); ++at) {
    const Block& a = ours.blocks[at];
    const Block& b = theirs.blocks[at];
    const auto reach = [&](const Block& block) {
      return block.window == 0 ? ours.context : std::min(block.window, ours.context);
    };
    if (reach(a) != reach(b)) return "order of sliding and full attention";
    if (!turn_alike(ours.rope_of(a), theirs.rope_of(b))) return "RoPE scaling";
    if (!is_close(a.score_scale, b.score_scale)) return "scale of attention scores";
    if (a.has_experts != b.has_experts) return "mixture of layers with and without experts";
  }
  return ours.experts.renormalizes != theirs.experts.renormalizes ? "`norm_topk_prob`" : nullptr;
}

void require_same_arithmetic(const language::LanguageModel& model, const Hyperparameters& written) {
  NamedTensors tensors = written.tables;
  for_each_weight(model.architecture, [&](const Weight& weight) {
    tensors[tensor_name(weight)] = model.weights.at(weight.name);
  });
  const Architecture read = read_architecture(written.keys, tensors);
  if (const char* difference = find_difference(model.architecture, read)) {
    throw InputError(
        "llama.cpp's {} architecture cannot have this model's {}, so a GGUF file would compute "
        "something else; write ONNX instead",
        dialect_of(read).name, difference);
  }
}

// Where llama.cpp ignores a window, the model is itself only as far as the window reaches.
int64_t faithful_context(const Architecture& model) {
  const int64_t window = std::ranges::max(model.blocks, {}, &Block::window).window;
  const bool is_ignored = dialect_of(model).window_period == 0 && window > 0;
  return is_ignored ? std::min(window, model.context) : model.context;
}

const TensorFormat& format_holding(DType dtype) {
  return *std::ranges::find(tensor_formats(), dtype, &TensorFormat::dtype);
}

std::string_view bytes_in(const Tensor& values) {
  return {static_cast<const char*>(values.address()), static_cast<size_t>(values.byte_count())};
}

const TensorFormat& format_of_weight(const language::LanguageModel& model, const Weight& weight) {
  const auto packed = model.packed.find(weight.name);
  if (packed == model.packed.end()) {
    // ggml adds and multiplies by float32 alone.
    const bool is_float32 =
        weight.shape.size() == 1 || weight.part == Part::kRouter || weight.part == Part::kPositions;
    return format_holding(is_float32 ? DType::kFloat32 : model.weights.at(weight.name).dtype());
  }
  const auto found = std::ranges::find(tensor_formats(), packed->second, &TensorFormat::packed);
  if (found != tensor_formats().end()) return *found;
  throw InputError("'{}' is {}, which GGUF does not have; start from the float model", weight.name,
                   packed->second->name);
}

const TensorFormat& format_of_stack(const language::LanguageModel& model,
                                    const std::vector<Weight>& stack) {
  const TensorFormat* format = &format_of_weight(model, stack.front());
  for (const Weight& weight : stack) {
    const TensorFormat& own = format_of_weight(model, weight);
    if (&own == format) continue;
    if (own.packed != nullptr || format->packed != nullptr) {
      throw InputError(
          "GGUF holds a block's experts in one tensor, but '{}' is {} and '{}' is {}; make "
          "`overrides` and `exclude` match all of those experts, or none",
          stack.front().name, format->name, weight.name, own.name);
    }
    format = &format_holding(DType::kFloat32);
  }
  return *format;
}

// `stack` is one weight, or a block's experts.
OutgoingTensor plan_tensor(const language::LanguageModel& model, const std::vector<Weight>& stack) {
  const Weight& first = stack.front();
  const TensorFormat& format = format_of_stack(model, stack);
  const DType dtype = format.dtype;
  const bool adds_one = model.architecture.norm == language::Norm::kRmsPlusOne &&
                        first.shape.size() == 1 && !first.is_bias;
  const auto produce = [&model, stack, dtype, adds_one](const OutgoingTensor::Sink& sink) {
    for (const Weight& weight : stack) {
      const Tensor values = cast(model.weights.at(weight.name), dtype);
      sink(bytes_in(row_major(
          to_stored_layout(model.architecture, weight, adds_one ? values + 1.0 : values))));
    }
  };
  return {{tensor_name(first), &format, stored_shape(model.architecture, first)}, produce};
}

std::vector<OutgoingTensor> plan_tensors(const language::LanguageModel& model,
                                         const NamedTensors& tables) {
  std::vector<std::vector<Weight>> stacks;
  for_each_weight(model.architecture, [&](const Weight& weight) {
    (weight.expert == 0 ? stacks.emplace_back() : stacks.back()).push_back(weight);
  });
  std::vector<OutgoingTensor> tensors;
  tensors.reserve(stacks.size() + tables.size());
  for (const auto& stack : stacks) tensors.push_back(plan_tensor(model, stack));
  for (const auto& [name, table] : tables) {
    tensors.push_back({{name, &format_holding(table.dtype()), table.shape()},
                       [table](const OutgoingTensor::Sink& sink) { sink(bytes_in(table)); }});
  }
  return tensors;
}

// A small model's table may outweigh all its blocks, whose type is what names a file.
const TensorFormat& commonest_format(const std::vector<OutgoingTensor>& tensors) {
  std::map<const TensorFormat*, int64_t> weights;
  for (const OutgoingTensor& each : tensors) {
    if (each.name.starts_with("blk.")) weights[each.format] += element_count(each.shape);
  }
  return *std::ranges::max_element(weights, {}, [](const auto& each) {
            return each.second;
          })->first;
}

// A folder in the cache is `models--OWNER--NAME/snapshots/COMMIT`.
std::string name_of_model(const fs::path& folder) {
  const fs::path real = fs::canonical(folder);
  const std::string repository = real.parent_path().parent_path().filename();
  if (!repository.starts_with("models--")) return real.filename();
  return repository.substr(repository.rfind("--") + 2);
}

// The keys that say nothing of the model's arithmetic.
Metadata describe_source(const ModelFile& source, int64_t vocabulary) {
  if (source.format != &gguf_format()) {
    Metadata keys = describe_tokenizer(source.path, vocabulary);
    keys["general.name"] = Value::text(name_of_model(source.path));
    return keys;
  }
  Metadata keys = parse_container(MappedFile(source.path).bytes()).metadata;
  std::erase_if(keys, [](const auto& entry) {
    const std::string& key = entry.first;
    return key == "general.alignment" ||
           !(key.starts_with("general.") || key.starts_with("tokenizer."));
  });
  return keys;
}

// The tensors refer to `model`, whose context becomes that which the file gives.
std::pair<Metadata, std::vector<OutgoingTensor>> plan_file(language::LanguageModel& model,
                                                           const ModelFile& source) {
  model.architecture.context = faithful_context(model.architecture);
  Hyperparameters written = write_architecture(model.architecture);
  require_same_arithmetic(model, written);
  std::vector<OutgoingTensor> tensors = plan_tensors(model, written.tables);
  Metadata& keys = written.keys;
  keys["general.type"] = Value::text("model");
  keys["general.file_type"] = Value::count(commonest_format(tensors).file_type);
  keys["general.quantization_version"] = Value::count(2);
  keys.merge(describe_source(source, model.architecture.vocabulary));
  return {std::move(keys), std::move(tensors)};
}

}  // namespace

int64_t count_bytes(const language::LanguageModel& model, const ModelFile& source) {
  language::LanguageModel written = model;
  const auto [keys, tensors] = plan_file(written, source);
  return container_bytes(keys, tensors);
}

std::vector<FilePiece> model_pieces(language::LanguageModel model, const ModelFile& source,
                                    const fs::path& output) {
  const auto written = std::make_shared<language::LanguageModel>(std::move(model));
  const auto [keys, tensors] = plan_file(*written, source);
  std::vector<FilePiece> pieces = container_pieces(output, keys, tensors);
  for (FilePiece& piece : pieces) {
    piece.produce = [written, produce = std::move(piece.produce)](const FilePiece::Sink& sink) {
      produce(sink);
    };
  }
  return pieces;
}

void write_model(const language::LanguageModel& model, const ModelFile& source,
                 const fs::path& output, TensorBytes content) {
  language::LanguageModel written = model;
  const auto [keys, tensors] = plan_file(written, source);
  if (written.architecture.context < model.architecture.context) {
    log_warning(fmt::format(
        "llama.cpp ignores this family's sliding window, so the file gives its context as {} "
        "tokens, and not {}",
        written.architecture.context, model.architecture.context));
  }
  OutputFile file(output);
  write_container(file.stream(), keys, tensors, content);
  file.commit();
}

}  // namespace wring::gguf
