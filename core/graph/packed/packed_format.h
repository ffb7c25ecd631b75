#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "core/graph/packed/block_scheme.h"

// Number formats in which a row of weights is a row of bytes, scales and all.
namespace wring {

// Where a block's bytes hold its codes, its multiples or its offsets' multiples. Each of those is
// stored as its number of steps from the least that it may be.
class BitLayout {
 public:
  struct Place {
    int byte;
    int shift;
  };

  // Each call gives the next `bits` bits, from the lowest, of the values from `first` to `end`.
  BitLayout& add(int first, int end, int bits, const std::function<Place(int value)>& place);
  // For values that are stored in two's complement, as whole bytes.
  BitLayout& as_signed_bytes();
  // In the place of add(): `count` values of four bits, a multiple of 16, lie in pairs from `byte`
  // on, the first of each in the low half.
  BitLayout& as_pairs(int byte, int count);

  // `values` and `bytes` are those of one block, and those that are written start as zeros.
  void read(const uint8_t* bytes, uint8_t* values) const;
  void write(const uint8_t* values, uint8_t* bytes) const;

  bool is_empty() const { return runs_.empty() && paired_ == 0; }
  // Float32 [blocks, values], on the device of the uint8 `blocks`.
  Tensor look_up(const Tensor& blocks, const std::function<float(uint8_t)>& meaning) const;

 private:
  // Neighbouring values, in neighbouring bytes.
  struct Run {
    int first;
    int count;
    Place place;
    int bits;
    int lowest_bit;
  };

  std::vector<Run> runs_;
  std::vector<int> bits_placed_;  // by value
  uint8_t flipped_ = 0;
  int pairs_at_ = 0;
  int paired_ = 0;
};

struct PackedFormat {
  std::string name;  // as recipes and checkpoints have it
  BlockScheme scheme;
  int64_t block_bytes = 0;
  int factor_at = 0;  // a byte of the block
  int offset_factor_at = 0;
  BitLayout codes;
  BitLayout multiples;
  BitLayout offset_multiples;
  // With a codebook, `codes` places the low byte of each entry, and these the rest.
  BitLayout high_bytes;
  BitLayout signs;

  // What a file needs, if it keeps scales apart from codes; or 0 if it holds the blocks as they
  // are.
  double bits_in_files = 0;

  double bits_per_weight() const;
  int64_t file_bytes(int64_t weights) const;
  bool fits(int64_t columns) const {
    return columns % std::max(scheme.block, scheme.columns_of_scale()) == 0;
  }
  int64_t row_bytes(int64_t columns) const { return columns / scheme.block * block_bytes; }
  int64_t columns_in(int64_t bytes) const { return bytes / block_bytes * scheme.block; }

  // To uint8 [rows, row bytes], and back. Any bytes can be unpacked.
  Tensor pack(const BlockCodes& coded) const;
  BlockCodes unpack(const Tensor& bytes) const;
  // The same but for the codes, which are left undefined.
  BlockCodes unpack_scales(const Tensor& bytes) const;
  // The weights of uint8 [..., row bytes], on the device of those.
  Tensor decode(const Tensor& bytes, DType dtype = DType::kFloat32) const;
};

float read_power_of_two(uint8_t code);
// `least` is the multiple that is stored as zero.
float read_multiple(const BlockScheme& scheme, int64_t least, uint8_t code);
int64_t least_offset_multiple(const BlockScheme& scheme);

const std::vector<PackedFormat>& packed_formats();

// Its rows for files that keep scales apart from codes: compressed-tensors' and ONNX's.
std::vector<PackedFormat> plain_formats();
// Throws InputError if no row has that name.
const PackedFormat& find_packed_format(const std::string& name);

}  // namespace wring
