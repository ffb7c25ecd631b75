#include "compression/train/tuned_blocks.h"

#include <algorithm>
#include <array>

#include "core/base/arithmetic.h"
#include "core/tensor/autodiff.h"
#include "core/tensor/cpu/threads.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr std::array kFactorKinds{&BlockCodes::factors, &BlockCodes::offset_factors};

size_t count_factor_kinds(const BlockScheme& scheme) { return scheme.has_offset_factors() ? 2 : 1; }

// Some rows of a packed matrix.
struct CodedRows {
  // The same rows of another matrix.
  Tensor of(const Tensor& all) const { return slice(all, 0, first, count); }

  void set_factors(const Tensors& values) {
    for (size_t kind = 0; kind < values.size(); ++kind) {
      Tensor& factors = coded.*kFactorKinds.at(kind);
      assign(factors, of(values[kind]));
      for (float& each : factors.mutable_values<float>()) {
        each = storable_factor(scheme.factor_type, each);
      }
    }
  }

  // How each weight changes with its block's factor of one kind.
  Tensor slopes(size_t kind) const {
    BlockCodes unit = coded;
    for (size_t each = 0; each < kFactorKinds.size(); ++each) {
      unit.*kFactorKinds.at(each) =
          full(coded.factors.shape(), each == kind ? 1 : 0, DType::kFloat32);
    }
    return weights_of(scheme, unit);
  }

  Tensor sums_by_block(const Tensor& terms) const {
    return reduce(ReduceOp::kSum, reshape(terms, {count, -1, scheme.block}), {2}, false);
  }

  const BlockScheme& scheme;
  int64_t first;
  int64_t count;
  BlockCodes coded;
};

// In runs that stay in the cache, on all of the calling thread's threads.
void for_each_run_of_rows(const PackedMatrix& matrix, const std::function<void(CodedRows)>& visit) {
  constexpr int64_t kWeightsOfRun = int64_t{1} << 16U;
  const Shape shape = matrix.shape();
  const int64_t rows = divide_up(kWeightsOfRun, shape[1]);
  cpu::parallel_for(divide_up(shape[0], rows), kWeightsOfRun, [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * rows; first < end * rows; first += rows) {
      const int64_t count = std::min(rows, shape[0] - first);
      visit({matrix.format->scheme, first, count,
             matrix.format->unpack(slice(matrix.bytes, 0, first, count))});
    }
  });
}

Tensors room_for_factors(const PackedMatrix& matrix) {
  const BlockScheme& scheme = matrix.format->scheme;
  const Shape shape = matrix.shape();
  Tensors room(count_factor_kinds(scheme));
  for (Tensor& each : room) {
    each = Tensor::empty({shape[0], shape[1] / scheme.block}, DType::kFloat32);
  }
  return room;
}

// Looked-up rows come with more axes.
Tensor as_rows_on_host(const Tensor& x) {
  return reshape(to_device(detach(x), host()), {-1, x.dim(-1)});
}

class TunedUnpacking final : public TrainingNode {
 public:
  explicit TunedUnpacking(const PackedFormat& format) : format_(format) {}

  Tensors forward(Tensors& inputs, MicroBatch& /*batch*/) override {
    const PackedMatrix matrix{&format_, as_rows_on_host(inputs[0])};
    const Tensors factors(inputs.begin() + 1, inputs.end());
    Tensors values(factors.size());
    std::ranges::transform(factors, values.begin(), as_rows_on_host);
    const Tensor weights = Tensor::empty(matrix.shape(), DType::kFloat32);
    for_each_run_of_rows(matrix, [&](CodedRows rows) {
      rows.set_factors(values);
      assign(rows.of(weights), weights_of(rows.scheme, rows.coded));
    });
    Shape shape = inputs[0].shape();
    shape.back() = weights.dim(1);
    return single(with_gradient(to_device(reshape(weights, shape), factors[0].device()), factors,
                                [matrix, own = factors[0].shape()](const Tensor& gradient) {
                                  return gradients_of(matrix, as_rows_on_host(gradient), own);
                                }));
  }

  void store(Model& /*model*/) const override {}

 private:
  static Tensors gradients_of(const PackedMatrix& matrix, const Tensor& of_weights,
                              const Shape& shape) {
    Tensors gradients = room_for_factors(matrix);
    for_each_run_of_rows(matrix, [&](const CodedRows& rows) {
      for (size_t kind = 0; kind < gradients.size(); ++kind) {
        assign(rows.of(gradients[kind]),
               rows.sums_by_block(rows.slopes(kind) * rows.of(of_weights)));
      }
    });
    for (Tensor& gradient : gradients) gradient = reshape(gradient, shape);
    return gradients;
  }

  const PackedFormat& format_;
};

}  // namespace

TunedFactors factors_to_tune(const PackedMatrix& matrix) {
  TunedFactors factors{room_for_factors(matrix), room_for_factors(matrix)};
  for_each_run_of_rows(matrix, [&](const CodedRows& rows) {
    for (size_t kind = 0; kind < factors.values.size(); ++kind) {
      assign(rows.of(factors.values[kind]), rows.coded.*kFactorKinds.at(kind));
    }
    if (!rows.scheme.has_offset_factors()) {
      assign(rows.of(factors.units[0]), map(MapOp::kAbs, rows.coded.factors));
      return;
    }
    const auto length = [&](Tensor weights) {
      return map(MapOp::kSqrt, rows.sums_by_block(map(MapOp::kSquare, std::move(weights))));
    };
    const Tensor of_weights = length(weights_of(rows.scheme, rows.coded));
    for (size_t kind = 0; kind < factors.units.size(); ++kind) {
      // Slopes are whole numbers. Where all are 0, so is the gradient.
      assign(rows.of(factors.units[kind]),
             of_weights / map(MapOp::kMax, length(rows.slopes(kind)), Tensor::scalar(1.0F)));
    }
  });
  return factors;
}

std::shared_ptr<TrainingNode> make_tuned_unpacking(const PackedFormat& format) {
  return std::make_shared<TunedUnpacking>(format);
}

Tensor packed_with_factors(const PackedMatrix& matrix, const Tensors& values) {
  Tensor bytes = Tensor::empty(matrix.bytes.shape(), DType::kUInt8);
  for_each_run_of_rows(matrix, [&](CodedRows rows) {
    rows.set_factors(values);
    assign(rows.of(bytes), matrix.format->pack(rows.coded));
  });
  return bytes;
}

}  // namespace wring
