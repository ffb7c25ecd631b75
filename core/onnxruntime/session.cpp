#include "core/onnxruntime/session.h"

#include <dlfcn.h>
#include <onnxruntime_c_api.h>

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// Release 1.17 has every function that is called here.
constexpr uint32_t kOldestApi = 17;
constexpr const char* kLibraryVariable = "WRING_ONNXRUNTIME";

// It is never unloaded, since a job may end while its threads still compute.
struct LoadedLibrary : RuntimeLibrary {
  const OrtApi* api = nullptr;
  OrtEnv* environment = nullptr;
  OrtAllocator* allocator = nullptr;
  OrtMemoryInfo* host_memory = nullptr;

  void check(OrtStatus* status) const {
    if (status == nullptr) return;
    const std::string message = api->GetErrorMessage(status);
    api->ReleaseStatus(status);
    throw Error(message.substr(0, message.find('\n')));
  }

  void open(const std::string& file) {
    void* handle = dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL);
    void* entry = handle != nullptr ? dlsym(handle, "OrtGetApiBase") : nullptr;
    if (entry == nullptr) throw Error(dlerror());
    const OrtApiBase* base = reinterpret_cast<decltype(&OrtGetApiBase)>(entry)();
    api = base->GetApi(kOldestApi);
    if (api == nullptr) throw Error("release {} is too old", base->GetVersionString());
    check(api->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "wring", &environment));
    check(api->DisableTelemetryEvents(environment));
    check(api->GetAllocatorWithDefaultOptions(&allocator));
    check(api->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host_memory));
    version = base->GetVersionString();
  }

  // Of a name that the runtime has allocated.
  std::string take(char* text) const {
    std::string copy = text;
    check(api->AllocatorFree(allocator, text));
    return copy;
  }
};

LoadedLibrary load_library() {
  const char* variable = std::getenv(kLibraryVariable);
  const std::string named = variable != nullptr ? variable : "";
  LoadedLibrary library{{.is_users = !named.empty()}};
  if (named == "none") {
    library.obstacle = fmt::format("{} is none", kLibraryVariable);
    return library;
  }
  try {
    library.open(named.empty() ? "libonnxruntime.so.1" : named);
  } catch (const Error& error) {
    library.obstacle = fmt::format("ONNX Runtime's library cannot be loaded ({})", error.what());
  }
  return library;
}

const LoadedLibrary& ort() {
  static const LoadedLibrary kLibrary = load_library();
  return kLibrary;
}

template <typename Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

// `tensor` is row-major, and must outlive the result.
Owned<OrtValue> lend(const Tensor& tensor) {
  if (is_four_bits(tensor.dtype())) throw Error("an input has {} values", name_of(tensor.dtype()));
  OrtValue* value = nullptr;
  ort().check(ort().api->CreateTensorWithDataAsOrtValue(
      ort().host_memory, tensor.address(), tensor.byte_count(), tensor.shape().data(),
      tensor.rank(), static_cast<ONNXTensorElementDataType>(dtype_to_onnx(tensor.dtype())),
      &value));
  return {value, ort().api->ReleaseValue};
}

Tensor adopt_output(const std::shared_ptr<OrtValue>& value) {
  const OrtApi& api = *ort().api;
  OrtTensorTypeAndShapeInfo* form = nullptr;
  ort().check(api.GetTensorTypeAndShape(value.get(), &form));
  const Owned<OrtTensorTypeAndShapeInfo> owner(form, api.ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type{};
  size_t rank = 0;
  ort().check(api.GetTensorElementType(form, &type));
  ort().check(api.GetDimensionsCount(form, &rank));
  Shape shape(rank);
  ort().check(api.GetDimensions(form, shape.data(), rank));
  const DType dtype = dtype_from_onnx(type);
  if (is_four_bits(dtype)) throw Error("an output has {} values", name_of(dtype));
  if (element_count(shape) == 0) return Tensor::empty(shape, dtype);
  void* data = nullptr;
  ort().check(api.GetTensorMutableData(value.get(), &data));
  return Tensor::borrow(value, data, shape, dtype);
}

std::vector<const char*> as_pointers(const std::vector<std::string>& names) {
  std::vector<const char*> pointers;
  pointers.reserve(names.size());
  for (const std::string& name : names) pointers.push_back(name.c_str());
  return pointers;
}

// Older releases write the names of nodes into their profile as they are.
std::string with_escaped_names(std::string_view profile) {
  constexpr std::string_view kBefore = R"(,"name" :")";
  constexpr std::string_view kAfter = R"(","args" : {)";
  std::string text;
  while (true) {
    const size_t before = profile.find(kBefore);
    const size_t end = profile.find(kAfter, before);
    if (end == std::string_view::npos) return text.append(profile);
    const size_t start = before + kBefore.size();
    const nlohmann::json name = profile.substr(start, end - start);
    text.append(profile.substr(0, start - 1));
    text += name.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
    profile.remove_prefix(end + 1);
  }
}

}  // namespace

