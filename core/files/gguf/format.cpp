#include "core/base/context.h"
#include "core/base/mapped_file.h"
#include "core/files/file_format.h"
#include "core/files/gguf/architectures.h"
#include "core/files/gguf/gguf.h"
#include "core/files/huggingface/json.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"

namespace wring::gguf {
namespace {

// With storage of its own, since the executor sizes and packs weights by their storage.
Tensor one_of_stack(const Tensor& stack, const language::Weight& weight) {
  return Tensor::borrow(stack.storage(), slice(stack, 0, weight.expert, 1).address(), weight.shape,
                        stack.dtype());
}

void refuse_shard(const Metadata& keys) {
  const auto shards = keys.find("split.count");
  if (shards == keys.end() || shards->second.as_number().value_or(0) <= 1) return;
  throw InputError(
      "this is one of a model's several files; join them with llama-gguf-split --merge");
}

}  // namespace

language::LanguageModel parse_model(std::string_view file,
                                    const std::shared_ptr<const void>& owner) {
  huggingface::refuse_lfs_pointer(file);
  const Container container = parse_container(file);
  refuse_shard(container.metadata);
  NamedTensors stored;
  for (const IncomingTensor& each : container.tensors) {
    stored[each.name] = Tensor::borrow(owner, each.bytes.data(), each.shape, each.format->dtype);
  }
  language::LanguageModel model{read_architecture(container.metadata, stored)};
  NamedTensors unused = stored;
  Spill spill;
  for_each_weight(model.architecture, [&](const language::Weight& weight) {
    const std::string name = tensor_name(weight);
    const Shape shape = stored_shape(model.architecture, weight);
    const auto found = stored.find(name);
    if (found == stored.end() || found->second.shape() != shape) {
      throw InputError("its keys call for a tensor '{}' of shape {}; convert the model again", name,
                       to_string(shape));
    }
    unused.erase(name);
    const Tensor own =
        is_of_expert(weight.part) ? one_of_stack(found->second, weight) : found->second;
    Tensor& values = model.weights[weight.name] =
        from_stored_layout(model.architecture, weight, own);
    if (values.address() != own.address()) spill.move_out({&values});
  });
  if (unused.empty()) return model;
  throw InputError("wring has no place for tensor '{}'; start from the model's Hugging Face folder",
                   unused.begin()->first);
}

}  // namespace wring::gguf

namespace wring {
namespace {

bool is_named_as_gguf(const FileFormat::Path& file) { return file.extension() == ".gguf"; }

std::optional<ModelFile> locate_gguf(const FileFormat::Path& path, const FileFormat::Path& params) {
  if (!is_named_as_gguf(path)) return std::nullopt;
  if (params.empty()) return ModelFile{&gguf_format(), path};
  throw InputError("{}: a GGUF file holds its own weights; leave `params` out", path.string());
}

Model load_gguf(const ModelFile& file, InputSizes /*sizes*/) {
  const auto mapped = std::make_shared<const MappedFile>(file.path);
  Model model;
  in_context(file.path.string(),
             [&] { model = build_graph(gguf::parse_model(mapped->bytes(), mapped)); });
  return model;
}

}  // namespace

const FileFormat& gguf_format() {
  static const FileFormat kFormat{
      .name = "gguf",
      .title = "GGUF",
      .locate = locate_gguf,
      .is_model_in_folder = is_named_as_gguf,
      .load = load_gguf,
      .files = [](const ModelFile& file) { return std::vector{file.path}; },
      .usual_file = "model.gguf",
      .usual_target = "onnxruntime"};
  return kFormat;
}

}  // namespace wring
