#include "core/tensor/cpu/plan.h"

#include <fmt/ranges.h>

#include <list>
#include <mutex>
#include <unordered_map>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/tensor/counters.h"
#include "core/tensor/cpu/processor.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/device.h"
#include "core/tensor/idle_memory.h"
#include "core/tensor/layout.h"
#include "core/tensor/storage.h"

namespace wring {
namespace cpu {
namespace {

class PlanCache {
 public:
  std::shared_ptr<const Plan> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    recent_first_.splice(recent_first_.begin(), recent_first_, found->second);
    return found->second->second;
  }

  void insert(const std::string& key, const std::shared_ptr<const Plan>& plan) {
    const std::scoped_lock lock(mutex_);
    if (index_.contains(key)) return;
    recent_first_.emplace_front(key, plan);
    index_.emplace(key, recent_first_.begin());
    if (index_.size() > kCapacity) {
      index_.erase(recent_first_.back().first);
      recent_first_.pop_back();
    }
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    index_.clear();
    recent_first_.clear();
    const int capacity = dnnl::get_primitive_cache_capacity();
    dnnl::set_primitive_cache_capacity(0);
    dnnl::set_primitive_cache_capacity(capacity);
  }

 private:
  // That of oneDNN's own cache, which keeps the same generated code alive.
  static constexpr size_t kCapacity = 1024;
  using Entries = std::list<std::pair<std::string, std::shared_ptr<const Plan>>>;

  std::mutex mutex_;
  Entries recent_first_;
  std::unordered_map<std::string, Entries::iterator> index_;
};

PlanCache& plan_cache() {
  static PlanCache cache;
  return cache;
}

dnnl::stream& stream() {
  thread_local dnnl::stream stream(engine());
  return stream;
}

Tensor buffer_for(const dnnl::memory::desc& layout) {
  return Tensor::empty({static_cast<int64_t>(layout.get_size())}, DType::kUInt8);
}

void copy(dnnl::memory source, dnnl::memory destination) {
  dnnl::reorder(source, destination).execute(stream(), source, destination);
  stream().wait();
}

// Transposed weights are read in place.
Tensor reorder(const Tensor& weight, const dnnl::memory::desc& layout) {
  const bool is_transposed =
      weight.rank() == 2 && !weight.is_row_major() && swap_axes(weight, 0, 1).is_row_major();
  const Tensor plain = is_transposed ? weight : row_major(weight);
  const dnnl::memory::desc plain_layout =
      is_transposed ? dense_layout({weight.dim(1), weight.dim(0)}).permute_axes({1, 0})
                    : dense_layout(layout.get_dims());
  Tensor packed = buffer_for(layout);
  copy({plain_layout, engine(), plain.address()}, {layout, engine(), packed.address()});
  ++layer_counters.packed_weights;
  return packed;
}

const char* instruction_set() {
  if (has(dnnl::cpu_isa::avx512_core_amx)) return "AVX-512 with AMX";
  if (has(dnnl::cpu_isa::avx512_core_bf16)) return "AVX-512 with VNNI and BF16";
  if (has(dnnl::cpu_isa::avx512_core_vnni)) return "AVX-512 with VNNI";
  if (has(dnnl::cpu_isa::avx512_core)) return "AVX-512";
  if (has(dnnl::cpu_isa::avx2_vnni)) return "AVX2 with VNNI";
  if (has(dnnl::cpu_isa::avx2)) return "AVX2";
  return "baseline instructions";
}

}  // namespace

bool has(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

const dnnl::engine& engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

dnnl::memory::desc dense_layout(const Shape& shape) {
  // Empty strides mean row-major.
  return {shape, dnnl::memory::data_type::f32, dnnl::memory::dims{}};
}

std::shared_ptr<const Plan> Plan::find(PlanKey key, const Describe& describe) {
  // oneDNN chooses a kernel's blocking by the thread count, which this call also gives to OpenMP.
  key.add(library_threads());
  PlanCache& cache = plan_cache();
  std::shared_ptr<const Plan> plan = cache.find(key.bytes());
  if (plan == nullptr) {
    plan = std::make_shared<const Plan>(describe);
    cache.insert(key.bytes(), plan);
  }
  return plan;
}

Plan::Plan(const Describe& describe) {
#ifdef __x86_64__
  // Several of oneDNN 3.13's kernels for older x86 processors crash on channels-last data.
  if (!has(dnnl::cpu_isa::avx2)) {
    throw Error("wring needs an x86 processor with AVX2, and this one does not offer it");
  }
#endif
  dnnl::primitive_attr attributes;
  // The library's own scratchpad belongs to the thread that made the primitive.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  description_ = describe(attributes);
  primitive_ = dnnl::primitive(description_);
  if (const dnnl::memory::desc weights = description_.weights_desc(); !weights.is_zero()) {
    packing_ = fmt::format("{} {} {} {} {}", weights.get_padded_dims(), weights.get_strides(),
                           weights.get_inner_blks(), weights.get_inner_idxs(), weights.get_size());
  }
  ++layer_counters.plans;
  log_debug(fmt::format("oneDNN runs {} by {} with {}", description_.src_desc().get_dims(),
                        description_.weights_desc().get_dims(), description_.impl_info_str()));
}

Tensor Plan::pack(const Tensor& weight, Tensor (*transform)(const Tensor&)) const {
  const PlanKey view("packed", weight.offset(), weight.shape(), weight.strides());
  return *std::static_pointer_cast<Tensor>(weight.storage()->derived(view.bytes() + packing_, [&] {
    return std::make_shared<Tensor>(
        reorder(transform != nullptr ? transform(weight) : weight, description_.weights_desc()));
  }));
}

void Plan::run(const Arguments& arguments) const {
  std::unordered_map<int, dnnl::memory> memories;
  const auto bind = [&](int argument, void* address) {
    const dnnl::memory::desc layout = description_.query_md(dnnl::query::exec_arg_md, argument);
    memories.try_emplace(argument, layout, engine(), address);
  };
  for (const auto& [argument, address] : arguments) {
    if (address != nullptr) bind(argument, address);
  }
  const Tensor scratchpad = buffer_for(description_.scratchpad_desc());
  if (scratchpad.size() > 0) bind(DNNL_ARG_SCRATCHPAD, scratchpad.address());
  primitive_.execute(stream(), memories);
  stream().wait();
}

void Plan::run_for_weight_gradient(Arguments arguments, const Tensor& gradient) const {
  const dnnl::memory::desc layout = description_.diff_weights_desc();
  const Tensor packed = buffer_for(layout);
  arguments.emplace_back(DNNL_ARG_DIFF_WEIGHTS, packed.address());
  run(arguments);
  copy({layout, engine(), packed.address()},
       {dense_layout(layout.get_dims()), engine(), gradient.address()});
}

}  // namespace cpu

void forget_generated_kernels() { cpu::plan_cache().clear(); }

std::string describe_cpu() {
  const dnnl::version_t* version = dnnl::version();
  return fmt::format("oneDNN {}.{}.{}, {}, {}", version->major, version->minor, version->patch,
                     cpu::instruction_set(), cpu::describe_processor());
}

}  // namespace wring
