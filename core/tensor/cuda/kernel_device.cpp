// KernelDevice's element-wise, reducing, indexing and counting primitives.
#include "core/tensor/cuda/kernel_device.h"

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/strides.h"

namespace wring::cuda {
namespace {

int element_bytes(const Tensor& x) { return static_cast<int>(size_of(x.dtype())); }

// Short rows are shared among more threads, or those of a warp would read far apart.
int64_t parts_for(int64_t count, int64_t inner) {
  return divide_up(count, inner < 32 && count < 1024 ? 8 : 64);
}

Histogram decode(const HistogramCounts& counts) {
  const auto& tally = counts.tally;
  Histogram histogram{.zeros = static_cast<int64_t>(tally.zeros),
                      .nans = static_cast<int64_t>(tally.nans),
                      .infinities = static_cast<int64_t>(tally.infinities)};
  if (tally.ordered_max != 0) {
    histogram.min = from_ordered(~tally.complement_of_ordered_min);
    histogram.max = from_ordered(tally.ordered_max);
  }
  static_assert(kBinCount == Histogram::kOctaves * Histogram::kBinsPerOctave);
  for (int bin = 0; bin < kBinCount; ++bin) {
    if (counts.bins[bin] == 0) continue;
    histogram.octaves[bin / Histogram::kBinsPerOctave][bin % Histogram::kBinsPerOctave] =
        static_cast<int64_t>(counts.bins[bin]);
  }
  return histogram;
}

}  // namespace

class KernelDevice::Counter final : public HistogramCounter {
 public:
  explicit Counter(KernelDevice& device)
      : device_(device),
        counts_(full({sizeof(HistogramCounts) / sizeof(int64_t)}, 0, DType::kInt64, device)) {}

  void add(const Tensor& x) override {
    if (x.size() == 0) return;
    const Tensor dense = row_major(permute(x, memory_order(x)));
    device_.count_values(static_cast<const float*>(device_.kernel_address(dense)), dense.size(),
                         static_cast<HistogramCounts*>(device_.kernel_address(counts_)));
  }

  Histogram read() override {
    const auto counts = std::make_unique<HistogramCounts>();
    device_.transfer(counts.get(), counts_.address(), sizeof(HistogramCounts));
    return decode(*counts);
  }

