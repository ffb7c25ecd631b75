#include <cstring>

#include "core/tensor/cpu/cursor.h"
#include "core/tensor/cpu/primitives.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/functors.h"
#include "core/tensor/strides.h"

namespace wring::cpu {
namespace {

// Pairs each element of `listed` with the element of `indexed` that its index selects. Gathering
// copies from the second to the first, and scattering the other way.
class Pairing {
 public:
  Pairing(const Tensor& listed, const Tensor& indices, const Tensor& indexed, int64_t axis)
      : index_stride_(indexed.strides()[axis]) {
    Shape strides = indexed.strides();
    strides[axis] = 0;
    views_ = {
        listed, indices,
        Tensor(indexed.storage(), indexed.dtype(), listed.shape(), strides, indexed.offset())};
    merge_axes(views_);
    for (int64_t i = 0; i < views_[0].rank(); ++i) {
      rows_.push_back({views_[0].dim(i),
                       {views_[0].strides()[i], views_[1].strides()[i], views_[2].strides()[i]}});
    }
    row_ = rows_.back();
    rows_.pop_back();
  }

  int64_t row_count() const { return views_[0].size() / row_.size; }
  int64_t row_length() const { return row_.size; }

  // Calls visit(listed, indexed, count) on runs of consecutive elements, for rows [begin, end).
  template <typename T, typename Visitor>
  void for_each_run(int64_t begin, int64_t end, const Visitor& visit) const {
    auto* all_listed = static_cast<T*>(views_[0].address());
    const auto* all_indices = static_cast<const int64_t*>(views_[1].address());
    auto* all_indexed = static_cast<T*>(views_[2].address());
    const auto [listed_step, indices_step, indexed_step] = row_.strides;
    const bool whole_rows = listed_step == 1 && indices_step == 0 && indexed_step == 1;
    Cursor<3> cursor(rows_, begin);
    for (int64_t row = begin; row < end; ++row, cursor.advance()) {
      T* listed = all_listed + cursor.offset(0);
      const int64_t* indices = all_indices + cursor.offset(1);
      T* indexed = all_indexed + cursor.offset(2);
      if (whole_rows) {
        visit(listed, indexed + *indices * index_stride_, row_.size);
        continue;
      }
      for (int64_t i = 0; i < row_.size; ++i) {
        visit(listed + i * listed_step,
              indexed + i * indexed_step + indices[i * indices_step] * index_stride_, 1);
      }
    }
  }

 private:
  int64_t index_stride_;
  Tensors views_;
  std::vector<Cursor<3>::Axis> rows_;
  Cursor<3>::Axis row_{};
};

template <typename T, typename Reduction>
void combine_into_indexed(const Pairing& pairing) {
  pairing.for_each_run<T>(0, pairing.row_count(), [](const T* from, T* to, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] = static_cast<T>(Reduction::combine(to[i], from[i]));
  });
}

}  // namespace

void gather(const Tensor& input, const Tensor& indices, int64_t axis, const Tensor& output) {
  const Pairing pairing(output, indices, input, axis);
  parallel_for(pairing.row_count(), pairing.row_length(), [&](int64_t begin, int64_t end) {
    scalar::visit_bits_type(output.dtype(), [&]<typename T>(T) {
      pairing.for_each_run<T>(begin, end, [](T* to, const T* from, int64_t count) {
        std::memcpy(to, from, count * sizeof(T));
      });
    });
  });
}

// On one thread, so that updates of the same element apply in the order of their positions.
void scatter(ScatterOp op, const Tensor& updates, const Tensor& indices, int64_t axis,
             const Tensor& output) {
  const Pairing pairing(updates, indices, output, axis);
  if (op == ScatterOp::kAssign) {
    scalar::visit_bits_type(output.dtype(), [&]<typename T>(T) {
      pairing.for_each_run<T>(0, pairing.row_count(), [](const T* from, T* to, int64_t count) {
        std::memcpy(to, from, count * sizeof(T));
      });
    });
    return;
  }
  scalar::visit_compute_type(output.dtype(), [&]<typename T>(T) {
    scalar::visit_reduction<T>(
        op, [&]<typename Reduction>(Reduction) { combine_into_indexed<T, Reduction>(pairing); });
  });
}

}  // namespace wring::cpu
