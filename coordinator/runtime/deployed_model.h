#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/runtime/account.h"
#include "core/base/error.h"
#include "core/files/model_file.h"
#include "core/onnxruntime/session.h"
#include "worker/decoder_inputs.h"
#include "worker/worker.h"

namespace wring {

bool is_onnx_file(const ModelFile& file);

// wring could not give the runtime its own copy of a model, which says nothing of the model's file.
class CopyError : public Error {
 public:
  using Error::Error;
};

// A model in ONNX Runtime, whose library must be loaded. All but engine() is for one thread, and
// throws Error if the runtime fails.
class DeployedModel {
 public:
  // `model`, which must outlive this, is what wring has made of `file`. If that is not ONNX, the
  // runtime gets a conversion.
  DeployedModel(const ModelFile& file, const Model& model);
  ~DeployedModel();
  DeployedModel(const DeployedModel&) = delete;
  DeployedModel& operator=(const DeployedModel&) = delete;

  // Loads the model, on one thread, and runs it once. Call it before the others.
  void try_on(const Batch& batch, bool lists_kernels);

  // It runs each batch on the caller's thread, and keeps the runtime's first failure.
  const Engine& engine() const { return engine_; }
  struct Failure {
    std::string message;
    Batch batch;
  };
  std::optional<Failure> failure() const;

  // Whether the same batch gives other outputs each time.
  bool draws_random_numbers(const Batch& batch) const;

  // With the cache of a first call, for a decoder whose original has none.
  NamedTensors inputs_for(const Batch& batch) const;
  // The engine's own, for one thread. For more it is a new one, and the engine is of no more use.
  std::shared_ptr<const RuntimeSession> session_with(int threads);

  const std::vector<LayerKernel>& kernels() const { return kernels_; }
  int64_t layers_fused_ahead() const { return layers_fused_ahead_; }

 private:
  const std::filesystem::path& scratch_folder();
  void load_copy_of(const Model& model);
  void load_and_run(const Batch& batch, bool lists_kernels);
  NamedTensors run(const Batch& batch) const;

  ModelFile file_;
  const Model& model_;
  std::filesystem::path scratch_;  // empty until it is needed
  std::optional<DecoderInputs> decoder_;
  int64_t layers_fused_ahead_ = 0;
  std::shared_ptr<RuntimeSession> session_;
  std::vector<LayerKernel> kernels_;
  Engine engine_;
  mutable std::mutex mutex_;
  mutable std::optional<Failure> failure_;
};

}  // namespace wring
