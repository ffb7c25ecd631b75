// Convolutions through cuDNN's graph interface. The engine is the first that its heuristics offer
// and that is exact enough; timing the engines would let two ranks choose differently.
#include <cudnn.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "core/base/error.h"
#include "core/tensor/counters.h"
#include "core/tensor/cuda/nvidia/libraries.h"
#include "core/tensor/cuda/nvidia/runtime.h"

namespace wring::cuda {
namespace {

constexpr size_t kMostPlans = 4096;
constexpr int64_t kMostWorkspaceBytes = int64_t{4} << 30;
constexpr std::array<int64_t, 3> kTensorIds = {'x', 'w', 'y'};

struct Api {
  SharedLibrary library{"cudnn", CUDNN_MAJOR};
  WRING_IMPORT(cudnnBackendCreateDescriptor);
  WRING_IMPORT(cudnnBackendDestroyDescriptor);
  WRING_IMPORT(cudnnBackendExecute);
  WRING_IMPORT(cudnnBackendFinalize);
  WRING_IMPORT(cudnnBackendGetAttribute);
  WRING_IMPORT(cudnnBackendSetAttribute);
  WRING_IMPORT(cudnnCreate);
  WRING_IMPORT(cudnnGetErrorString);
  WRING_IMPORT(cudnnGetVersion);
  WRING_IMPORT(cudnnSetStream);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) {
    throw Error("cuDNN failed: {}", api().cudnnGetErrorString(status));
  }
}

// Copies share one descriptor, which keeps alive those that were set in it.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t created = nullptr;
    check(api().cudnnBackendCreateDescriptor(type, &created));
    handle_.reset(created, api().cudnnBackendDestroyDescriptor);
  }

  cudnnBackendDescriptor_t get() const { return handle_.get(); }

  Descriptor& set(Name name, Type type, int64_t count, const void* values) {
    check(api().cudnnBackendSetAttribute(get(), name, type, count, values));
    return *this;
  }
  template <typename Value>
  Descriptor& set(Name name, Type type, Value value) {
    return set(name, type, 1, static_cast<const void*>(&value));
  }
  Descriptor& set(Name name, const Shape& values) {
    return set(name, CUDNN_TYPE_INT64, std::ssize(values), values.data());
  }
  Descriptor& set(Name name, const Descriptor& part) {
    parts_.push_back(part);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.get());
  }

  bool try_finalize() const { return api().cudnnBackendFinalize(get()) == CUDNN_STATUS_SUCCESS; }
  Descriptor finalized() const {
    check(api().cudnnBackendFinalize(get()));
    return *this;
  }

  // Returns how many values there are.
  int64_t read(Name name, Type type, int64_t room, void* values) const {
    int64_t count = 0;
    check(api().cudnnBackendGetAttribute(get(), name, type, room, &count, values));
    return count;
  }

  std::vector<Descriptor> read_parts(Name name, cudnnBackendDescriptorType_t type,
                                     int64_t most) const {
    std::vector<Descriptor> parts;
    std::vector<cudnnBackendDescriptor_t> handles(most);
    for (cudnnBackendDescriptor_t& handle : handles) handle = parts.emplace_back(type).get();
    const int64_t count =
        read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, static_cast<void*>(handles.data()));
    parts.erase(parts.begin() + std::min(count, most), parts.end());
    for (Descriptor& part : parts) part.parts_.push_back(*this);
    return parts;
  }

 private:
  std::shared_ptr<void> handle_;
  std::vector<Descriptor> parts_;
};

int64_t alignment_of(const Tensor& x) {
  const auto size = static_cast<int64_t>(size_of(x.dtype()));
  return x.offset() * size % 16 == 0 ? 16 : size;
}

Descriptor describe_tensor(const Tensor& x, int64_t id) {
  // The tensor's own strides are arbitrary along axes of size 1, and cuDNN reads the layout in
  // them.
  Shape strides(x.shape().size(), 1);
  int64_t stride = x.dim(1);
  for (int64_t axis = x.rank() - 1; axis >= 2; stride *= x.dim(axis--)) strides[axis] = stride;
  strides[0] = stride;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           x.dtype() == DType::kBFloat16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, x.shape())
      .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, alignment_of(x))
      .finalized();
}

Descriptor describe_window(const Convolution& call) {
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, call.x.rank() - 2)
      .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, call.pads)
      .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, call.pads)
      .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, call.dilations)
      .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, call.strides)
      .finalized();
}

// What cuDNN calls an operation and its parts.
struct OperationNames {
  cudnnBackendDescriptorType_t type;
  Descriptor::Name x, weight, y, window, alpha, beta;
};

