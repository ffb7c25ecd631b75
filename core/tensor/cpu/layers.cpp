#include "core/tensor/cpu/layers.h"

#include "core/base/arithmetic.h"
#include "core/tensor/cpu/plan.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/cpu/winograd.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "core/tensor/storage.h"

namespace wring::cpu {
namespace {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto kFloat = dnnl::memory::data_type::f32;
constexpr auto kInference = dnnl::prop_kind::forward_inference;
constexpr auto kDirect = dnnl::algorithm::convolution_direct;

void* address_or_null(const Tensor& x) { return x.defined() ? x.address() : nullptr; }

dnnl::memory::data_type type_of(const Tensor& x) {
  return x.dtype() == DType::kBFloat16 ? dnnl::memory::data_type::bf16 : kFloat;
}

struct Eltwise {
  dnnl::algorithm algorithm = dnnl::algorithm::undef;
  float alpha = 0;
  float beta = 0;
};

// The algorithm is undefined unless oneDNN has the same formula.
Eltwise eltwise_for(const Activation& activation) {
  using enum dnnl::algorithm;
  const auto alpha = static_cast<float>(activation.scalars.alpha);
  const auto beta = static_cast<float>(activation.scalars.beta);
  switch (activation.op) {
      // clang-format off
    case MapOp::kRelu: return {eltwise_relu};
    case MapOp::kLeakyRelu: return {eltwise_relu, alpha};
    case MapOp::kClamp: return alpha <= beta ? Eltwise{eltwise_clip, alpha, beta} : Eltwise{};
    case MapOp::kAffine: return {eltwise_linear, alpha, beta};
    case MapOp::kSigmoid: return {eltwise_logistic};
    case MapOp::kTanh: return {eltwise_tanh};
    case MapOp::kGelu: return {eltwise_gelu_erf};
    case MapOp::kGeluTanh: return {eltwise_gelu_tanh};
    case MapOp::kSwish: return {eltwise_swish, alpha};
    case MapOp::kHardSigmoid: return {eltwise_hardsigmoid, alpha, beta};
    case MapOp::kHardSwish: return {eltwise_hardswish, 1.0F / 6, 0.5F};
    default: return {};
      // clang-format on
  }
}

// An epilogue, divided between oneDNN's post-ops and a pass of our own.
class Fusion {
 public:
  explicit Fusion(const Epilogue& epilogue)
      : epilogue_(epilogue),
        eltwise_(epilogue.activation ? eltwise_for(*epilogue.activation) : Eltwise{}) {}

  void add_to(PlanKey& key) const {
    key.add(epilogue_.bias.defined());
    key.add(epilogue_.residual.defined());
    key.add(eltwise_.algorithm);
    key.add(eltwise_.alpha);
    key.add(eltwise_.beta);
  }

  void add_to(dnnl::primitive_attr& attributes) const {
    dnnl::post_ops steps;
    if (epilogue_.residual.defined()) steps.append_sum();
    if (is_fused()) steps.append_eltwise(eltwise_.algorithm, eltwise_.alpha, eltwise_.beta);
    attributes.set_post_ops(steps);
  }

  Layout bias_layout(const Shape& shape) const {
    return epilogue_.bias.defined() ? dense_layout(shape) : Layout();
  }

  // `first_channel` is that of `output`, among those that the bias is for.
  void run(const Plan& plan, const Tensor& input, const Tensor& weight, const Tensor& output,
           int64_t first_channel = 0) const {
    auto* bias = static_cast<float*>(address_or_null(epilogue_.bias));
    plan.run({{DNNL_ARG_SRC, input.address()},
              {DNNL_ARG_WEIGHTS, weight.address()},
              {DNNL_ARG_BIAS, bias != nullptr ? bias + first_channel : nullptr},
              {DNNL_ARG_DST, output.address()}});
  }

  void finish(const Tensor& output) const {
    if (!epilogue_.activation || is_fused()) return;
    assign(output, map(epilogue_.activation->op, output, epilogue_.activation->scalars));
  }

