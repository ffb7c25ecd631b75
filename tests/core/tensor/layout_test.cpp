#include "core/tensor/layout.h"

#include <cstring>
#include <utility>

#include "core/base/error.h"
#include "core/tensor/cpu/block_pool.h"
#include "tests/support/tensors.h"

namespace wring::test {
namespace {

constexpr int kLayoutTrials = 150;

class Layout : public DeviceTest {
 protected:
  template <typename T>
  void expect_copies_keep_elements(const Shape& shape) {
    const Tensor x = random_.view<T>(shape);
    const Tensor destination = Tensor::empty(shape, x.dtype(), device());
    assign(destination, x);
    const std::vector<T> expected = elements<T>(x);
    ASSERT_EQ(elements<T>(destination), expected) << to_string(shape);
    ASSERT_EQ(elements<T>(channels_last(x)), expected) << to_string(shape);
    ASSERT_EQ(x.to_vector<T>(), expected) << to_string(shape);
  }

  RandomTensors random_{1, device()};
};
WRING_TEST_ON_DEVICES(Layout);

TEST_P(Layout, CopiesKeepElementsOfEveryWidth) {
  for (int trial = 0; trial < kLayoutTrials / 3; ++trial) {
    expect_copies_keep_elements<uint8_t>(random_.shape());
    expect_copies_keep_elements<int16_t>(random_.shape());
    expect_copies_keep_elements<float>(random_.shape());
    expect_copies_keep_elements<double>(random_.shape());
  }
}

TEST_P(Layout, TransposesAcrossManyTiles) {
  for (const Shape& shape : {Shape{2, 70, 131}, Shape{1, 3, 2100}, Shape{2, 2100, 5}}) {
    const Tensor x = reshape(cast(iota(element_count(shape), device()), DType::kFloat32), shape);
    const Tensor moved = channels_last(x);
    EXPECT_EQ(moved.strides()[1], 1);
    EXPECT_EQ(elements<float>(moved), elements<float>(x));
    EXPECT_EQ(elements<float>(row_major(moved)), elements<float>(x));
  }
}

TEST_P(Layout, ReshapeKeepsRowMajorOrder) {
  for (int trial = 0; trial < kLayoutTrials; ++trial) {
    const Tensor x = random_.view<float>(random_.shape());
    Shape shape;
    for (int64_t rest = x.size(); rest > 1;) {
      const int64_t size = random_.one_in(6) ? rest : random_.between(1, 6);
      if (rest % size != 0) continue;
      shape.push_back(size);
      rest /= size;
    }
    ASSERT_EQ(elements<float>(reshape(x, shape)), elements<float>(x));
  }
}

TEST_P(Layout, ReshapeCopiesOnlyWhenItMust) {
  const Tensor x = channels_last(full({2, 6, 4, 5}, 1, DType::kFloat32, device()));
  EXPECT_EQ(reshape(x, {2, 6, -1}).storage(), x.storage());
  EXPECT_EQ(reshape(x, {2, 3, 2, 1, 10, 2}).storage(), x.storage());
  EXPECT_NE(reshape(x, {2, -1}).storage(), x.storage());
}

TEST_P(Layout, PadAddsAndCrops) {
  for (int trial = 0; trial < kLayoutTrials; ++trial) {
    const Tensor x = random_.view<float>(random_.shape());
    Shape before;
    Shape after;
    for (const int64_t size : x.shape()) {
      before.push_back(random_.between(-size, 2));
      after.push_back(random_.between(std::max<int64_t>(-2, -size - before.back()), 2));
    }
    const Tensor padded = pad(x, before, after, Tensor::scalar(99.0));
    const std::vector<float> values = elements<float>(x);
    std::vector<float> expected;
    for (Shape index : all_indices(padded.shape())) {
      bool inside = true;
      for (int64_t axis = 0; axis < x.rank(); ++axis) {
        ASSERT_EQ(padded.dim(axis), before[axis] + x.dim(axis) + after[axis]);
        index[axis] -= before[axis];
        inside = inside && index[axis] >= 0 && index[axis] < x.dim(axis);
      }
      expected.push_back(inside ? values[position_of(index, x.shape())] : 99);
    }
    ASSERT_EQ(elements<float>(padded), expected);
  }
}

TEST_P(Layout, ConcatenateUndoesSlicing) {
  for (int trial = 0; trial < kLayoutTrials; ++trial) {
    const Tensor x = random_.view<float>(random_.shape(1));
    const int64_t axis = random_.between(-x.rank(), x.rank() - 1);
    const int64_t cut = random_.between(0, x.dim(axis));
    const Tensors parts = {slice(x, axis, 0, cut),
                           row_major(slice(x, axis, cut, x.dim(axis) - cut))};
    ASSERT_EQ(elements<float>(concatenate(parts, axis)), elements<float>(x));
  }
}

TEST_P(Layout, ResultsStayChannelsLast) {
  const Tensor x = channels_last(full({1, 6, 4, 5}, 1, DType::kFloat32, device()));
  const Tensor bias = along_axis(full({6}, 1, DType::kFloat32), 1, 4);
  for (const Tensor& result :
       {bias + x, cast(x, DType::kInt8), concatenate({x, x}, 0), concatenate({x, x}, 1),
        pad(slice(x, 2, 0, 1), {0, 0, 1, 1}, {0, 0, 1, 1}, Tensor::scalar(0.0F)),
        take(x, iota(3), 2), reduce(ReduceOp::kMax, x, {2})}) {
    EXPECT_EQ(channels_last(result).storage(), result.storage()) << to_string(result.shape());
  }
}

TEST_P(Layout, AssignReadsAnOverlappingSourceFirst) {
  const Tensor x = iota(5, device());
  assign(x, slice(x, 0, 4, 5, -1));
  EXPECT_EQ(elements<int64_t>(x), (Shape{4, 3, 2, 1, 0}));
}

TEST_P(Layout, RefusesArgumentsThatDoNotFit) {
  const Tensor x = full({2, 3}, 0, DType::kFloat32, device());
  EXPECT_THROW(reshape(x, {4, -1}), InputError);
  EXPECT_THROW(reshape(x, {-1, -1}), InputError);
  EXPECT_THROW(reshape(x, {0, -1}), InputError);
  EXPECT_THROW(permute(x, {0, 0}), InputError);
  EXPECT_THROW(broadcast_to(x, {3}), InputError);
  EXPECT_THROW(squeeze(x, 0), InputError);
  EXPECT_THROW(slice(x, 1, 1, 2, 2), InputError);
  EXPECT_THROW(slice(x, 1, 1, 3, INT64_MAX), InputError);
  EXPECT_THROW(slice(x, 2, 0, 1), InputError);
  EXPECT_THROW(concatenate({x, swap_axes(x, 0, 1)}, 0), InputError);
  EXPECT_THROW(pad(x, {-2, 0}, {-1, 0}, Tensor::scalar(0.0F)), InputError);
  EXPECT_THROW(x.item<float>(), InputError);
  EXPECT_THROW(Tensor().item<float>(), InputError);
  EXPECT_THROW(Tensor::empty({-1}, DType::kFloat32, device()), InputError);
  EXPECT_THROW(Tensor::empty({1LL << 40, 1LL << 40}, DType::kFloat32, device()), InputError);
}

TEST(Tensor, BorrowsAlignedMemoryAndCopiesTheRest) {
  const auto memory = std::make_shared<std::vector<float>>(4, 1.0F);
  const Tensor aligned = Tensor::borrow(memory, memory->data(), {4}, DType::kFloat32);
  EXPECT_EQ(aligned.address(), memory->data());
  EXPECT_THROW(assign(aligned, Tensor::scalar(0.0F)), Error);
  const char* odd = reinterpret_cast<const char*>(memory->data()) + 1;
  const Tensor copied = Tensor::borrow(memory, odd, {2}, DType::kFloat32);
  EXPECT_NE(copied.address(), odd);
  EXPECT_EQ(std::memcmp(copied.address(), odd, 8), 0);
}

TEST(Storage, KeepsDerivedValuesOnlyOnceFrozen) {
  Storage storage(host(), 4);
  const auto make = [] { return std::make_shared<int>(); };
  EXPECT_NE(storage.derived("a", make), storage.derived("a", make));
  storage.freeze();
  EXPECT_EQ(storage.derived("a", make), storage.derived("a", make));
  EXPECT_NE(storage.derived("a", make), storage.derived("b", make));
}

// Allocates as a chain of layers does: each block is released once the next exists.
void run_chain(cpu::BlockPool& pool, const std::vector<size_t>& sizes) {
  void* previous = pool.allocate(sizes[0]);
  for (size_t i = 1; i < sizes.size(); ++i) {
    pool.release(std::exchange(previous, pool.allocate(sizes[i])), sizes[i - 1]);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(previous) % 64, 0);
  }
  pool.release(previous, sizes.back());
}

TEST(BlockPool, SecondPassTakesNoNewMemory) {
  cpu::BlockPool pool;
  const std::vector<size_t> sizes = {4816896, 25690112, 6422528, 38535168, 3211264, 100, 802816};
  run_chain(pool, sizes);
  const size_t held = pool.held_bytes();
  EXPECT_GT(held, 38535168);
  run_chain(pool, sizes);
  EXPECT_EQ(pool.held_bytes(), held);
}

TEST(BlockPool, ResultsDoNotKeepTheRoomOfLargerTemporaries) {
  constexpr size_t kBytes = size_t{1} << 18U;
  for (const size_t times : {2, 4}) {
    cpu::BlockPool pool;
    std::vector<void*> results(16);
    for (void*& kept : results) {
      pool.release(pool.allocate(kBytes * times), kBytes * times);
      kept = pool.allocate(kBytes);
    }
    EXPECT_EQ(pool.held_bytes(), kBytes * (results.size() + times));
    for (void* kept : results) pool.release(kept, kBytes);
  }
}

TEST(BlockPool, StaysBoundedAsShapesGrow) {
  cpu::BlockPool pool;
  for (size_t bytes = 1 << 20; bytes < 100 << 20; bytes += bytes / 20) {
    run_chain(pool, {bytes, bytes});
    ASSERT_LE(pool.held_bytes(), 5 * bytes + (32 << 20));
  }
}

}  // namespace
}  // namespace wring::test