// In the order of Convolution::Result.
constexpr std::array<OperationNames, 3> kOperations = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
}};

Descriptor describe_operation(const Convolution& call) {
  const OperationNames& names = kOperations[static_cast<size_t>(call.result)];
  return Descriptor(names.type)
      .set(names.x, describe_tensor(call.x, kTensorIds[0]))
      .set(names.weight, describe_tensor(call.weight, kTensorIds[1]))
      .set(names.y, describe_tensor(call.y, kTensorIds[2]))
      .set(names.window, describe_window(call))
      .set(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
      .set(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
      .finalized();
}

// Engine configurations, the most promising first.
std::vector<Descriptor> candidates(const Descriptor& graph, cudnnBackendHeurMode_t mode) {
  Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
      .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
  if (!heuristics.try_finalize()) return {};
  const int64_t count =
      heuristics.read(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr);
  return heuristics.read_parts(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                               count);
}

// Transforms are refused because they turn exact zeros into noise, which histograms would count.
bool is_exact_enough(const Descriptor& configuration, bool may_use_tensor_cores) {
  const Descriptor engine =
      configuration.read_parts(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
          .at(0);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  notes.resize(engine.read(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                           std::ssize(notes), notes.data()));
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC || note == CUDNN_NUMERICAL_NOTE_FFT ||
           note == CUDNN_NUMERICAL_NOTE_WINOGRAD ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && !may_use_tensor_cores);
  });
}

class Convolver {
 public:
  Convolver(cudaStream_t stream, bool tf32) : tf32_(tf32) {
    check(api().cudnnCreate(&handle_));
    check(api().cudnnSetStream(handle_, stream));
  }

  void convolve(const Convolution& call) {
    const std::scoped_lock lock(mutex_);
    const Plan& plan = find_plan(call);
    const Tensor workspace = Tensor::empty({plan.workspace_bytes}, DType::kUInt8, call.x.device());
    const std::array addresses = {call.x.address(), call.weight.address(), call.y.address()};
    const Descriptor arguments =
        Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, 3, kTensorIds.data())
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, 3,
                 static_cast<const void*>(addresses.data()))
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace.address())
            .finalized();
    check(api().cudnnBackendExecute(handle_, plan.descriptor.get(), arguments.get()));
  }

 private:
  struct Plan {
    Descriptor descriptor;
    int64_t workspace_bytes;
  };

  const Plan& find_plan(const Convolution& call) {
    Shape key = {static_cast<int64_t>(call.result), static_cast<int64_t>(call.x.dtype()),
                 alignment_of(call.x), alignment_of(call.weight), alignment_of(call.y)};
    for (const Shape* part :
         {&call.x.shape(), &call.weight.shape(), &call.strides, &call.dilations, &call.pads}) {
      key.insert(key.end(), part->begin(), part->end());
    }
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() == kMostPlans) plans_.clear();
    ++layer_counters.plans;
    return plans_.emplace(std::move(key), make_plan(call)).first->second;
  }

  Plan make_plan(const Convolution& call) const {
    const Descriptor graph = Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                                 .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, describe_operation(call))
                                 .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle_)
                                 .finalized();
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      for (const Descriptor& configuration : candidates(graph, mode)) {
        if (std::optional<Plan> plan = try_plan(configuration, call.x.dtype()))
          return *std::move(plan);
      }
    }
    throw Error(
        "cuDNN has no deterministic way to convolve {} by {} with strides {} and dilations {}; use "
        "a smaller batch_size, or the CPU",
        call.x.shape(), call.weight.shape(), call.strides, call.dilations);
  }

  std::optional<Plan> try_plan(const Descriptor& configuration, DType operands) const {
    if (!is_exact_enough(configuration, tf32_ || operands == DType::kBFloat16)) return std::nullopt;
    Plan plan{Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR), 0};
    plan.descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle_)
        .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
    if (!plan.descriptor.try_finalize()) return std::nullopt;
    plan.descriptor.read(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                         &plan.workspace_bytes);
    return plan.workspace_bytes <= kMostWorkspaceBytes ? std::optional(plan) : std::nullopt;
  }

  bool tf32_;
  cudnnHandle_t handle_ = nullptr;
  std::mutex mutex_;
  std::map<Shape, Plan> plans_;
};

}  // namespace

Library<Convolution> open_cudnn(cudaStream_t stream, bool tf32) {
  const auto convolver = std::make_shared<Convolver>(stream, tf32);
  const size_t version = api().cudnnGetVersion();
  return {[convolver](const Convolution& call) { convolver->convolve(call); },
          fmt::format("cuDNN {}.{}.{}", version / 10000, version / 100 % 100, version % 100)};
}

}  // namespace wring::cuda
