#include <cmath>

#include "core/base/error.h"
#include "core/tensor/math.h"
#include "tests/support/tensors.h"

namespace wring::test {
namespace {

constexpr int kTrials = 100;

class Reduce : public DeviceTest {
 protected:
  template <typename T>
  void expect_sum_and_extremes(const Shape& shape, const std::vector<int64_t>& axes) {
    const Tensor x = random_.view<T>(shape);
    Shape kept = shape;
    for (const int64_t axis : axes) kept[axis] = 1;
    std::vector<T> sums(element_count(kept), 0);
    std::vector<T> least(sums.size(), 99);
    std::vector<T> greatest(sums.size(), -99);
    std::vector<T> widest(sums.size(), 0);
    const std::vector<T> values = elements<T>(x);
    for (const Shape& index : all_indices(shape)) {
      const T value = values[position_of(index, shape)];
      const int64_t to = position_of(index, kept);
      sums[to] += value;
      least[to] = std::min(least[to], value);
      greatest[to] = std::max(greatest[to], value);
      widest[to] = std::max(widest[to], std::abs(value));
    }
    ASSERT_EQ(reduce(ReduceOp::kSum, x, axes).shape(), kept);
    ASSERT_EQ(elements<T>(reduce(ReduceOp::kSum, x, axes)), sums);
    ASSERT_EQ(elements<T>(reduce(ReduceOp::kMin, x, axes, false)), least);
    ASSERT_EQ(elements<T>(reduce(ReduceOp::kMax, x, axes, false)), greatest);
    ASSERT_EQ(elements<T>(reduce(ReduceOp::kAbsMax, x, axes, false)), widest);
  }

  RandomTensors random_{3, device()};
};
WRING_TEST_ON_DEVICES(Reduce);

TEST_P(Reduce, MatchesNaiveLoopsOverAnyAxes) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Shape shape = random_.shape();
    std::vector<int64_t> axes = random_.order(std::ssize(shape));
    axes.resize(random_.between(0, std::ssize(shape)));
    expect_sum_and_extremes<float>(shape, axes);
    expect_sum_and_extremes<int32_t>(shape, axes);
  }
  for (int trial = 0; trial < 8; ++trial) expect_sum_and_extremes<float>({3, 1100}, {trial % 2});
}

TEST_P(Reduce, ThreadsShareLongReductions) {
  set_cpu_threads(3);
  for (const Shape& shape : {Shape{2, 140'001, 1}, {2, 30'001, 5}, {1, 131, 1100}}) {
    const Tensor x = row_major(random_.view<float>(shape));
    const std::vector<float> values = x.to_vector<float>();
    std::vector<float> sums(shape[0] * shape[2]);
    for (int64_t i = 0; i < x.size(); ++i) {
      sums[i / (shape[1] * shape[2]) * shape[2] + i % shape[2]] += values[i];
    }
    EXPECT_EQ(elements<float>(reduce(ReduceOp::kSum, x, {1})), sums);
  }
  set_cpu_threads(1);
}

TEST_P(Reduce, ArgMaxFindsTheFirstMaximum) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const Tensor x = random_.view<float>(random_.shape(1), 0, 9);
    const int64_t axis = random_.between(0, x.rank() - 1);
    const std::vector<float> values = elements<float>(swap_axes(x, axis, -1));
    Shape expected;
    for (auto row = values.begin(); row != values.end(); row += x.dim(axis)) {
      expected.push_back(std::max_element(row, row + x.dim(axis)) - row);
    }
    ASSERT_EQ(elements<int64_t>(swap_axes(reduce(ReduceOp::kArgMax, x, {axis}), axis, -1)),
              expected);
    ASSERT_EQ(elements<int64_t>(swap_axes(reduce(ReduceOp::kArgMin, x * -1.0, {axis}), axis, -1)),
              expected);
  }
}

TEST_P(Reduce, SumsOfMillionsStayAccurate) {
  const Tensor x = full({1 << 21, 2}, 0.1F, DType::kFloat32, device());
  EXPECT_FLOAT_EQ(mean(x, {0, 1}).item<float>(), 0.1F);
  EXPECT_FLOAT_EQ(mean(x, {0}).to_vector<float>()[1], 0.1F);
}

