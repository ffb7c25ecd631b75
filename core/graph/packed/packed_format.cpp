#include "core/graph/packed/packed_format.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/base/error.h"
#include "core/graph/packed/bit_rows.h"
#include "core/graph/packed/codebook.h"
#include "core/graph/packed/device_decoding.h"
#include "core/graph/pieces.h"
#include "core/tensor/bit_fields.h"
#include "core/tensor/convert.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

constexpr int kExponentBias = 127;

// Eight bytes are moved at once, as the bytes of a word.
using Word = uint64_t;
constexpr int kWordBytes = sizeof(Word);
constexpr Word kEachByte = 0x0101'0101'0101'0101;

Word word_at(const uint8_t* bytes) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof(word));
  return word;
}

// Sets in `to` the `bits` bits of each byte of `from`, moved from one place in it to another.
void move_bits(const uint8_t* from, int from_bit, uint8_t flipped, int bits, int count, uint8_t* to,
               int to_bit) {
  const Word mask = ((1U << bits) - 1) * kEachByte;
  const auto moved = [&](Word word) {
    return (((word ^ (flipped * kEachByte)) >> from_bit) & mask) << to_bit;
  };
  int at = 0;
  for (; at + kWordBytes <= count; at += kWordBytes) {
    const Word merged = word_at(to + at) | moved(word_at(from + at));
    std::memcpy(to + at, &merged, kWordBytes);
  }
  for (; at < count; ++at) to[at] |= moved(from[at]);
}

float read_factor(FactorType type, const uint8_t* bytes) {
  if (type == FactorType::kPowerOfTwo) return read_power_of_two(*bytes);
  if (float whole = 0; type == FactorType::kEitherHalf) {
    std::memcpy(&whole, bytes, sizeof(whole));
    return whole;
  }
  scalar::Float16 half{};
  std::memcpy(&half, bytes, sizeof(half));
  return half.value();
}

void write_factor(FactorType type, float factor, uint8_t* bytes) {
  if (type == FactorType::kPowerOfTwo) {
    *bytes = static_cast<uint8_t>(std::bit_cast<uint32_t>(factor) >> 23U);  // its exponent
    return;
  }
  if (type == FactorType::kEitherHalf) {
    std::memcpy(bytes, &factor, sizeof(factor));
    return;
  }
  const scalar::Float16 half = scalar::Float16::from(factor);
  std::memcpy(bytes, &half, sizeof(half));
}

// The factors and multiples of a matrix's scales, or of its offsets.
struct ScaleFields {
  const PackedFormat& format;
  int factor_at;
  const BitLayout& layout;
  int64_t least;  // of the multiples

  uint8_t encode(float multiple) const {
    if (format.scheme.has_float_multiples) return scalar::Float8::from(multiple).bits;
    return (static_cast<int>(multiple) - least) / format.scheme.multiple_step;
  }

  void write(const Tensor& factors, const Tensor& multiples, uint8_t* bytes) const {
    const BlockScheme& scheme = format.scheme;
    std::vector<uint8_t> stored(scheme.block / scheme.group);
    const float* multiple = multiples.values<float>().data();
    for (const float factor : factors.values<float>()) {
      write_factor(scheme.factor_type, factor, bytes + factor_at);
      for (uint8_t& value : stored) value = encode(*multiple++);
      layout.write(stored.data(), bytes);
      bytes += format.block_bytes;
    }
  }

  void read(const uint8_t* bytes, Tensor& factors, Tensor& multiples) const {
    const BlockScheme& scheme = format.scheme;
    std::vector<uint8_t> stored(scheme.block / scheme.group);
    float* multiple = multiples.mutable_values<float>().data();
    for (float& factor : factors.mutable_values<float>()) {
      factor = read_factor(scheme.factor_type, bytes + factor_at);
      layout.read(bytes, stored.data());
      for (uint8_t& value : stored)
        *multiple++ = read_multiple(scheme, least, std::exchange(value, 0));
      bytes += format.block_bytes;
    }
  }
};

ScaleFields fields_of_scales(const PackedFormat& format) {
  return {format, format.factor_at, format.multiples, format.scheme.multiples.lowest};
}

ScaleFields fields_of_offsets(const PackedFormat& format) {
  return {format, format.offset_factor_at, format.offset_multiples,
          least_offset_multiple(format.scheme)};
}

