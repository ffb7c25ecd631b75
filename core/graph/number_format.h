#pragma once

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "core/tensor/tensor.h"

// How numbers are stored in few bits. Solvers, training and writers know a format only by this.
// Values are float32; so are codes until they are packed. Only a small float's are not whole.
namespace wring {

// No scale of a layer's operand is smaller, so that the product of two is a normal float.
inline constexpr float kSmallestScale = 1e-12F;

enum class Symmetry : uint8_t {
  kAsymmetric,  // each scale has a zero point
  kSymmetric,   // about zero; an activation that is never negative gets all the codes
  kSigned,      // about zero, whatever the values
};

// What places the codes of each block. They broadcast to the values, and are undefined in a format
// with no scales.
struct Grids {
  Tensor scale;
  Tensor zero_point;
};

struct NumberFormat;

// The arithmetic of one kind of element. Threads share it. NumberFormat gives the contracts.
class Coding {
 public:
  virtual ~Coding() = default;

  // The grids that hold all of each block, or, from `clipping` 1 to clippings(), ever less of it.
  // `low` is at most 0 and `high` at least 0.
  virtual Grids span(const NumberFormat& format, const Tensor& low, const Tensor& high,
                     int clipping) const = 0;
  virtual int clippings() const = 0;

  virtual Tensor encode(const NumberFormat& format, Tensor values, Grids grids) const = 0;
  virtual Tensor decode(const NumberFormat& format, Tensor codes, Grids grids) const = 0;
  virtual Tensor round(const NumberFormat& format, Tensor values, Grids grids) const;

  // Unless these are overridden, each code is one element of packed_type().
  virtual DType packed_type(const NumberFormat& format) const = 0;
  virtual Shape packed_shape(const NumberFormat& format, Shape shape) const;
  virtual Tensor pack(const NumberFormat& format, Tensor codes) const;
  virtual Tensor unpack(const NumberFormat& format, Tensor packed, const Shape& shape) const;
};

struct NumberFormat {
  static constexpr int64_t kWholeTensor = -1;
  // Just short of the greatest float, which a scale times a code might overshoot.
  static constexpr float kNoThreshold = 3.4e38F;

  std::string name;  // of its row in number_formats(), if it came from one

  // The element.
  std::shared_ptr<const Coding> coding;
  int bits = 8;
  IntegerRange codes{};
  Symmetry symmetry = Symmetry::kSigned;
  std::vector<float> codebook;  // what each code stands for, if that is stored with the tensor

  // The scales.
  bool has_scales = true;
  int64_t block = 0;  // input channels that share one; 0 for all of an output's; or kWholeTensor
  DType scale_type = DType::kFloat32;
  float smallest_scale = kSmallestScale;

  // How they are fitted.
  float threshold = kNoThreshold;  // greater magnitudes count as this
  bool clips = false;              // to the range of least squared error

  // Of NVFP4, whose own blocks run along it.
  int64_t inner_axis = -1;

  bool is_small_float() const { return wring::is_small_float(packed_type()); }
  bool is_per_tensor() const { return block == kWholeTensor; }

  // Grids that hold zero exactly, each for the finite values along `axes`, which they keep with
  // size 1. If it is defined, `importance` weighs each value's error in choosing where to clip.
  Grids fit(const Tensor& values, const std::vector<int64_t>& axes,
            const Tensor& importance = {}) const;

  // The nearest codes; what codes stand for; and both at once, which gradients can pass.
  Tensor encode(Tensor values, Grids grids) const;
  Tensor decode(Tensor coded, Grids grids) const;
  Tensor round(Tensor values, Grids grids) const;

  // Codes as files hold them, and back to those of `shape`. Only the last axis changes.
  Tensor pack(Tensor coded) const { return coding->pack(*this, std::move(coded)); }
  Tensor unpack(Tensor packed, const Shape& shape) const;
  DType packed_type() const { return coding->packed_type(*this); }
  Shape packed_shape(Shape shape) const { return coding->packed_shape(*this, std::move(shape)); }

  // Of a tensor with a row for each entry of its first axis: codes, scales and all.
  int64_t stored_bytes(const Shape& shape) const;

  // Formats with equal keys make the same of the same values.
  using Key = std::tuple<std::string, int64_t, int64_t, Symmetry, std::vector<float>, int64_t,
                         DType, float, float, bool>;
  Key key() const {
    return {name,  codes.lowest, codes.highest,  symmetry,  codebook,
            block, scale_type,   smallest_scale, threshold, clips};
  }
};

// The formats that have names. A step takes one, and sets its block and how it is fitted.
const std::vector<NumberFormat>& number_formats();
// Throws InputError if no row has that name.
const NumberFormat& find_number_format(const std::string& name);

// Every integer of that width, signed if `type` is.
NumberFormat integer_format(DType type, int bits, Symmetry symmetry);
// The integers from -limit to limit. Four bits are packed in pairs, as uint8: with h half the last
// axis rounded up, byte j holds code j in its low half and code j + h in its high, plus this.
inline constexpr float kPackedZero = 8;
NumberFormat balanced_format(int64_t limit);

}  // namespace wring
