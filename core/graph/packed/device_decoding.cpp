#include "core/graph/packed/device_decoding.h"

#include "core/graph/packed/codebook.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

// All are [blocks, groups or 1, weights of a group or 1].
class BlockReader {
 public:
  BlockReader(const PackedFormat& format, const Tensor& rows)
      : format_(format), blocks_(reshape(rows, {-1, format.block_bytes})) {}

  Tensor levels() const {
    const BlockScheme& scheme = format_.scheme;
    const Shape shape{blocks_.dim(0), -1, scheme.group};
    if (scheme.codebook != nullptr) {
      return reshape(magnitudes(*scheme.codebook), shape) * reshape(signs(*scheme.codebook), shape);
    }
    const auto level_of = [&](size_t code) {
      return code < scheme.levels.size() ? scheme.levels[code] : 0.0F;
    };
    return reshape(format_.codes.look_up(blocks_, level_of), shape);
  }

  Tensor factors(int at) const {
    const FactorType type = format_.scheme.factor_type;
    if (type == FactorType::kPowerOfTwo) {
      BitLayout exponent;
      exponent.add(0, 1, 8, [&](int /*value*/) { return BitLayout::Place{at, 0}; });
      return unsqueeze(exponent.look_up(blocks_, read_power_of_two), 2);
    }
    const DType stored = type == FactorType::kFloat16 ? DType::kFloat16 : DType::kFloat32;
    const Tensor bytes = Tensor::empty({blocks_.dim(0), static_cast<int64_t>(size_of(stored))},
                                       DType::kUInt8, blocks_.device());
    assign(bytes, slice(blocks_, 1, at, bytes.dim(1)));
    return cast({bytes.storage(), stored, {blocks_.dim(0), 1, 1}, {1, 1, 1}, 0}, DType::kFloat32);
  }

  Tensor multiples(const BitLayout& layout, int64_t least) const {
    const auto value_of = [&](uint8_t code) { return read_multiple(format_.scheme, least, code); };
    if (layout.is_empty()) return Tensor::scalar(value_of(0));
    return unsqueeze(layout.look_up(blocks_, value_of), 2);
  }

 private:
  Tensor numbers_in(const BitLayout& layout) const {
    return layout.look_up(blocks_, [](uint8_t code) { return static_cast<float>(code); });
  }

  static Tensor rows_of_table(const std::vector<float>& table, int64_t length, Tensor numbers) {
    return take(Tensor::of({std::ssize(table) / length, length}, table),
                cast(std::move(numbers), DType::kInt64), 0);
  }

  Tensor magnitudes(const Codebook& codebook) const {
    std::vector<float> table;
    for (const uint8_t code : std::span(codebook.codes_of(0), codebook.codes_of(codebook.size()))) {
      table.push_back(format_.scheme.levels[code]);
    }
    Tensor entries = numbers_in(format_.codes);
    if (!format_.high_bytes.is_empty())
      entries = std::move(entries) + numbers_in(format_.high_bytes) * 256;
    return rows_of_table(table, codebook.length(), std::move(entries));
  }

  Tensor signs(const Codebook& codebook) const {
    std::vector<float> table;
    for (int stored = 0; stored <= UINT8_MAX; ++stored) {
      const unsigned negatives = codebook.all_signs(stored);
      for (int k = 0; k < Codebook::kSignsTogether; ++k)
        table.push_back(negatives >> k & 1U ? -1 : 1);
    }
    return rows_of_table(table, Codebook::kSignsTogether, numbers_in(format_.signs));
  }

  const PackedFormat& format_;
  Tensor blocks_;
};

}  // namespace

Tensor decode_on_device(const PackedFormat& format, const Tensor& rows) {
  const BlockScheme& scheme = format.scheme;
  const BlockReader reader(format, rows);
  const Tensor factors = reader.factors(format.factor_at);
  Tensor weights =
      reader.levels() * (factors * reader.multiples(format.multiples, scheme.multiples.lowest));
  if (scheme.has_offsets()) {
    const Tensor units = scheme.has_zero_points ? factors : reader.factors(format.offset_factor_at);
    weights = std::move(weights) +
              units * scheme.offset_sign *
                  reader.multiples(format.offset_multiples, least_offset_multiple(scheme));
  }
  return reshape(weights, {rows.dim(0), -1});
}

}  // namespace wring
