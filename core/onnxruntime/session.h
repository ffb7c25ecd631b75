#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "core/tensor/tensor.h"

// ONNX Runtime's C library, which is loaded at its first use, and which wring can do without.
namespace wring {

struct RuntimeLibrary {
  std::string version;    // empty if it is not loaded
  std::string obstacle;   // why it is not
  bool is_users = false;  // WRING_ONNXRUNTIME names it
};

// The file that WRING_ONNXRUNTIME names, or else the one among wring's own libraries.
const RuntimeLibrary& runtime_library();

// A node of the graph as the runtime has optimized it.
struct KernelCall {
  std::string node;
  std::string op;
};

// A model in the runtime, on the CPU, with default options but for its threads. Threads may run it
// at once. Every failure of the runtime throws Error, with the runtime's message.
class RuntimeSession {
 public:
  struct Options {
    int threads = 1;                       // with one, a run stays on the caller's
    std::filesystem::path profile_folder;  // for end_profile()
  };

  // The library must be loaded.
  RuntimeSession(const std::filesystem::path& model, const Options& options);
  ~RuntimeSession();
  RuntimeSession(const RuntimeSession&) = delete;
  RuntimeSession& operator=(const RuntimeSession&) = delete;

  const std::vector<std::string>& inputs() const { return inputs_; }
  const std::vector<std::string>& outputs() const { return outputs_; }

  // Host tensors in, and the `wanted` outputs out. Inputs that the model lacks are ignored.
  NamedTensors run(const NamedTensors& inputs, const std::vector<std::string>& wanted) const;

  // The nodes that have run so far, each once and in order; empty if the runtime's record cannot be
  // read. Call it once, if the options have a `profile_folder`.
  std::vector<KernelCall> end_profile();

 private:
  struct Handle;
  std::unique_ptr<Handle> handle_;
  std::vector<std::string> inputs_;
  std::vector<std::string> outputs_;
};

}  // namespace wring
