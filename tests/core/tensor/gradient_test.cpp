// Every gradient of core/tensor against finite differences.
#include "core/tensor/layers.h"
#include "tests/support/finite_differences.h"
#include "tests/support/tensors.h"

namespace wring::test {
namespace {

using enum MapOp;

struct Case {
  std::string name;
  std::vector<Shape> shapes;
  std::function<Tensor(Tensors&)> function;
  double lowest = -1;
  double highest = 1;
};
using Cases = std::vector<Case>;

class Gradient : public DeviceTest {
 protected:
  static void check(const Cases& cases) {
    for (const Case& test : cases) {
      SCOPED_TRACE(test.name);
      Tensors inputs;
      for (const Shape& shape : test.shapes) {
        inputs.push_back(
            to_device(spaced(shape, inputs.size() + 1, test.lowest, test.highest), device()));
      }
      expect_finite_differences([&](Tensors& x) { return Tensors{test.function(x)}; }, inputs);
    }
  }
};
WRING_TEST_ON_DEVICES(Gradient);

template <typename Op>
std::string numbered(const char* kind, Op op) {
  return kind + (" " + std::to_string(static_cast<int>(op)));
}

Tensor indices(Shape shape, const std::vector<int64_t>& values) {
  return Tensor::of(std::move(shape), values);
}

Window window(size_t axes, int64_t stride, int64_t dilation, int64_t before, int64_t after) {
  return {Shape(axes, stride), Shape(axes, dilation), Shape(axes, before), Shape(axes, after)};
}

TEST_P(Gradient, OfViewsAndCopies) {
  const std::vector<Shape> cube = {{2, 3, 4}};
  check({
      {"permute", cube, [](Tensors& x) { return permute(x[0], {1, -1, 0}); }},
      {"swap_axes", cube, [](Tensors& x) { return swap_axes(x[0], 0, 2); }},
      {"broadcast_to", {{3, 1}}, [](Tensors& x) { return broadcast_to(x[0], {2, 3, 4}); }},
      {"squeeze", {{3, 1}}, [](Tensors& x) { return unsqueeze(squeeze(x[0], -1), 0); }},
      {"slice", cube, [](Tensors& x) { return slice(x[0], -1, 3, 2, -2); }},
      {"repeating slice", cube, [](Tensors& x) { return slice(x[0], 1, 1, 4, 0); }},
      {"overlapping slices", cube,
       [](Tensors& x) { return slice(x[0], 1, 0, 2) * slice(x[0], 1, 1, 2); }},
      {"slice beside a shared gradient",
       {{4}, {4}},
       [](Tensors& x) {
         const Tensor first = slice(x[0], 0, 0, 1) * 3;
         return first + (x[0] + x[1]);
       }},
      {"along_axis", {{3}}, [](Tensors& x) { return along_axis(x[0], 1, 4); }},
      {"copying reshape", cube, [](Tensors& x) { return reshape(swap_axes(x[0], 0, 1), {-1, 3}); }},
      {"layouts", cube, [](Tensors& x) { return row_major(channels_last(x[0]) * 2); }},
      {"to_device", cube, [](Tensors& x) { return to_device(x[0], host()); }},
      {"cast", cube, [](Tensors& x) { return map(kSin, cast(x[0], DType::kFloat64)); }},
      {"concatenate",
       {{2, 1}, {2, 3}},
       [](Tensors& x) { return concatenate({x[0], x[1], x[0]}, -1); }},
      {"pad", {{3, 4}, {1}}, [](Tensors& x) { return pad(x[0], {1, -1}, {-1, 2}, x[1]); }},
  });
}

TEST_P(Gradient, OfFunctionsOfOneInput) {
  Cases cases;
  for (int code = static_cast<int>(kCopy); code < static_cast<int>(kIsNan); ++code) {
    const auto op = static_cast<MapOp>(code);
    if (op == kSign || op == kFloor || op == kCeil || op == kRound) continue;
    const MapScalars scalars = op == kClamp ? MapScalars{-0.5, 0.5} : MapScalars{1.5, 0.75};
    Case test{numbered("map", op), {{3, 4}}, [=](Tensors& x) {
                return map(op, std::move(x[0]), scalars);
              }};
    test.highest = op == kAsin || op == kAcos || op == kAtanh || op == kTan ? 0.9 : 1;
    if (op == kHardSwish || op == kGelu || op == kGeluTanh || op == kSwish) test.highest = 4.5;
    test.lowest = -test.highest;
    if (op == kSqrt || op == kLog || op == kReciprocal || op == kAcosh) {
      std::tie(test.lowest, test.highest) = std::pair(1.2, 3.0);
    }
    cases.push_back(test);
  }
  cases.push_back({"negative leak", {{6}}, [](Tensors& x) {
                     return map(kLeakyRelu, std::move(x[0]), {-0.5});
                   }});
  check(cases);
}

TEST_P(Gradient, OfFunctionsOfSeveralInputs) {
  Cases cases;
  for (int code = static_cast<int>(kAdd); code < static_cast<int>(kEqual); ++code) {
    const auto op = static_cast<MapOp>(code);
    const bool divides = op == kDiv || op == kPow;
    const auto function = [=](Tensors& x) {
      // Quotients between 2 and 3 keep clear of a remainder's jumps.
      if (op == kMod || op == kFmod) return map(op, x[0] + 11, x[1] * 0.5 + 4.5);
      return map(op, std::move(x[0]), std::move(x[1]));
    };
    for (const auto& shapes : {std::vector<Shape>{{2, 3}, {2, 3}}, {{2, 1, 3}, {4, 1}}}) {
      cases.push_back(
          {numbered("map", op), shapes, function, divides ? 0.5 : -1, divides ? 2.0 : 1});
    }
  }
  for (const MapOp op : {kMultiplyAdd, kDequantize}) {
    cases.push_back({numbered("map", op), {{2, 3}, {3}, {2, 1}}, [=](Tensors& x) {
                       return map(op, std::move(x[0]), std::move(x[1]), std::move(x[2]));
                     }});
  }
  cases.push_back({"select", {{2, 3}, {3}}, [](Tensors& x) {
                     return map(kSelect, map(kLess, x[0], x[1]), x[0], x[1]);
                   }});
  cases.push_back({"one input twice", {{4}}, [](Tensors& x) { return x[0] * x[0] + x[0] + 1; }});
  check(cases);
}

TEST_P(Gradient, OfReductions) {
  using enum ReduceOp;
  Cases cases = {{"mean", {{2, 3, 4}}, [](Tensors& x) { return mean(x[0], {0, -1}); }},
                 {"product with zeros", {{3, 3}}, [](Tensors& x) {
                    const Tensor zeros =
                        cast(indices({3, 3}, {1, 1, 1, 1, 0, 1, 0, 0, 1}), x[0].dtype());
                    const Tensor start = to_device(spaced({3, 3}, 1), x[0].device());
                    return reduce(kProduct, x[0] - start + start * zeros, {1});
                  }}};
  for (const ReduceOp op : {kSum, kProduct, kMin, kMax, kAbsMax}) {
    for (const bool keep : {false, true}) {
      cases.push_back({numbered("reduce", op),
                       {{2, 3, 2}},
                       [=](Tensors& x) { return reduce(op, channels_last(x[0]), {-1, 0}, keep); },
                       -2,
                       2.2});
    }
  }
  check(cases);
}

TEST_P(Gradient, OfIndexing) {
  using enum ScatterOp;
  Cases cases = {
      {"take",
       {{2, 4, 2}},
       [](Tensors& x) { return take(x[0], indices({2, 2}, {3, 0, -1, 1}), 1); }},
      {"gather",
       {{1, 4}},
       [](Tensors& x) { return gather(x[0], indices({2, 2}, {3, 3, 0, 3}), 1); }},
  };
  for (const ScatterOp op : {kAssign, kAdd, kMultiply, kMin, kMax}) {
    const Tensor places = indices({3}, {3, 1, op == kAssign ? 0 : -1});
    cases.push_back({numbered("scatter", op), {{2, 4}, {2, 3}}, [=](Tensors& x) {
                       return scatter(op, std::move(x[0]), places, x[1], 1);
                     }});
  }
  check(cases);
}

Epilogue epilogue_of(Tensors& x, Activation activation) {
  return {std::move(x[2]), std::move(x[3]), activation};
}

const std::vector<Activation> kActivations = {
    {kRelu}, {kClamp, {-0.5, 1}}, {kAffine, {2, 1}}, {kSigmoid}, {kGelu}, {kSin}};

TEST_P(Gradient, OfMatmul) {
  const auto plain = [](Tensors& x) { return matmul(x[0], x[1]); };
  Cases cases = {
      {"matrices", {{2, 3}, {3, 4}}, plain},
      {"one weight", {{2, 2, 3}, {3, 4}}, plain},
      {"broadcast batches", {{2, 1, 2, 3}, {3, 3, 2}}, plain},
      {"vector by matrix", {{3}, {2, 3, 4}}, plain},
      {"matrix by vector", {{2, 3}, {3}}, plain},
      {"transposes",
       {{2, 3, 2}, {4, 3}},
       [](Tensors& x) { return matmul(swap_axes(x[0], 1, 2), swap_axes(x[1], 0, 1)); }},
      {"transposed batches",
       {{2, 2, 3}, {2, 4, 3}},
       [](Tensors& x) { return matmul(x[0], swap_axes(x[1], 1, 2)); }},
  };
  for (const Activation& activation : kActivations) {
    cases.push_back({numbered("epilogue", activation.op),
                     {{2, 2, 3}, {3, 4}, {4}, {2, 1}},
                     [=](Tensors& x) { return matmul(x[0], x[1], epilogue_of(x, activation)); }});
  }
  check(cases);
}

TEST_P(Gradient, OfConv) {
  const auto by = [](const Window& geometry, int64_t groups) {
    return [=](Tensors& x) { return conv(x[0], x[1], geometry, groups); };
  };
  Cases cases = {
      {"1-d", {{2, 2, 6}, {3, 2, 3}}, by(window(1, 2, 1, 1, 0), 1)},
      {"strided", {{2, 2, 5, 4}, {3, 2, 3, 2}}, by(window(2, 2, 1, 1, 1), 1)},
      {"dilated groups", {{1, 4, 4, 4}, {2, 2, 2, 2}}, by(window(2, 1, 2, 0, 1), 2)},
      {"depthwise", {{2, 3, 4, 3}, {3, 1, 3, 3}}, by(window(2, 1, 1, 1, 1), 3)},
      {"strided depthwise", {{1, 2, 4, 4}, {4, 1, 3, 3}}, by(window(2, 2, 1, 0, 1), 2)},
      {"3-d", {{1, 2, 3, 3, 2}, {2, 2, 2, 2, 2}}, by(window(3, 1, 1, 1, 0), 1)},
      {"transposed",
       {{2, 4, 2, 3}, {4, 1, 3, 2}},
       [](Tensors& x) {
         return conv_grad_input(x[0], x[1], window(2, 2, 1, 1, 0), 2, {2, 2, 4, 6});
       }},
  };
  for (const Activation& activation : kActivations) {
    cases.push_back({numbered("epilogue", activation.op),
                     {{2, 2, 3, 3}, {3, 2, 2, 2}, {3}, {2, 3, 2, 2}},
                     [=](Tensors& x) {
                       x[3] = channels_last(x[3]);
                       return conv(x[0], x[1], window(2, 1, 1, 0, 0), 1,
                                   epilogue_of(x, activation));
                     }});
  }
  check(cases);
}

// Convolution is linear in each operand, so <operand, its gradient> equals <result, its gradient>.
// With small whole numbers that is exact, at channel counts that reach the libraries' fast kernels.
TEST_P(Gradient, OfConvIsItsAdjointInAnyGeometry) {
  RandomTensors random(5, device());
  const auto dot = [](const Tensor& a, const Tensor& b) {
    return total(cast(a * b, DType::kFloat64)).item<double>();
  };
  for (int trial = 0; trial < 60; ++trial) {
    set_cpu_threads(random.one_in(4) ? 2 : 1);
    const bool is_depthwise = random.one_in(3);
    const int64_t groups = random.between(1, is_depthwise ? 36 : 2);
    const int64_t channels = is_depthwise ? 1 : random.between(1, 20);
    Shape input = {random.between(1, 3), groups * channels};
    Shape kernel = {groups * (is_depthwise ? 1 : random.between(1, 20)), channels};
    Window geometry;
    for (int64_t axes = random.one_in(4) ? 1 : 2; axes > 0; --axes) {
      kernel.push_back(random.between(1, 5));
      geometry.strides.push_back(random.between(1, 3));
      geometry.dilations.push_back(random.one_in(5) ? 2 : 1);
      geometry.pads_before.push_back(random.between(0, 2));
      geometry.pads_after.push_back(random.between(0, 2));
      const int64_t reach = (kernel.back() - 1) * geometry.dilations.back() + 1;
      const int64_t least = reach - geometry.pads_before.back() - geometry.pads_after.back();
      input.push_back(std::max<int64_t>(least, 1) + random.between(0, 8));
    }
    SCOPED_TRACE("trial " + std::to_string(trial) + ": " + to_string(input) + to_string(kernel));
    const Tensor x = row_major(random.view<float>(input, -3, 3));
    const Tensor weight = row_major(random.view<float>(kernel, -3, 3));
    const Tensor y = conv(x, weight, geometry, groups);
    const Tensor gradient = row_major(random.view<float>(y.shape(), -3, 3));
    const double expected = dot(y, gradient);
    EXPECT_NEAR(dot(weight, conv_grad_weight(x, gradient, geometry, groups, kernel)), expected,
                0.5);
    EXPECT_NEAR(dot(x, conv_grad_input(gradient, weight, geometry, groups, input)), expected, 0.5);
  }
  set_cpu_threads(1);
}

TEST_P(Gradient, OfPoolingAndNormalization) {
  Cases cases = {
      {"softmax", {{2, 3, 2}}, [](Tensors& x) { return softmax(x[0] * 2, 1); }},
      {"layer_norm",
       {{2, 2, 5}, {5}, {5}},
       [](Tensors& x) { return layer_norm(x[0], x[1], x[2], 0.01F); }},
      {"bare layer_norm", {{2, 5}}, [](Tensors& x) { return layer_norm(x[0], {}, {}, 0.01F); }},
  };
  for (const PoolOp op : {PoolOp::kMax, PoolOp::kAverage, PoolOp::kAverageWithPadding}) {
    const auto by = [](const Pooling& pooling) {
      return [=](Tensors& x) { return pool(x[0], pooling); };
    };
    const std::string name = numbered("pool", op);
    cases.push_back({name, {{2, 2, 7}}, by({op, {2}, window(1, 1, 2, 1, 0)})});
    cases.push_back({name, {{2, 2, 5, 4}}, by({op, {3, 3}, window(2, 2, 1, 1, 1), true})});
    cases.push_back({name, {{1, 2, 3, 3, 3}}, by({op, {2, 2, 2}, window(3, 1, 1, 0, 1)})});
  }
  check(cases);
}

}  // namespace
}  // namespace wring::test