TEST_P(Reduce, NanWinsWhereverItIs) {
  for (const int64_t position : {0, 17, 64, 69}) {
    const Tensor x = full({70, 70}, 1, DType::kFloat32, device());
    assign(slice(slice(x, 0, position, 1), 1, position, 1), Tensor::scalar(NAN));
    for (const int64_t axis : {0, 1}) {
      EXPECT_TRUE(std::isnan(reduce(ReduceOp::kMin, x, {axis}).to_vector<float>()[position]));
      EXPECT_TRUE(std::isnan(reduce(ReduceOp::kMax, x, {axis}).to_vector<float>()[position]));
      EXPECT_EQ(reduce(ReduceOp::kArgMax, x, {axis}).to_vector<int64_t>()[position], position);
    }
  }
}

TEST_P(Reduce, NoElementsGiveTheIdentity) {
  const auto of_none = [](ReduceOp op, DType dtype) {
    return reduce(op, Tensor::empty({0}, dtype, device()), {0});
  };
  EXPECT_EQ(of_none(ReduceOp::kSum, DType::kFloat32).item<float>(), 0);
  EXPECT_EQ(of_none(ReduceOp::kProduct, DType::kInt32).item<float>(), 1);
  EXPECT_EQ(of_none(ReduceOp::kMax, DType::kFloat16).item<float>(), -INFINITY);
  EXPECT_EQ(of_none(ReduceOp::kMin, DType::kInt8).item<int64_t>(), 127);
  EXPECT_EQ(of_none(ReduceOp::kMin, DType::kInt64).item<int64_t>(), INT64_MAX);
  EXPECT_FALSE(of_none(ReduceOp::kMax, DType::kBool).item<bool>());
  EXPECT_THROW(of_none(ReduceOp::kArgMax, DType::kFloat32), InputError);
}

class Indexing : public DeviceTest {};
WRING_TEST_ON_DEVICES(Indexing);

TEST_P(Indexing, GatherAndScatterMatchNaiveLoops) {
  RandomTensors random(4, device());
  for (int trial = 0; trial < kTrials; ++trial) {
    const Tensor x = random.view<float>(random.shape(1));
    const int64_t axis = random.between(0, x.rank() - 1);
    const int64_t size = x.dim(axis);
    Shape shape = x.shape();
    shape[axis] = random.between(0, 5);
    Shape index_shape = shape;
    for (int64_t other = 0; other < x.rank(); ++other) {
      if (other != axis && random.one_in(2)) index_shape[other] = 1;
    }
    const Tensor indices = random.view<int32_t>(index_shape, -size, size - 1);
    const Tensor updates = random.view<float>(shape);

    const std::vector<float> values = elements<float>(x);
    const std::vector<float> news = elements<float>(updates);
    const std::vector<int32_t> targets = elements<int32_t>(indices);
    std::vector<float> gathered;
    std::vector<float> assigned = values;
    std::vector<float> added = values;
    for (Shape index : all_indices(shape)) {
      const float update = news[position_of(index, shape)];
      index[axis] = (targets[position_of(index, index_shape)] + size) % size;
      const int64_t position = position_of(index, x.shape());
      gathered.push_back(values[position]);
      assigned[position] = update;
      added[position] += update;
    }
    ASSERT_EQ(elements<float>(gather(x, indices, axis)), gathered);
    ASSERT_EQ(elements<float>(scatter(ScatterOp::kAssign, x, indices, updates, axis)), assigned);
    ASSERT_EQ(elements<float>(scatter(ScatterOp::kAdd, x, indices, updates, axis)), added);
    ASSERT_EQ(elements<float>(x), values);
  }
}

TEST_P(Indexing, TakeReplacesAnAxisWithThoseOfTheIndices) {
  const Tensor table = reshape(iota(6, device()), {3, 2});
  const Tensor rows = take(table, Tensor::of<int64_t>({2, 1}, {-1, 0}), 0);
  EXPECT_EQ(rows.shape(), (Shape{2, 1, 2}));
  EXPECT_EQ(elements<int64_t>(rows), (Shape{4, 5, 0, 1}));
  const Tensor column = take(table, Tensor::scalar(1), -1);
  EXPECT_EQ(column.shape(), Shape{3});
  EXPECT_EQ(elements<int64_t>(column), (Shape{1, 3, 5}));
  EXPECT_THROW(take(table, Tensor::scalar(3), 0), InputError);
  EXPECT_THROW(take(table, Tensor::scalar(-4), 0), InputError);
  EXPECT_THROW(take(table, Tensor::scalar(1.0F), 0), InputError);
}

}  // namespace
}  // namespace wring::test