const RuntimeLibrary& runtime_library() { return ort(); }

struct RuntimeSession::Handle {
  Owned<OrtSession> session;
};

RuntimeSession::RuntimeSession(const std::filesystem::path& model, const Options& options) {
  const OrtApi& api = *ort().api;
  OrtSessionOptions* settings = nullptr;
  ort().check(api.CreateSessionOptions(&settings));
  const Owned<OrtSessionOptions> owner(settings, api.ReleaseSessionOptions);
  ort().check(api.SetIntraOpNumThreads(settings, options.threads));
  if (!options.profile_folder.empty()) {
    ort().check(api.EnableProfiling(settings, (options.profile_folder / "profile").c_str()));
  }
  OrtSession* session = nullptr;
  ort().check(api.CreateSession(ort().environment, model.c_str(), settings, &session));
  handle_ = std::make_unique<Handle>(Owned<OrtSession>(session, api.ReleaseSession));

  const auto list = [&](auto get_count, auto get_name) {
    size_t count = 0;
    ort().check(get_count(session, &count));
    std::vector<std::string> names;
    for (size_t index = 0; index < count; ++index) {
      char* name = nullptr;
      ort().check(get_name(session, index, ort().allocator, &name));
      names.push_back(ort().take(name));
    }
    return names;
  };
  inputs_ = list(api.SessionGetInputCount, api.SessionGetInputName);
  outputs_ = list(api.SessionGetOutputCount, api.SessionGetOutputName);
}

RuntimeSession::~RuntimeSession() = default;

NamedTensors RuntimeSession::run(const NamedTensors& inputs,
                                 const std::vector<std::string>& wanted) const {
  Tensors held;
  std::vector<Owned<OrtValue>> owners;
  std::vector<const OrtValue*> given;
  for (const std::string& name : inputs_) {
    if (!inputs.contains(name)) throw Error("the data has no input '{}'", name);
    given.push_back(owners.emplace_back(lend(held.emplace_back(row_major(inputs.at(name))))).get());
  }
  std::vector<OrtValue*> made(wanted.size());
  ort().check(ort().api->Run(handle_->session.get(), nullptr, as_pointers(inputs_).data(),
                             given.data(), given.size(), as_pointers(wanted).data(), made.size(),
                             made.data()));
  std::vector<std::shared_ptr<OrtValue>> values;
  values.reserve(made.size());
  for (OrtValue* value : made) values.emplace_back(value, ort().api->ReleaseValue);

  NamedTensors outputs;
  for (size_t at = 0; at < wanted.size(); ++at) {
    // An input that is also an output comes back in the memory that was lent.
    outputs[wanted[at]] = std::ranges::count(inputs_, wanted[at]) > 0 ? inputs.at(wanted[at])
                                                                      : adopt_output(values[at]);
  }
  return outputs;
}

std::vector<KernelCall> RuntimeSession::end_profile() {
  constexpr std::string_view kSuffix = "_kernel_time";
  char* file = nullptr;
  ort().check(ort().api->SessionEndProfiling(handle_->session.get(), ort().allocator, &file));
  std::ostringstream record;
  record << std::ifstream(ort().take(file)).rdbuf();
  auto events = nlohmann::json::parse(record.view(), nullptr, /*allow_exceptions=*/false);
  if (events.is_discarded()) {
    events = nlohmann::json::parse(with_escaped_names(record.view()), nullptr, false);
  }
  std::vector<KernelCall> calls;
  if (!events.is_array()) return calls;
  std::set<std::string> seen;
  for (const nlohmann::json& event : events) {
    const std::string name = event.is_object() ? event.value("name", "") : "";
    if (!name.ends_with(kSuffix) || !seen.insert(name).second) continue;
    calls.push_back({name.substr(0, name.size() - kSuffix.size()),
                     event.value("/args/op_name"_json_pointer, "")});
  }
  return calls;
}

}  // namespace wring