 private:
  bool is_fused() const { return eltwise_.algorithm != dnnl::algorithm::undef; }

  const Epilogue& epilogue_;
  Eltwise eltwise_;
};

// For row-major matrices or their transposes. A tensor's own strides are arbitrary along axes of
// size 1, and oneDNN would choose a kernel by them.
Shape matrix_strides(const Tensor& x) {
  if (x.rank() == 2 && x.dim(0) > 1 && x.dim(1) > 1) return x.strides();
  Shape strides = dense_layout(x.shape()).get_strides();
  if (x.is_row_major()) return strides;
  strides[x.rank() - 2] = 1;
  strides[x.rank() - 1] = x.dim(-2);
  return strides;
}

Layout matrix_layout(const Tensor& x) { return {x.shape(), type_of(x), matrix_strides(x)}; }

// With AVX2 alone, oneDNN 3.13's first choice runs a large product at 30 to 70% of the speed that
// its classic GEMM has, which needs no packed copy of the weights either.
bool suits_classic_gemm(const Tensor& a, const Tensor& b) {
  constexpr int64_t kLeastRows = 32;
  return a.rank() == 2 && a.dim(0) >= kLeastRows && b.dim(0) > 1 && b.dim(1) > 1 &&
         !has(dnnl::cpu_isa::avx512_core);
}

// The first choice, if there is none.
dnnl::primitive_desc classic_gemm(const std::function<dnnl::primitive_desc()>& first_choice) {
  dnnl::primitive_desc description = first_choice();
  while (!std::string_view(description.impl_info_str()).starts_with("gemm:")) {
    if (!description.next_impl()) return first_choice();
  }
  return description;
}

// A convolution in oneDNN's terms. One spatial axis becomes two, which have more kernels.
struct ConvGeometry {
  // The operands are of the type `rounded`, and the one tensor that is computed is float32.
  ConvGeometry(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
               const Tensor& output, dnnl::memory::data_type rounded)
      : source(image_layout(input)),
        destination(image_layout(output)),
        strides(widen(window.strides, 0, 1)),
        gaps(widen(window.dilations, 0, 1)),
        before(widen(window.pads_before, 0, 0)),
        after(widen(window.pads_after, 0, 0)) {
    for (int64_t& gap : gaps) --gap;
    Shape shape = widen(weight.shape(), 2, 1);
    if (groups > 1) {
      shape[0] /= groups;
      shape.insert(shape.begin(), groups);
    }
    weights = Layout(shape, rounded, Tag::any);
    rounded_source = Layout(source.get_dims(), rounded, source.get_strides());
  }

  static Shape widen(Shape values, int64_t first_spatial, int64_t neutral) {
    if (std::ssize(values) == first_spatial + 1) values.insert(values.end() - 1, neutral);
    return values;
  }

  static Layout image_layout(const Tensor& x) {
    return {widen(x.shape(), 2, 1), type_of(x), x.rank() == 5 ? Tag::ndhwc : Tag::nhwc};
  }

  dnnl::convolution_forward::primitive_desc forward(dnnl::prop_kind purpose, const Layout& bias,
                                                    const dnnl::primitive_attr& attributes) const {
    return {engine(),    purpose, kDirect, rounded_source, weights, bias,
            destination, strides, gaps,    before,         after,   attributes};
  }

