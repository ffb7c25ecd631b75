#include "core/tensor/cpu/product_timing.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <unordered_map>

#include "core/base/error.h"
#include "core/base/stopwatch.h"
#include "core/tensor/cpu/plan.h"
#include "core/tensor/cpu/threads.h"

namespace wring::cpu {
namespace {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

constexpr int kFewestRounds = 5;
constexpr double kLeastSeconds = 0.2;

// Every byte alike, which as a float32 is about 0.01: never a slow denormal.
dnnl::memory filled(const Layout& layout) {
  dnnl::memory memory(layout, engine());
  std::memset(memory.get_data_handle(), 0x3C, layout.get_size());
  return memory;
}

Type activation_type(const Product& product) { return product.is_integer ? Type::u8 : Type::f32; }
Type weight_type(const Product& product) { return product.is_integer ? Type::s8 : Type::f32; }

dnnl::primitive_desc describe_matmul(const Product& product,
                                     const dnnl::primitive_attr& attributes) {
  Shape left = product.input;
  Shape right = product.weight;
  if (right.size() == 1) right.push_back(1);
  if (right.size() == 2) left = {element_count(left) / left.back(), left.back()};
  const size_t rank = std::max(left.size(), right.size());
  left.insert(left.begin(), rank - left.size(), 1);
  right.insert(right.begin(), rank - right.size(), 1);
  Shape result = left;
  for (size_t axis = 0; axis + 2 < rank; ++axis) result[axis] = std::max(left[axis], right[axis]);
  result.back() = right.back();
  return dnnl::matmul::primitive_desc(
      engine(), {left, activation_type(product), dense_layout(left).get_strides()},
      {right, weight_type(product), Tag::any}, dense_layout(result), attributes);
}

dnnl::primitive_desc describe_conv(const Product& product, const dnnl::primitive_attr& attributes) {
  const bool is_transposed = product.kind == Product::Kind::kConvTranspose;
  const Shape& wide = is_transposed ? product.output : product.input;
  const Shape& narrow = is_transposed ? product.input : product.output;
  Shape strides;
  Shape gaps;
  Shape before;
  Shape after;
  for (size_t axis = 2; axis < wide.size(); ++axis) {
    strides.push_back(product.strides.empty() ? 1 : product.strides[axis - 2]);
    gaps.push_back(product.dilations.empty() ? 0 : product.dilations[axis - 2] - 1);
    const int64_t reach =
        (narrow[axis] - 1) * strides.back() + (product.weight[axis] - 1) * (gaps.back() + 1) + 1;
    before.push_back(std::max<int64_t>(reach - wide[axis] + 1, 0) / 2);
    after.push_back(reach - wide[axis] - before.back());
    if (!is_transposed) after.back() = std::max<int64_t>(after.back(), 0);
  }
  Shape filters = product.weight;
  filters[0] = product.output[1] / product.groups;
  filters[1] = product.input[1] / product.groups;
  if (product.groups > 1) filters.insert(filters.begin(), product.groups);

  const Tag channels_last = std::array{Tag::nwc, Tag::nhwc, Tag::ndhwc}.at(wide.size() - 3);
  const Layout source(product.input, activation_type(product), channels_last);
  const Layout weights(filters, weight_type(product), Tag::any);
  const Layout destination(product.output, activation_type(product), channels_last);
  constexpr auto kInference = dnnl::prop_kind::forward_inference;
  if (is_transposed) {
    return dnnl::deconvolution_forward::primitive_desc(
        engine(), kInference, dnnl::algorithm::deconvolution_direct, source, weights, destination,
        strides, gaps, before, after, attributes);
  }
  return dnnl::convolution_forward::primitive_desc(
      engine(), kInference, dnnl::algorithm::convolution_direct, source, weights, destination,
      strides, gaps, before, after, attributes);
}

dnnl::primitive_desc describe(const Product& product) {
  dnnl::primitive_attr attributes;
  if (product.is_integer) attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 0);
  try {
    return product.kind == Product::Kind::kMatMul ? describe_matmul(product, attributes)
                                                  : describe_conv(product, attributes);
  } catch (const dnnl::error& error) {
    throw Error("oneDNN has no kernel for {} by {}: {}", to_string(product.input),
                to_string(product.weight), error.what());
  }
}

// Each product has its own weights, as in a model, and all share two buffers of activations.
class Sequence {
 public:
  explicit Sequence(const std::vector<dnnl::primitive_desc>& descriptions) {
    size_t largest = 1;
    for (const dnnl::primitive_desc& each : descriptions) {
      largest = std::max({largest, each.src_desc().get_size(), each.dst_desc().get_size()});
    }
    const Layout buffer({static_cast<int64_t>(largest)}, Type::u8, Tag::a);
    source_ = filled(buffer);
    destination_ = filled(buffer);
    const dnnl::memory scale = filled(dense_layout({1}));
    for (const dnnl::primitive_desc& each : descriptions) {
      calls_.emplace_back(
          dnnl::primitive(each),
          Arguments{{DNNL_ARG_SRC, {each.src_desc(), engine(), source_.get_data_handle()}},
                    {DNNL_ARG_WEIGHTS, filled(each.weights_desc())},
                    {DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, scale},
                    {DNNL_ARG_DST, {each.dst_desc(), engine(), destination_.get_data_handle()}}});
    }
  }

  double run() {
    const Stopwatch stopwatch;
    for (const auto& [primitive, arguments] : calls_) primitive.execute(stream_, arguments);
    stream_.wait();
    return stopwatch.seconds();
  }

 private:
  using Arguments = std::unordered_map<int, dnnl::memory>;
  dnnl::stream stream_{engine()};
  dnnl::memory source_;
  dnnl::memory destination_;
  std::vector<std::pair<dnnl::primitive, Arguments>> calls_;
};

}  // namespace

ProductTiming time_products(const std::vector<Product>& products) {
  threads();  // so that oneDNN plans for as many
  ProductTiming timing;
  std::vector<dnnl::primitive_desc> descriptions;
  for (const Product& product : products) {
    const std::string kernel = descriptions.emplace_back(describe(product)).impl_info_str();
    if (std::ranges::count(timing.kernels, kernel) == 0) timing.kernels.push_back(kernel);
  }
  Sequence sequence(descriptions);
  timing.seconds = HUGE_VAL;
  const Stopwatch stopwatch;
  for (int round = 0; round < kFewestRounds || stopwatch.seconds() < kLeastSeconds; ++round) {
    timing.seconds = std::min(timing.seconds, sequence.run());
  }
  return timing;
}

}  // namespace wring::cpu
