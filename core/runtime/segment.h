#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/runtime/plan.h"
#include "core/tensor/precision.h"

namespace wring {

// What every segment needs to know of the batch that the model was given.
struct BatchOrigin {
  BatchOrigin() = default;
  BatchOrigin(int64_t weight_bytes, const NamedTensors& inputs, PaddingTrace trace);

  PaddingTrace padding;
  // The limits of limits.h go by these, and not by the segment's own weights and inputs.
  int64_t bytes = 0;
  int64_t iteration_limit = 0;
};

// A slice from Segmenter, made ready to run on one device. Its weights are rounded, widened and
// packed for it alone, and those copies end with it. Threads may run it at once.
class Segment {
 public:
  // `weight_bytes` are the whole model's. Throws as Executor does.
  Segment(Model slice, int64_t weight_bytes, Device& device,
          Precision precision = Precision::kFloat32);

  // The slice's outputs, with their marks. `fetch` is asked for each input that they depend on.
  using Fetch = std::function<Value(const std::string& tensor)>;
  Values run(const Fetch& fetch, BatchOrigin origin) const;

 private:
  Device& device_;
  Precision precision_;
  std::vector<std::string> inputs_;
  Plan plan_;
};

}  // namespace wring