  Layout source;
  Layout rounded_source;
  Layout weights;
  Layout destination;
  Shape strides;
  Shape gaps;  // oneDNN's dilations, for which 0 is dense
  Shape before;
  Shape after;
};

PlanKey conv_key(const char* operation, const Tensor& input, const Tensor& weight,
                 const Window& window, int64_t groups, DType rounded) {
  return PlanKey(operation, rounded, input.shape(), weight.shape(), window.strides,
                 window.dilations, window.pads_before, window.pads_after, groups);
}

// A product, or one of its tiles.
struct Tile {
  Tile(Tensor left, Tensor right, const Fusion& fusion, bool packs, Tensor result)
      : a(std::move(left)), b(std::move(right)), output(std::move(result)) {
    const bool is_classic = suits_classic_gemm(a, b);
    packs = packs && !is_classic;
    PlanKey key("matmul", a.dtype(), a.shape(), matrix_strides(a), b.shape(), matrix_strides(b),
                matrix_strides(output), packs);
    fusion.add_to(key);
    plan = Plan::find(std::move(key), [&](dnnl::primitive_attr& attributes) {
      fusion.add_to(attributes);
      Shape bias_shape(output.rank(), 1);
      bias_shape.back() = output.dim(-1);
      const auto first_choice = [&]() -> dnnl::primitive_desc {
        return dnnl::matmul::primitive_desc(
            engine(), matrix_layout(a),
            packs ? Layout(b.shape(), kFloat, Tag::any) : matrix_layout(b),
            fusion.bias_layout(bias_shape), matrix_layout(output), attributes);
      };
      return is_classic ? classic_gemm(first_choice) : first_choice();
    });
    if (packs) b = plan->pack(b);
  }

