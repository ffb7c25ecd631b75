#include "core/base/context.h"
#include "core/base/mapped_file.h"
#include "core/files/file_format.h"
#include "core/files/gguf/architectures.h"
#include "core/files/gguf/gguf.h"
#include "core/files/gguf/vocabulary.h"
#include "core/files/huggingface/json.h"
#include "core/graph/pieces.h"
#include "core/graph/spill.h"
#include "core/tensor/layout.h"

namespace wring::gguf {
namespace {

// A packed matrix stays as rows of bytes. llama.cpp's own tools pack no vector, but others may.
Tensor view_of(const IncomingTensor& tensor, const std::shared_ptr<const void>& owner) {
  const PackedFormat* packed = tensor.format->packed;
  Shape shape = tensor.shape;
  if (packed != nullptr) shape.back() = packed->row_bytes(shape.back());
  const Tensor view = Tensor::borrow(owner, tensor.bytes.data(), shape, tensor.format->dtype);
  return packed != nullptr && shape.size() == 1 ? packed->decode(view) : view;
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
  std::map<std::string, const IncomingTensor*> records;
  for (const IncomingTensor& each : container.tensors) {
    stored[each.name] = view_of(each, owner);
    records[each.name] = &each;
  }
  language::LanguageModel model{read_architecture(container.metadata, stored)};
  NamedTensors unused = stored;
  Spill spill;
  for_each_weight(model.architecture, [&](const language::Weight& weight) {
    const std::string name = tensor_name(weight);
    const Shape shape = stored_shape(model.architecture, weight);
    const auto found = stored.find(name);
    if (found == stored.end() || records.at(name)->shape != shape) {
      throw InputError("its keys call for a tensor '{}' of shape {}; convert the model again", name,
                       to_string(shape));
    }
    unused.erase(name);
    if (const PackedFormat* packed = records.at(name)->format->packed; packed && shape.size() > 1) {
      model.packed[weight.name] = packed;
    }
    const Tensor own = is_of_expert(weight.part)
                           ? with_own_storage(squeeze(slice(found->second, 0, weight.expert, 1), 0))
                           : found->second;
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

language::LanguageModel read_gguf(const ModelFile& file) {
  const auto mapped = std::make_shared<const MappedFile>(file.path);
  language::LanguageModel model;
  in_context(file.path.string(), [&] { model = gguf::parse_model(mapped->bytes(), mapped); });
  return model;
}

std::string read_gguf_tokenizer(const ModelFile& file) {
  return gguf::tokenizer_json(gguf::parse_container(MappedFile(file.path).bytes()).metadata);
}

int64_t count_gguf_bytes(const Model& model, const WriteOptions& options) {
  return gguf::count_bytes(language::read_graph(model), options.source);
}

void require_gguf_form(const Model& model, const WriteOptions& options) {
  count_gguf_bytes(model, options);
}

std::vector<FileFormat::Path> save_gguf(const Model& model, const ModelFile& file,
                                        const WriteOptions& options) {
  gguf::write_model(language::read_graph(model), options.source, file.path, options.tensors);
  return {file.path};
}

std::vector<FilePiece> gguf_pieces(const Model& model, const ModelFile& file,
                                   const WriteOptions& options) {
  return gguf::model_pieces(language::read_graph(model), options.source, file.path);
}

}  // namespace

const FileFormat& gguf_format() {
  static const FileFormat kFormat{
      .name = "gguf",
      .title = "GGUF",
      .locate = locate_gguf,
      .is_model_in_folder = is_named_as_gguf,
      .load = [](const ModelFile& file,
                 InputSizes /*sizes*/) { return build_graph(read_gguf(file)); },
      .files = [](const ModelFile& file) { return std::vector{file.path}; },
      .read_language_model = read_gguf,
      .read_tokenizer = read_gguf_tokenizer,
      .usual_file = "model.gguf",
      .usual_target = "llama.cpp",
      .require_form = require_gguf_form,
      .save = save_gguf,
      .pieces = gguf_pieces,
      .count_bytes = count_gguf_bytes};
  return kFormat;
}

}  // namespace wring
