// Stands in for session.cpp, where the build has no header of ONNX Runtime.
#include "core/base/error.h"
#include "core/onnxruntime/session.h"

namespace wring {

const RuntimeLibrary& runtime_library() {
  static const RuntimeLibrary kAbsent{.obstacle = "this wring was built without ONNX Runtime"};
  return kAbsent;
}

struct RuntimeSession::Handle {};

RuntimeSession::RuntimeSession(const std::filesystem::path& /*model*/, const Options& /*options*/) {
  throw Error(runtime_library().obstacle);
}

RuntimeSession::~RuntimeSession() = default;

NamedTensors RuntimeSession::run(const NamedTensors& /*inputs*/,
                                 const std::vector<std::string>& /*wanted*/) const {
  return {};
}

std::vector<KernelCall> RuntimeSession::end_profile() { return {}; }

}  // namespace wring
