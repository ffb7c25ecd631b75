// Operators that scale values by statistics of their neighbours.
#include <algorithm>

#include "core/base/error.h"
#include "core/runtime/operators/window.h"
#include "core/runtime/registry.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// Squares and sums overflow the 16-bit types.
Tensor widen(Tensor x) {
  return x.dtype() == DType::kFloat64 ? std::move(x) : cast(std::move(x), DType::kFloat32);
}

float read_epsilon(NodeReader& node) {
  if (node.get<int64_t>("stash_type", 1) != 1) node.refuse("stash_type", "must be 1 (float32)");
  return node.get("epsilon", 1e-5F);
}

Tensor deviation(Tensor variance, float epsilon) {
  return map(MapOp::kSqrt, std::move(variance) + epsilon);
}

Tensor per_channel(const Tensor& vector, const Tensor& x) {
  if (vector.shape() != Shape{x.dim(1)}) {
    throw InputError("a parameter has shape {}, but the input has {} channels",
                     to_string(vector.shape()), x.dim(1));
  }
  return along_axis(cast(vector, x.dtype()), 1, x.rank());
}

std::vector<int64_t> axes_from(int64_t first, const Tensor& x) {
  std::vector<int64_t> axes = all_axes(x);
  axes.erase(axes.begin(), axes.begin() + normalize_axis(first, x.rank()));
  return axes;
}

Kernel build_batch_norm(NodeReader& node) {
  const bool is_training = node.flag("training_mode", false);
  for (size_t output = 1; output < node.node().outputs.size(); ++output) {
    if (!is_training && node.wants_output(output)) {
      throw InputError("statistics are outputs only with training_mode=1, from opset 14");
    }
  }
  return [is_training, epsilon = read_epsilon(node),
          momentum = node.get("momentum", 0.9F)](Tensors& inputs) {
    const DType dtype = inputs[0].dtype();
    const Shape shape = inputs[0].shape();
    Tensor x = widen(std::move(inputs[0]));
    if (x.rank() == 1) x = unsqueeze(x, 1);
    Tensor centre = per_channel(inputs[3], x);
    Tensor variance = per_channel(inputs[4], x);
    Tensors outputs(1);
    if (is_training) {
      std::vector<int64_t> axes = spatial_axes(x);
      axes.insert(axes.begin(), 0);
      const auto update = [&](Tensor& statistic, const Tensor& of_batch) {
        const Tensor running = statistic * momentum + of_batch * (1.0 - momentum);
        outputs.push_back(cast(reshape(running, {x.dim(1)}), inputs[3].dtype()));
        statistic = of_batch;
      };
      update(centre, mean(x, axes));
      update(variance, mean(map(MapOp::kSquare, x - centre), axes));
    }
    const Tensor factor = per_channel(inputs[1], x) / deviation(variance, epsilon);
    const Tensor shift = per_channel(inputs[2], x) - centre * factor;
    outputs[0] = reshape(cast(map(MapOp::kMultiplyAdd, std::move(x), factor, shift), dtype), shape);
    return outputs;
  };
}

// [N, C, 1...]. Space is reduced first, which reads channels-last data in place.
Tensor group_mean(const Tensor& x, int64_t groups) {
  const Tensor channels = mean(x, spatial_axes(x));
  const Tensor grouped = reshape(channels, {x.dim(0), groups, x.dim(1) / groups});
  return reshape(broadcast_to(mean(grouped, {2}), grouped.shape()), channels.shape());
}

Tensor group_norm(Tensor input, int64_t groups, const Tensor& scale, const Tensor& bias,
                  float epsilon) {
  if (groups < 1 || input.dim(1) % groups != 0) {
    throw InputError("{} channels do not divide into {} groups", input.dim(1), groups);
  }
  const DType dtype = input.dtype();
  Tensor x = widen(std::move(input));
  const Tensor centre = group_mean(x, groups);
  x = std::move(x) - centre;
  const Tensor factor =
      per_channel(scale, x) / deviation(group_mean(map(MapOp::kSquare, x), groups), epsilon);
  const Tensor shift = per_channel(bias, x);
  return cast(map(MapOp::kMultiplyAdd, std::move(x), factor, shift), dtype);
}

Kernel build_instance_norm(NodeReader& node) {
  return [epsilon = read_epsilon(node)](Tensors& inputs) {
    const int64_t channels = inputs[0].dim(1);
    return single(group_norm(std::move(inputs[0]), channels, inputs[1], inputs[2], epsilon));
  };
}

Kernel build_group_norm(NodeReader& node) {
  const auto groups = node.require<int64_t>("num_groups");
  if (groups < 1) node.refuse("num_groups", "must be at least 1");
  return [groups, epsilon = read_epsilon(node),
          has_group_parameters = node.opset() < 21](Tensors& inputs) {
    for (size_t index = 1; has_group_parameters && index < 3; ++index) {
      const Tensor column = reshape(inputs[index], {groups, 1});
      inputs[index] = reshape(broadcast_to(column, {groups, inputs[0].dim(1) / groups}), {-1});
    }
    return single(group_norm(std::move(inputs[0]), groups, inputs[1], inputs[2], epsilon));
  };
}

Tensor normalize_from(int64_t axis, const Tensor& x, const Tensor& scale, const Tensor& bias,
                      float epsilon) {
  const auto first = x.shape().begin() + normalize_axis(axis, x.rank());
  const Shape normalized(first, x.shape().end());
  const int64_t length = element_count(normalized);
  Shape rows(x.shape().begin(), first);
  rows.push_back(length);
  if (scale.shape() == normalized && (!bias.defined() || bias.shape() == normalized)) {
    return reshape(layer_norm(reshape(x, rows), reshape(scale, {length}),
                              bias.defined() ? reshape(bias, {length}) : bias, epsilon),
                   x.shape());
  }
  Tensor y = reshape(layer_norm(reshape(x, rows), {}, {}, epsilon), x.shape());
  y = std::move(y) * broadcast_to(scale, x.shape());
  return bias.defined() ? std::move(y) + broadcast_to(bias, x.shape()) : y;
}

