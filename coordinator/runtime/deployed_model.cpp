#include "coordinator/runtime/deployed_model.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "coordinator/runtime/layer_kernels.h"
#include "coordinator/runtime/newer_fusions.h"
#include "core/base/error.h"
#include "core/base/log.h"
#include "core/files/file_format.h"
#include "core/files/onnx.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

bool may_draw_random_numbers(const Model& model) {
  bool may = false;
  for_each_node(model.graph, [&](const Node& node) {
    may = may || node.op.starts_with("Random") || node.op == "Bernoulli" ||
          node.op == "Multinomial" || (node.op == "Dropout" && !node.input(2).empty());
  });
  return may;
}

bool have_same_bytes(const Tensor& one, const Tensor& other) {
  return one.shape() == other.shape() &&
         (one.size() == 0 ||
          std::memcmp(row_major(one).address(), row_major(other).address(), one.byte_count()) == 0);
}

}  // namespace

bool is_onnx_file(const ModelFile& file) {
  return file.format == &onnx_format() || file.format == &decoder_format();
}

DeployedModel::DeployedModel(const ModelFile& file, const Model& model)
    : file_(file),
      model_(model),
      engine_{"ONNX Runtime " + runtime_library().version,
              [this](const Batch& batch) { return run(batch); }} {}

DeployedModel::~DeployedModel() {
  session_.reset();
  if (std::error_code ignored; !scratch_.empty()) std::filesystem::remove_all(scratch_, ignored);
}

const std::filesystem::path& DeployedModel::scratch_folder() {
  if (!scratch_.empty()) return scratch_;
  std::error_code cause;
  std::string name = std::filesystem::temp_directory_path(cause) / "wring-XXXXXX";
  if (cause || mkdtemp(name.data()) == nullptr)
    throw Error("the temporary folder is not writable; set TMPDIR");
  return scratch_ = name;
}

void DeployedModel::load_copy_of(const Model& model) {
  try {
    file_ = {&onnx_format(), scratch_folder() / "model.onnx"};
    save_onnx(model, file_.path);
  } catch (const Error& error) {
    throw CopyError(error.what());
  }
}

void DeployedModel::try_on(const Batch& batch, bool lists_kernels) {
  const ModelFile written = file_;
  if (!is_onnx_file(file_)) {
    load_copy_of(model_);
  } else if (Model fused = model_;
             !runtime_library().is_users && fuse_as_newer_releases(fused) > 0) {
    fused = load_model(file_);  // with the inputs and outputs that it was written with
    layers_fused_ahead_ = fuse_as_newer_releases(fused);
    load_copy_of(fused);
  }
  try {
    load_and_run(batch, lists_kernels);
  } catch (const Error&) {  // the fusion must not be held against the file
    if (std::exchange(layers_fused_ahead_, 0) == 0) throw;
    file_ = written;
    load_and_run(batch, lists_kernels);
  }
}

void DeployedModel::load_and_run(const Batch& batch, bool lists_kernels) {
  RuntimeSession::Options options;
  try {
    if (lists_kernels) options.profile_folder = scratch_folder();
  } catch (const Error& error) {  // which must not decide where the metrics come from
    log_debug(fmt::format("the runtime's kernels are not listed: {}", error.what()));
  }
  session_ = std::make_shared<RuntimeSession>(file_.path, options);
  if (session_->inputs().size() > model_.graph.inputs.size()) {
    decoder_ = find_decoder_inputs(load_model(file_));
  }
  session_->run(inputs_for(batch), session_->outputs());
  if (!options.profile_folder.empty())
    kernels_ = find_layer_kernels(session_->end_profile(), model_);
}

NamedTensors DeployedModel::inputs_for(const Batch& batch) const {
  if (!decoder_) return batch.inputs;
  return decoder_call(*decoder_, batch, 0, batch.inputs.at(decoder_->tokens.name).dim(1)).inputs;
}

NamedTensors DeployedModel::run(const Batch& batch) const {
  try {
    return session_->run(inputs_for(batch), model_.graph.outputs);
  } catch (const Error& error) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = Failure{error.what(), batch};
    throw;
  }
}

std::optional<DeployedModel::Failure> DeployedModel::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

bool DeployedModel::draws_random_numbers(const Batch& batch) const {
  if (!may_draw_random_numbers(model_)) return false;
  const NamedTensors first = run(batch);
  return std::ranges::any_of(run(batch), [&](const auto& output) {
    return !have_same_bytes(output.second, first.at(output.first));
  });
}

std::shared_ptr<const RuntimeSession> DeployedModel::session_with(int threads) {
  if (threads == 1) return session_;
  session_.reset();
  return std::make_shared<RuntimeSession>(file_.path, RuntimeSession::Options{threads});
}

}  // namespace wring