  Tensor a;
  Tensor b;
  Tensor output;
  std::shared_ptr<const Plan> plan;
  int64_t first_column = 0;
};

// Every tile reads all of one operand. That costs least if it need not be rearranged.
std::vector<Tile> cut_into_tiles(const Tensor& a, const Tensor& b, const Fusion& fusion, bool packs,
                                 const Tensor& output) {
  constexpr int64_t kLeastSide = 256;
  constexpr int64_t kMostTiles = 64;
  constexpr int64_t kSideMultiple = 64;
  const bool cuts_columns = !packs && a.is_row_major() && b.dim(1) >= 2 * kLeastSide;
  const int64_t axis = cuts_columns ? 1 : 0;
  const int64_t length = output.dim(axis);
  const int64_t side = round_up(
      divide_up(length, std::clamp<int64_t>(length / kLeastSide, 1, kMostTiles)), kSideMultiple);
  std::vector<Tile> tiles;
  for (int64_t first = 0, count = 0; first < length; first += count) {
    // A last sliver joins the tile before it.
    count = length - first < side + kSideMultiple ? length - first : side;
    const auto part = [&](const Tensor& x) { return slice(x, axis, first, count); };
    tiles.emplace_back(cuts_columns ? a : part(a), cuts_columns ? part(b) : b, fusion, packs,
                       part(output));
    tiles.back().first_column = cuts_columns ? first : 0;
  }
  return tiles;
}

}  // namespace

bool has_bfloat16() { return has(dnnl::cpu_isa::avx512_core_bf16); }

// Bfloat16 is rearranged on the way at no measurable cost, so no packed copy is kept of it.
void matmul(const Tensor& a, const Tensor& b, const Epilogue& epilogue, const Tensor& output) {
  const bool packs = b.rank() == 2 && b.dtype() == DType::kFloat32 && b.storage()->frozen();
  const Fusion fusion(epilogue);
  const std::vector<Tile> tiles = is_steady() && output.rank() == 2
                                      ? cut_into_tiles(a, b, fusion, packs, output)
                                      : std::vector{Tile(a, b, fusion, packs, output)};
  parallel_for(std::ssize(tiles), tiles.front().output.size(), [&](int64_t begin, int64_t end) {
    for (const Tile& tile : std::span(tiles).subspan(begin, end - begin)) {
      fusion.run(*tile.plan, tile.a, tile.b, tile.output, tile.first_column);
    }
  });
  fusion.finish(output);
}

void conv(const Tensor& input, const Tensor& weight, const Window& window, int64_t groups,
          const Epilogue& epilogue, const Tensor& output) {
  if (input.dtype() == DType::kFloat32 && suits_winograd(weight, window, groups, output)) {
    winograd_conv(input, weight, window, epilogue, output);
    return;
  }
  const Fusion fusion(epilogue);
  PlanKey key = conv_key("conv", input, weight, window, groups, input.dtype());
  fusion.add_to(key);
  const auto plan = Plan::find(std::move(key), [&](dnnl::primitive_attr& attributes) {
    fusion.add_to(attributes);
    return ConvGeometry(input, weight, window, groups, output, type_of(input))
        .forward(kInference, fusion.bias_layout({output.dim(1)}), attributes);
  });
  fusion.run(*plan, input, plan->pack(weight), output);
  fusion.finish(output);
}

void conv_grad_input(const Tensor& gradient, const Tensor& weight, const Window& window,
                     int64_t groups, const Tensor& output) {
  const auto describe = [&](dnnl::primitive_attr& attributes) {
    const ConvGeometry conv(output, weight, window, groups, gradient, type_of(gradient));
    return dnnl::convolution_backward_data::primitive_desc(
        engine(), kDirect, conv.source, conv.weights, conv.destination, conv.strides, conv.gaps,
        conv.before, conv.after, conv.forward(dnnl::prop_kind::forward_training, {}, attributes),
        attributes);
  };
  const auto plan = Plan::find(
      conv_key("conv_grad_input", output, weight, window, groups, gradient.dtype()), describe);
  const Tensor packed = plan->pack(weight);
  plan->run({{DNNL_ARG_DIFF_DST, gradient.address()},
             {DNNL_ARG_WEIGHTS, packed.address()},
             {DNNL_ARG_DIFF_SRC, output.address()}});
}

void conv_grad_weight(const Tensor& input, const Tensor& gradient, const Window& window,
                      int64_t groups, const Tensor& output) {
  const auto describe = [&](dnnl::primitive_attr& attributes) {
    const ConvGeometry conv(input, output, window, groups, gradient, type_of(input));
    return dnnl::convolution_backward_weights::primitive_desc(
        engine(), kDirect, conv.source, Layout(conv.weights.get_dims(), kFloat, Tag::any),
        conv.destination, conv.strides, conv.gaps, conv.before, conv.after,
        conv.forward(dnnl::prop_kind::forward_training, {}, attributes), attributes);
  };
  Plan::find(conv_key("conv_grad_weight", input, output, window, groups, input.dtype()), describe)
      ->run_for_weight_gradient(
          {{DNNL_ARG_SRC, input.address()}, {DNNL_ARG_DIFF_DST, gradient.address()}}, output);
}

bool softmax(const Tensor& input, const Tensor& output) {
  Plan::find(PlanKey("softmax", input.shape()), [&](dnnl::primitive_attr& attributes) {
    const Layout rows = dense_layout(input.shape());
    return dnnl::softmax_forward::primitive_desc(
        engine(), kInference, dnnl::algorithm::softmax_accurate, rows, rows, 1, attributes);
  })->run({{DNNL_ARG_SRC, input.address()}, {DNNL_ARG_DST, output.address()}});
  return true;
}

bool layer_norm(const Tensor& input, const Tensor& scale, const Tensor& bias, float epsilon,
                const Tensor& output) {
  using enum dnnl::normalization_flags;
  const auto flags = (scale.defined() ? use_scale : none) | (bias.defined() ? use_shift : none);
  const auto describe = [&](dnnl::primitive_attr& attributes) {
    const Layout rows = dense_layout(input.shape());
    return dnnl::layer_normalization_forward::primitive_desc(engine(), kInference, rows, rows,
                                                             epsilon, flags, attributes);
  };
  Plan::find(PlanKey("layer_norm", input.shape(), flags, epsilon), describe)
      ->run({{DNNL_ARG_SRC, input.address()},
             {DNNL_ARG_SCALE, address_or_null(scale)},
             {DNNL_ARG_SHIFT, address_or_null(bias)},
             {DNNL_ARG_DST, output.address()}});
  return true;
}

}  // namespace wring::cpu
