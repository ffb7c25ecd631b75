#pragma once

#include <functional>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>
#include <utility>
#include <vector>

#include "core/tensor/tensor.h"

// oneDNN primitives that are set up once and then shared by all threads.
namespace wring::cpu {

const dnnl::engine& engine();

// Whether oneDNN may use those instructions here.
bool has(dnnl::cpu_isa wanted);

// Everything that a plan depends on.
class PlanKey {
 public:
  template <typename... Parts>
  explicit PlanKey(const char* operation, const Parts&... parts) : bytes_(operation) {
    (add(parts), ...);
  }

  template <typename Number>
  void add(Number number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }
  void add(const Shape& numbers) {
    add(numbers.size());
    for (const int64_t number : numbers) add(number);
  }
  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class Plan {
 public:
  // DNNL_ARG_* and its memory. A null address is left out.
  using Arguments = std::vector<std::pair<int, void*>>;
  // Must pass on the attributes that it is given, which it may add to.
  using Describe = std::function<dnnl::primitive_desc(dnnl::primitive_attr&)>;

  // The plan for `key` and the calling thread's number of CPU threads. Recently used ones are kept.
  static std::shared_ptr<const Plan> find(PlanKey key, const Describe& describe);

  explicit Plan(const Describe& describe);

  // `weight` in the layout that this plan wants; made once if it is frozen. A `transform`
  // is applied first, and must change the shape, which is what tells its result from the weight's.
  Tensor pack(const Tensor& weight, Tensor (*transform)(const Tensor&) = nullptr) const;

  void run(const Arguments& arguments) const;
  // Adds the argument DNNL_ARG_DIFF_WEIGHTS, and unpacks it into the row-major `gradient`.
  void run_for_weight_gradient(Arguments arguments, const Tensor& gradient) const;

 private:
  dnnl::primitive_desc description_;
  dnnl::primitive primitive_;
  std::string packing_;  // equal for plans that want the same layout of weights
};

// Row-major float32.
dnnl::memory::desc dense_layout(const Shape& shape);

}  // namespace wring::cpu