// The codes of one block at a time.
class CodeFields {
 public:
  explicit CodeFields(const PackedFormat& format)
      : format_(format),
        codebook_(format.scheme.codebook),
        count_(static_cast<int>(format.scheme.block)),
        low_(count_),
        high_(count_),
        signs_(count_) {}

  void write(const uint8_t* codes, uint8_t* bytes) {
    if (codebook_ == nullptr) return format_.codes.write(codes, bytes);
    codebook_->split(count_, codes, low_.data(), high_.data(), signs_.data());
    format_.codes.write(low_.data(), bytes);
    format_.high_bytes.write(high_.data(), bytes);
    format_.signs.write(signs_.data(), bytes);
  }

  void read(const uint8_t* bytes, uint8_t* codes) {
    if (codebook_ == nullptr) return format_.codes.read(bytes, codes);
    for (auto* values : {&low_, &high_, &signs_}) std::ranges::fill(*values, uint8_t{0});
    format_.codes.read(bytes, low_.data());
    format_.high_bytes.read(bytes, high_.data());
    format_.signs.read(bytes, signs_.data());
    codebook_->join(count_, low_.data(), high_.data(), signs_.data(), codes);
  }

 private:
  const PackedFormat& format_;
  const Codebook* codebook_;
  int count_;
  std::vector<uint8_t> low_;
  std::vector<uint8_t> high_;
  std::vector<uint8_t> signs_;
};

}  // namespace

float read_power_of_two(uint8_t code) { return std::ldexp(1.0F, code - kExponentBias); }

float read_multiple(const BlockScheme& scheme, int64_t least, uint8_t code) {
  if (scheme.has_float_multiples) return scalar::Float8{code}.value();
  return static_cast<float>(code * scheme.multiple_step + least);
}

int64_t least_offset_multiple(const BlockScheme& scheme) {
  return scheme.has_zero_points ? 0 : scheme.multiples.lowest;
}

BitLayout& BitLayout::add(int first, int end, int bits, const std::function<Place(int)>& place) {
  bits_placed_.resize(std::max<size_t>(bits_placed_.size(), end));
  for (int value = first; value < end; ++value) {
    const Run own{value, 1, place(value), bits, bits_placed_[value]};
    bits_placed_[value] += bits;
    if (value > first && runs_.back().place.byte + runs_.back().count == own.place.byte &&
        runs_.back().place.shift == own.place.shift) {
      ++runs_.back().count;
    } else {
      runs_.push_back(own);
    }
  }
  return *this;
}

BitLayout& BitLayout::as_signed_bytes() {
  flipped_ = 0x80;
  return *this;
}

BitLayout& BitLayout::as_pairs(int byte, int count) {
  pairs_at_ = byte;
  paired_ = count;
  return *this;
}

void BitLayout::read(const uint8_t* bytes, uint8_t* values) const {
  if (paired_ > 0) split_pairs(bytes + pairs_at_, paired_, values);
  for (const auto& [first, count, place, bits, lowest_bit] : runs_) {
    move_bits(bytes + place.byte, place.shift, flipped_, bits, count, values + first, lowest_bit);
  }
}

void BitLayout::write(const uint8_t* values, uint8_t* bytes) const {
  if (paired_ > 0) join_pairs(values, paired_, bytes + pairs_at_);
  for (const auto& [first, count, place, bits, lowest_bit] : runs_) {
    move_bits(values + first, lowest_bit, flipped_, bits, count, bytes + place.byte, place.shift);
  }
}

Tensor BitLayout::look_up(const Tensor& blocks,
                          const std::function<float(uint8_t)>& meaning) const {
  std::vector<ScatteredCode> codes(std::max<size_t>(bits_placed_.size(), paired_));
  const auto add = [&](int value, Place place, int bits, int lowest_bit) {
    auto& fields = codes[value].fields;
    BitField* unused = std::ranges::find(fields, 0, &BitField::mask);
    if (unused == std::end(fields)) throw Error("a code's bits lie in too many bytes");
    *unused = {static_cast<uint16_t>(place.byte),
               static_cast<uint8_t>(((1U << bits) - 1) << place.shift),
               static_cast<int8_t>(lowest_bit - place.shift)};
  };
  for (int value = 0; value < paired_; ++value) {
    add(value, {pairs_at_ + value / 2, 4 * (value % 2)}, 4, 0);
  }
  for (const auto& [first, count, place, bits, lowest_bit] : runs_) {
    for (int at = 0; at < count; ++at)
      add(first + at, {place.byte + at, place.shift}, bits, lowest_bit);
  }
  CodeValues values{};
  for (size_t code = 0; code < values.size(); ++code) values[code] = meaning(code ^ flipped_);
  return look_up_codes(blocks, codes, values);
}