Kernel build_layer_norm(NodeReader& node) {
  return [axis = node.get<int64_t>("axis", -1), epsilon = read_epsilon(node),
          wants_statistics = node.wants_output(1) || node.wants_output(2)](Tensors& inputs) {
    Tensors outputs =
        single(normalize_from(axis, inputs[0], inputs[1], optional_input(inputs, 2), epsilon));
    if (wants_statistics) {
      const Tensor x = cast(inputs[0], DType::kFloat32);
      const std::vector<int64_t> axes = axes_from(axis, x);
      outputs.push_back(mean(x, axes));
      const Tensor variance = mean(map(MapOp::kSquare, x - outputs[1]), axes);
      outputs.push_back(map(MapOp::kReciprocal, deviation(variance, epsilon)));
    }
    return outputs;
  };
}

Kernel build_rms_norm(NodeReader& node) {
  return [axis = node.get<int64_t>("axis", -1), epsilon = read_epsilon(node)](Tensors& inputs) {
    Tensor x = widen(std::move(inputs[0]));
    const Tensor scale = broadcast_to(inputs[1], x.shape());
    const Tensor root = deviation(mean(map(MapOp::kSquare, x), axes_from(axis, x)), epsilon);
    return single(cast(std::move(x) / root, scale.dtype()) * scale);
  };
}

Kernel build_lp_norm(NodeReader& node) {
  const auto order = node.get<int64_t>("p", 2);
  if (order != 1 && order != 2) node.refuse("p", "must be 1 or 2");
  return [order, axis = node.get<int64_t>("axis", -1)](Tensors& inputs) {
    const Tensor x = widen(inputs[0]);
    Tensor norm = reduce(ReduceOp::kSum, map(order == 1 ? MapOp::kAbs : MapOp::kSquare, x), {axis});
    if (order == 2) norm = map(MapOp::kSqrt, std::move(norm));
    // A vector of zeros stays so.
    const Tensor is_zero = map(MapOp::kEqual, norm, full({}, 0, x.dtype()));
    return single(cast(x / (norm + cast(is_zero, x.dtype())), inputs[0].dtype()));
  };
}

Kernel build_local_response_norm(NodeReader& node) {
  const auto size = node.require<int64_t>("size");
  if (size < 1) node.refuse("size", "must be at least 1");
  return [size, alpha = node.get("alpha", 1e-4F), beta = node.get("beta", 0.75F),
          bias = node.get("bias", 1.0F)](Tensors& inputs) {
    const Tensor x = widen(inputs[0]);
    const int64_t channels = x.dim(1);
    Shape before(x.rank());
    Shape after(x.rank());
    before[1] = std::min((size - 1) / 2, channels);
    after[1] = std::min(size / 2, channels);
    const Tensor squares = pad(map(MapOp::kSquare, x), before, after, full({}, 0, x.dtype()));
    Tensor sums = slice(squares, 1, 0, channels);
    for (int64_t shift = 1; shift <= before[1] + after[1]; ++shift) {
      sums = std::move(sums) + slice(squares, 1, shift, channels);
    }
    sums = map(MapOp::kAffine, std::move(sums),
               {.alpha = alpha / static_cast<double>(size), .beta = bias});
    return single(
        cast(x / map(MapOp::kPow, std::move(sums), full({}, beta, x.dtype())), inputs[0].dtype()));
  };
}

Kernel build_softmax(NodeReader& node) {
  return [axis = node.get<int64_t>("axis", -1)](Tensors& inputs) {
    return single(softmax(inputs[0], axis));
  };
}

Kernel build_log_softmax(NodeReader& node) {
  return [axis = node.get<int64_t>("axis", -1)](Tensors& inputs) {
    const DType dtype = inputs[0].dtype();
    Tensor x = widen(std::move(inputs[0]));
    const Tensor greatest = reduce(ReduceOp::kMax, detach(x), {axis});  // cancels out
    x = std::move(x) - greatest;
    const Tensor total = reduce(ReduceOp::kSum, map(MapOp::kExp, x), {axis});
    return single(cast(std::move(x) - map(MapOp::kLog, total), dtype));
  };
}

Kernel build_hardmax(NodeReader& node) {
  return [axis = node.get<int64_t>("axis", -1)](Tensors& inputs) {
    const Tensor& x = inputs[0];
    if (x.size() == 0) return single(x);
    const Tensor positions = along_axis(iota(x.dim(axis)), axis, x.rank());
    const Tensor winners = reduce(ReduceOp::kArgMax, x, {axis});
    return single(cast(map(MapOp::kEqual, winners, positions), x.dtype()));
  };
}

}  // namespace

OperatorTable normalization_operators() {
  return {
      {"BatchNormalization", build_batch_norm},
      {"GroupNormalization", build_group_norm},
      {"Hardmax", build_hardmax},
      {"InstanceNormalization", build_instance_norm},
      {"LayerNormalization", build_layer_norm},
      {"LogSoftmax", build_log_softmax},
      {"LpNormalization", build_lp_norm},
      {"LRN", build_local_response_norm},
      {"RMSNormalization", build_rms_norm},
      {"Softmax", build_softmax},
  };
}

}  // namespace wring
