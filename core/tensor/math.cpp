#include "core/tensor/math.h"

#include <algorithm>

#include "core/base/error.h"
#include "core/tensor/device.h"
#include "core/tensor/functors.h"
#include "core/tensor/gradients.h"
#include "core/tensor/layout.h"
#include "core/tensor/strides.h"

namespace wring {
namespace {

using scalar::Domain;

struct Signature {
  int inputs;
  Domain domain;
  bool is_test;
};

Signature signature_of(MapOp op) {
  Signature signature{};
  scalar::visit_map_function(op, [&]<typename Function>(Function) {
    using Sample = std::conditional_t<Function::kDomain == Domain::kFloats, float, int64_t>;
    using Result = decltype(Function::apply(scalar::Arguments<Sample>{}));
    signature = {Function::kInputs, Function::kDomain, std::is_same_v<Result, bool>};
  });
  return signature;
}

void require_same_type(const Tensor& x, const Tensor& y) {
  if (x.dtype() != y.dtype()) {
    throw InputError("expected inputs of one type, got {} and {}", name_of(x.dtype()),
                     name_of(y.dtype()));
  }
}

DType working_type(Domain domain, DType dtype) {
  if (domain == Domain::kLogic) {
    if (dtype != DType::kBool) throw InputError("expected bool, got {}", name_of(dtype));
    return dtype;
  }
  if (domain == Domain::kIntegers && is_floating(dtype)) {
    throw InputError("expected an integer type, got {}", name_of(dtype));
  }
  return domain == Domain::kFloats && !is_floating(dtype) ? DType::kFloat64 : compute_type(dtype);
}

Tensor output_for(const Tensors& inputs, DType dtype) {
  Shape shape;
  for (const Tensor& input : inputs) shape = broadcast_shapes(shape, input.shape());
  for (const Tensor& input : inputs) {
    if (input.dtype() == dtype && input.shape() == shape && is_reusable(input)) return input;
  }
  const Tensor& largest = *std::ranges::max_element(inputs, {}, &Tensor::size);
  return empty_like(broadcast_to(largest, shape), shape, dtype);
}

// The inputs have types that the device takes.
Tensor launch(MapOp op, Tensors inputs, const MapScalars& scalars, DType result_type) {
  Device& device = common_device(inputs);
  for (Tensor& input : inputs) input = to_device(input, device);
  Tensor result = output_for(inputs, result_type);
  if (result.size() == 0) return result;
  for (Tensor& input : inputs) input = broadcast_to(input, result.shape());
  inputs.insert(inputs.begin(), result);
  merge_axes(inputs);
  const Tensor output = std::move(inputs.front());
  inputs.erase(inputs.begin());
  device.map(op, inputs, scalars, output);
  return result;
}

Tensor apply(MapOp op, Tensors inputs, const MapScalars& scalars) {
  const Signature signature = signature_of(op);
  if (std::ssize(inputs) != signature.inputs) {
    throw Error("expected {} inputs, got {}", signature.inputs, inputs.size());
  }
  if (!std::ranges::all_of(inputs, &Tensor::defined)) throw InputError("an input is absent");
  if (any_tracked(inputs)) return tracked_map(op, std::move(inputs), scalars);
  const DType dtype = inputs.back().dtype();
  if (signature.domain == Domain::kMoves) {
    if (op == MapOp::kSelect) {
      working_type(Domain::kLogic, inputs[0].dtype());
      require_same_type(inputs[1], inputs[2]);
    }
    return launch(op, std::move(inputs), scalars, dtype);
  }
  for (const Tensor& input : inputs) require_same_type(inputs.front(), input);
  const DType working = working_type(signature.domain, dtype);
  for (Tensor& input : inputs) input = cast(std::move(input), working);
  if (signature.is_test) return launch(op, std::move(inputs), scalars, DType::kBool);
  return cast(launch(op, std::move(inputs), scalars, working), dtype);
}

template <typename... Inputs>
Tensors moved(Inputs&... inputs) {
  Tensors list;
  list.reserve(sizeof...(inputs) + 1);
  (list.push_back(std::move(inputs)), ...);
  return list;
}

Tensor generate(MapOp op, const MapScalars& scalars, Shape shape, DType dtype, Device& device) {
  Tensor result = Tensor::empty(std::move(shape), dtype, device);
  if (result.size() > 0) device.map(op, {}, scalars, reshape(result, {-1}));
  return result;
}

// Keeps all of a half-precision x's working precision for y.
Tensor map_with_constant(MapOp op, Tensor x, double y) {
  const DType dtype = x.dtype();
  Tensor constant = full({}, y, compute_type(dtype), x.device());
  return cast(map(op, cast(std::move(x), compute_type(dtype)), std::move(constant)), dtype);
}

}  // namespace

DType compute_type(DType dtype) {
  if (dtype == DType::kFloat64 || dtype == DType::kUInt64) return dtype;
  return is_floating(dtype) || is_small_float(dtype) ? DType::kFloat32 : DType::kInt64;
}

Tensor map(MapOp op, Tensor x, MapScalars scalars) { return apply(op, moved(x), scalars); }

Tensor map(MapOp op, Tensor x, Tensor y) {
  const DType dtype = x.dtype();
  if (op == MapOp::kPow && y.dtype() != dtype) {
    const bool needs_fractions = is_floating(y.dtype()) && !is_floating(dtype);
    const DType working = needs_fractions ? DType::kFloat64 : compute_type(dtype);
    x = cast(std::move(x), working);
    y = cast(std::move(y), working);
    return cast(apply(op, moved(x, y), {}), dtype);
  }
  return apply(op, moved(x, y), {});
}

Tensor map(MapOp op, Tensor x, Tensor y, Tensor z, MapScalars scalars) {
  return apply(op, moved(x, y, z), scalars);
}

Tensor map_list(MapOp op, Tensors inputs, const MapScalars& scalars) {
  return apply(op, std::move(inputs), scalars);
}

Tensor cast(Tensor x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (is_tracked(x)) return tracked_copy(cast(detach(x), dtype), x);
  return launch(MapOp::kCopy, moved(x), {}, dtype);
}

Tensor full(Shape shape, double value, DType dtype, Device& device) {
  if (dtype == compute_type(dtype)) {
    return generate(MapOp::kFill, {.alpha = value}, std::move(shape), dtype, device);
  }
  Tensor result = Tensor::empty(std::move(shape), dtype, device);
  assign(result, cast(full({}, value, DType::kFloat64, device), dtype));
  return result;
}

Tensor iota(int64_t count, Device& device) {
  return generate(MapOp::kIota, {}, {count}, DType::kInt64, device);
}

Tensor random_uniform(Shape shape, uint64_t seed, Device& device) {
  // Mixed first, so that seeds near each other give unrelated streams.
  return generate(MapOp::kRandomUniform, {.seed = random_bits(seed, 0)}, std::move(shape),
                  DType::kFloat32, device);
}

Tensor operator+(Tensor x, Tensor y) { return map(MapOp::kAdd, std::move(x), std::move(y)); }
Tensor operator-(Tensor x, Tensor y) { return map(MapOp::kSub, std::move(x), std::move(y)); }
Tensor operator*(Tensor x, Tensor y) { return map(MapOp::kMul, std::move(x), std::move(y)); }
Tensor operator/(Tensor x, Tensor y) { return map(MapOp::kDiv, std::move(x), std::move(y)); }
Tensor operator+(Tensor x, double y) { return map_with_constant(MapOp::kAdd, std::move(x), y); }
Tensor operator*(Tensor x, double y) { return map_with_constant(MapOp::kMul, std::move(x), y); }

}  // namespace wring