double PackedFormat::bits_per_weight() const {
  if (bits_in_files > 0) return bits_in_files;
  return 8 * static_cast<double>(block_bytes) / static_cast<double>(scheme.block);
}

int64_t PackedFormat::file_bytes(int64_t weights) const {
  return std::llround(bits_per_weight() * static_cast<double>(weights) / 8);
}

Tensor PackedFormat::pack(const BlockCodes& coded) const {
  Tensor packed = full({coded.codes.dim(0), row_bytes(coded.codes.dim(1))}, 0, DType::kUInt8);
  uint8_t* bytes = packed.mutable_values<uint8_t>().data();
  const uint8_t* own = coded.codes.values<uint8_t>().data();
  CodeFields fields(*this);
  for (int64_t block = 0; block < coded.factors.size(); ++block) {
    fields.write(own + block * scheme.block, bytes + block * block_bytes);
  }
  fields_of_scales(*this).write(coded.factors, coded.multiples, bytes);
  if (scheme.has_offsets()) {
    fields_of_offsets(*this).write(scheme.has_zero_points ? coded.factors : coded.offset_factors,
                                   coded.offset_multiples, bytes);
  }
  return packed;
}

BlockCodes PackedFormat::unpack_scales(const Tensor& bytes) const {
  const Tensor dense = row_major(to_device(bytes, host()));
  const uint8_t* packed = dense.values<uint8_t>().data();
  BlockCodes coded = BlockCodes::of_size(scheme, bytes.dim(0), columns_in(bytes.dim(1)));
  fields_of_scales(*this).read(packed, coded.factors, coded.multiples);
  if (scheme.has_offsets()) {
    fields_of_offsets(*this).read(packed, coded.offset_factors, coded.offset_multiples);
  }
  return coded;
}

BlockCodes PackedFormat::unpack(const Tensor& bytes) const {
  const Tensor dense = row_major(to_device(bytes, host()));
  const uint8_t* packed = dense.values<uint8_t>().data();
  BlockCodes coded = unpack_scales(dense);
  coded.codes = Tensor::empty({bytes.dim(0), columns_in(bytes.dim(1))}, DType::kUInt8);
  std::ranges::fill(coded.codes.mutable_values<uint8_t>(), 0);
  uint8_t* own = coded.codes.mutable_values<uint8_t>().data();
  CodeFields fields(*this);
  for (int64_t block = 0, blocks = coded.factors.size(); block < blocks; ++block) {
    fields.read(packed + block * block_bytes, own + block * scheme.block);
  }
  return coded;
}

Tensor PackedFormat::decode(const Tensor& bytes, DType dtype) const {
  if (bytes.dtype() != DType::kUInt8 || bytes.rank() == 0 || bytes.dim(-1) == 0 ||
      bytes.dim(-1) % block_bytes != 0) {
    throw InputError("{} of shape {} is no whole number of {} blocks", name_of(bytes.dtype()),
                     to_string(bytes.shape()), name);
  }
  const Tensor rows = reshape(bytes, {bytes.size() / bytes.dim(-1), bytes.dim(-1)});
  Shape shape = bytes.shape();
  shape.back() = columns_in(rows.dim(1));
  if (&bytes.device() != &host() && rows.size() > 0) {
    return reshape(cast(decode_on_device(*this, rows), dtype), shape);
  }
  const Tensor weights = Tensor::empty({rows.dim(0), shape.back()}, dtype);
  for_each_piece(weights, 0, [&](int64_t first, int64_t count) {
    assign(slice(weights, 0, first, count),
           weights_of(scheme, unpack(slice(rows, 0, first, count))));
  });
  return to_device(reshape(weights, shape), bytes.device());
}

}  // namespace wring
