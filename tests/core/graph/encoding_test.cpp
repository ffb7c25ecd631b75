#include "core/graph/encoding.h"

#include <gtest/gtest.h>

#include "core/files/onnx.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

TEST(Encoding, AViewKeepsItsValuesAndStrides) {
  const Tensor whole = reshape(iota(24), {2, 3, 4});
  for (const Tensor& view :
       {whole, permute(whole, {2, 0, 1}), slice(whole, 2, 1, 2), slice(whole, 1, 0, 0),
        broadcast_to(Tensor::scalar(2.5F), {9, 9}), Tensor::scalar(true),
        Tensor(whole.storage(), whole.dtype(), {3, 2}, {-4, 1}, 9)}) {
    const auto copy = decoded<Tensor>(encode(view));
    EXPECT_EQ(copy.dtype(), view.dtype());
    EXPECT_EQ(copy.shape(), view.shape());
    EXPECT_EQ(copy.strides(), view.strides());
    EXPECT_EQ(copy.to_vector<double>(), view.to_vector<double>());
  }
  EXPECT_FALSE(decoded<Tensor>(encode(Tensor())).defined());
}

TEST(Encoding, AModelStoresOnlyTheConstantsThatItsBaseLacks) {
  Model base = parse_onnx(R"(<ir_version: 8, opset_import: ["" : 17]>
    g (bool c) => (float[2] y) <float[2] kept = {1, 2}, float[2] changed = {3, 4}> {
      y = If(c) <then_branch = a () => (float[2] p) { p = Add(kept, changed) },
                 else_branch = b () => (float[2] q) { q = LeakyRelu<alpha = 0.5>(kept) }>
    })");
  Model model = base;
  model.graph.constants.at("changed") = Tensor::of<float>({5, 6});
  const BaseConstants constants(base);
  auto copy = decoded<Model>(encode(constants.left_out_of(model)));
  EXPECT_FALSE(copy.graph.constants.at("kept").defined());
  constants.put_back(copy);
  EXPECT_EQ(copy.graph.constants.at("kept").address(), base.graph.constants.at("kept").address());
  EXPECT_EQ(encode(copy), encode(model));
}

}  // namespace
}  // namespace wring