 private:
  KernelDevice& device_;
  Tensor counts_;
};

std::unique_ptr<HistogramCounter> KernelDevice::make_histogram() {
  return std::make_unique<Counter>(*this);
}

void KernelDevice::for_each_slab(Tensors views, int64_t rank,
                                 const std::function<void(const Tensors&)>& visit) {
  merge_axes(views);
  if (views.front().rank() <= rank) return visit(views);
  for (int64_t index = 0; index < views.front().dim(0); ++index) {
    Tensors slab = views;
    for (Tensor& view : slab) view = slice(view, 0, index, 1);
    for_each_slab(std::move(slab), rank, visit);
  }
}

Walk KernelDevice::make_walk(const Tensors& views, int width) const {
  const Shape& shape = views.front().shape();
  Walk walk{.rank = static_cast<int>(shape.size()), .width = width, .row_length = shape.back()};
  std::ranges::reverse_copy(shape, walk.sizes);
  walk.sizes[0] = divide_up(walk.row_length, width);
  for (size_t i = 0; i < views.size(); ++i) {
    const Shape& strides = views[i].strides();
    Operand& operand = walk.operands[i];
    operand.data = kernel_address(views[i]);
    std::ranges::reverse_copy(strides, operand.strides);
    const auto is_aligned = [&](int64_t elements) { return elements % width == 0; };
    operand.has_whole_lanes = strides.back() == 1 && is_aligned(views[i].offset()) &&
                              std::all_of(strides.begin(), strides.end() - 1, is_aligned);
  }
  return walk;
}

template <typename Walker>
void KernelDevice::launch_over(Tensors views, Walker body, int width) {
  for_each_slab(std::move(views), kMostAxes, [&](const Tensors& slab) {
    body.walk = make_walk(slab, width);
    launch(body, slab.front().size() / body.walk.row_length * body.walk.sizes[0]);
  });
}

void KernelDevice::launch_map(MapOp op, Tensors views, DType dtype, const MapScalars& scalars,
                              bool sums_inputs) {
  const auto launch_in = [&]<typename T>(T) {
    const MapBody<T> body{.op = op,
                          .inputs = static_cast<int>(views.size()) - 1,
                          .sums_inputs = sums_inputs,
                          .gives_bool = views.front().dtype() == DType::kBool,
                          .alpha = scalar::convert<T>(scalars.alpha),
                          .beta = scalar::convert<T>(scalars.beta),
                          .seed = scalars.seed};
    launch_over(std::move(views), body, MapBody<T>::kWidth);
  };
  dtype == DType::kBool ? launch_in(uint8_t{}) : scalar::visit_compute_type(dtype, launch_in);
}

void KernelDevice::map(MapOp op, const Tensors& inputs, const MapScalars& scalars,
                       const Tensor& output) {
  Tensors views = {output};
  views.insert(views.end(), inputs.begin(), inputs.end());
  const DType dtype = views.back().dtype();
  if (op == MapOp::kCopy && dtype != output.dtype()) {
    const bool is_integer = !is_floating(compute_type(dtype));
    launch_over(std::move(views),
                CastBody{.to = output.dtype(), .from = dtype, .from_integer = is_integer});
  } else if (op == MapOp::kSelect || (op == MapOp::kCopy && dtype != DType::kFloat32)) {
    launch_over(std::move(views),
                MoveBody{.element_bytes = element_bytes(output), .selects = op == MapOp::kSelect});
  } else {
    launch_map(op, std::move(views), dtype, scalars);
  }
}

void KernelDevice::reduce(ReduceOp op, const Tensor& input, const Tensor& output) {
  const int64_t inner = input.dim(2);
  Tensor partial;
  int64_t count = input.dim(1);
  do {
    const int64_t parts = parts_for(count, inner);
    // No total or position is wider than int64.
    const Tensor next =
        parts == 1 ? output : Tensor::empty({input.dim(0), parts, inner}, DType::kInt64, *this);
    scalar::visit_compute_type(input.dtype(), [&]<typename T>(T) {
      launch(ReduceBody<T>{.op = op,
                           .original = static_cast<const T*>(kernel_address(input)),
                           .original_count = input.dim(1),
                           .partial = partial.defined() ? kernel_address(partial) : nullptr,
                           .output = kernel_address(next),
                           .count = count,
                           .parts = parts,
                           .inner = inner},
             next.size());
    });
    partial = next;
    count = parts;
  } while (count > 1);
}

void KernelDevice::round_strip(const GridRules& rules, const Strip& strip) {
  const auto locate = [this](const Tensor& x) { return kernel_address(x); };
  launch(RoundingBody{StripJob::of(rules, strip, locate)}, strip.weights.dim(1));
}

void KernelDevice::look_up_codes(const Tensor& blocks, const Tensor& codes, const Tensor& values,
                                 const Tensor& output) {
  const auto locate = [this](const Tensor& x) { return kernel_address(x); };
  launch(LookUpJob::of(blocks, codes, values, output, locate), output.size());
}

void KernelDevice::gather(const Tensor& input, const Tensor& indices, int64_t axis,
                          const Tensor& output) {
  launch_over(
      {output, indices, broadcast_to(slice(input, axis, 0, 1), output.shape())},
      GatherBody{.element_bytes = element_bytes(output), .input_step = input.strides()[axis]});
}

void KernelDevice::scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
                           const Tensor& output) {
  launch_over({slice(output, axis, 0, 1), slice(indices, axis, 0, 1), slice(updates, axis, 0, 1)},
              ScatterBody{.op = op,
                          .dtype = output.dtype(),
                          .element_bytes = element_bytes(output),
                          .count = updates.dim(axis),
                          .output_step = output.strides()[axis],
                          .indices_step = indices.strides()[axis],
                          .updates_step = updates.strides()[axis]});
}

}  // namespace wring::cuda
