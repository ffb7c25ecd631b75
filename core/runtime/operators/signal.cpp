// Fourier transforms, which run on the host in float64, and the mel filter bank.
#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numbers>

#include "core/base/error.h"
#include "core/files/onnx.h"
#include "core/runtime/registry.h"
#include "core/tensor/allowance.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

using Complex = std::complex<double>;
using Signal = std::vector<Complex>;

// The forward transform of one length. Any but a power of two is a convolution with a chirp
// (Bluestein's method), so every length takes O(n log n).
class Fourier {
 public:
  explicit Fourier(size_t length)
      : length_(length),
        padded_(std::has_single_bit(length) ? length : std::bit_ceil(2 * length - 1)) {
    MemoryAllowance::require_room(static_cast<int64_t>(padded_), 4 * sizeof(Complex));
    for (size_t k = 0; k < padded_ / 2; ++k) roots_.push_back(turn(k, padded_));
    if (padded_ == length) return;
    filter_.resize(padded_);
    for (size_t k = 0; k < length; ++k) {
      chirp_.push_back(turn(k * k % (2 * length), 2 * length));
      filter_[k] = filter_[(padded_ - k) % padded_] = std::conj(chirp_[k]);
    }
    butterflies(filter_);
  }

  void transform(Signal& x) const {
    if (chirp_.empty()) return butterflies(x);
    for (size_t k = 0; k < length_; ++k) x[k] *= chirp_[k];
    x.resize(padded_);
    butterflies(x);
    for (size_t k = 0; k < padded_; ++k) x[k] = std::conj(x[k] * filter_[k]);
    butterflies(x);
    x.resize(length_);
    for (size_t k = 0; k < length_; ++k) {
      x[k] = std::conj(x[k]) * chirp_[k] / static_cast<double>(padded_);
    }
  }

 private:
  static Complex turn(size_t part, size_t whole) {
    return std::polar(
        1.0, -2 * std::numbers::pi * static_cast<double>(part) / static_cast<double>(whole));
  }

  void butterflies(Signal& x) const {
    for (size_t index = 1, reversed = 0; index < padded_; ++index) {
      size_t bit = padded_ / 2;
      for (; (reversed & bit) != 0; bit /= 2) reversed ^= bit;
      reversed ^= bit;
      if (index < reversed) std::swap(x[index], x[reversed]);
    }
    for (size_t half = 1, stride = padded_ / 2; half < padded_; half *= 2, stride /= 2) {
      for (size_t start = 0; start < padded_; start += 2 * half) {
        for (size_t k = 0; k < half; ++k) {
          const Complex odd = x[start + half + k] * roots_[k * stride];
          x[start + half + k] = x[start + k] - odd;
          x[start + k] += odd;
        }
      }
    }
  }

  size_t length_;
  size_t padded_;
  Signal roots_;
  Signal chirp_;
  Signal filter_;
};

int64_t checked_length(const char* name, int64_t length) {
  if (length < 1 || length > int64_t{1} << 28) throw InputError("{} cannot be {}", name, length);
  return length;
}

struct Transform {
  int64_t length;
  bool is_inverse;
  bool is_one_sided;  // the spectrum lacks its mirrored half, and the signal is real

  // Along the second last axis of `x`; the last is a real part, or real and imaginary parts.
  Tensor operator()(const Tensor& x) const {
    const int64_t parts = x.dim(-1);
    if (parts < 1 || parts > 2 || (is_one_sided && parts != (is_inverse ? 2 : 1))) {
      throw InputError(
          "the last axis has size {}; it must be 1 (real) or 2 (complex), and if onesided, real "
          "for "
          "a forward transform and complex for an inverse",
          parts);
    }
    Shape shape(x.shape().begin(), x.shape().end() - 2);
    const int64_t rows = element_count(shape);
    const int64_t outputs = is_one_sided && !is_inverse ? length / 2 + 1 : length;
    const bool gives_real = is_one_sided && is_inverse;
    shape.insert(shape.end(), {outputs, gives_real ? 1 : 2});

    const std::vector<double> values = x.to_vector<double>();
    const Fourier fourier(length);
    Tensor result = Tensor::empty(shape, DType::kFloat64);
    double* next = result.mutable_values<double>().data();
    for (int64_t row = 0; row < rows; ++row) {
      Signal signal = read(values.data() + row * x.dim(-2) * parts, x.dim(-2), parts);
      fourier.transform(signal);
      for (int64_t k = 0; k < outputs; ++k) {
        // The inverse is the forward transform, backwards.
        const Complex value =
            is_inverse ? signal[(length - k) % length] / static_cast<double>(length) : signal[k];
        *next++ = value.real();
        if (!gives_real) *next++ = value.imag();
      }
    }
    return to_device(cast(std::move(result), x.dtype()), x.device());
  }

  // Cut or padded to `length`.
  Signal read(const double* values, int64_t count, int64_t parts) const {
    Signal signal(length);
    for (int64_t k = 0; k < std::min(count, length); ++k) {
      signal[k] = {values[k * parts], parts == 2 ? values[k * parts + 1] : 0};
    }
    for (int64_t k = length / 2 + 1; is_inverse && is_one_sided && k < length; ++k) {
      signal[k] = std::conj(signal[length - k]);
    }
    return signal;
  }
};

Kernel build_dft(NodeReader& node) {
  return [is_inverse = node.flag("inverse", false), is_one_sided = node.flag("onesided", false),
          usual_axis = node.opset() < 20 ? node.get<int64_t>("axis", 1) : -2](Tensors& inputs) {
    const Tensor& x = inputs[0];
    const Tensor given_length = optional_input(inputs, 1);
    const Tensor given_axis = optional_input(inputs, 2);
    const int64_t axis =
        normalize_axis(given_axis.defined() ? given_axis.item<int64_t>() : usual_axis, x.rank());
    if (axis == x.rank() - 1) throw InputError("the last axis cannot be the one transformed");
    int64_t length = is_inverse && is_one_sided ? 2 * (x.dim(axis) - 1) : x.dim(axis);
    if (given_length.defined()) length = given_length.item<int64_t>();
    const Transform transform{checked_length("dft_length", length), is_inverse, is_one_sided};
    return single(swap_axes(transform(swap_axes(x, axis, -2)), axis, -2));
  };
}

Kernel build_stft(NodeReader& node) {
  if (!node.has_input(2) && !node.has_input(3)) throw InputError("give a window or a frame_length");
  return [is_one_sided = node.flag("onesided", true)](Tensors& inputs) {
    const Tensor x = inputs[0].rank() == 2 ? unsqueeze(inputs[0], 2) : inputs[0];
    const int64_t step = checked_length("frame_step", inputs[1].item<int64_t>());
    const Tensor window = optional_input(inputs, 2);
    const Tensor given_length = optional_input(inputs, 3);
    const int64_t length = checked_length(
        "frame_length", given_length.defined() ? given_length.item<int64_t>() : window.size());
    if (x.rank() != 3 || x.dim(1) < length) {
      throw InputError("the signal must be [batch, length, 1 or 2], and hold a frame of {}",
                       length);
    }
    const Tensor starts = iota((x.dim(1) - length) / step + 1) * Tensor::scalar(step);
    Tensor frames = take(x, unsqueeze(starts, 1) + iota(length), 1);
    if (window.defined()) frames = std::move(frames) * reshape(window, {length, 1});
    return single(Transform{length, false, is_one_sided}(frames));
  };
}

// The spectrum's bin at each corner of the triangles, spaced evenly in mels as ONNX spaces them.
std::vector<int64_t> mel_corners(const Tensors& inputs, int64_t bands, int64_t length) {
  const auto rate = static_cast<double>(checked_length("sample_rate", inputs[2].item<int64_t>()));
  const auto lower = inputs[3].item<double>();
  const auto upper = inputs[4].item<double>();
  if (!(0 <= lower && lower < upper && upper <= rate / 2)) {
    throw InputError("the edges {} and {} Hz must rise, from 0 to half the sample rate", lower,
                     upper);
  }
  const auto to_mel = [](double hertz) { return 2595 * std::log10(1 + hertz / 700); };
  const double step = (to_mel(upper) - to_mel(lower)) / static_cast<double>(bands + 2);
  MemoryAllowance::require_room(bands, sizeof(int64_t) * (length / 2 + 2));
  std::vector<int64_t> corners(bands + 2);
  for (size_t corner = 0; corner < corners.size(); ++corner) {
    const double mel = to_mel(lower) + static_cast<double>(corner) * step;
    const double hertz = 700 * (std::pow(10, mel / 2595) - 1);
    corners[corner] =
        std::min(static_cast<int64_t>(static_cast<double>(length + 1) * hertz / rate), length / 2);
  }
  return corners;
}

Kernel build_mel_weight_matrix(NodeReader& node) {
  return [dtype = dtype_from_onnx(node.get<int64_t>("output_datatype", 1))](Tensors& inputs) {
    const int64_t bands = checked_length("num_mel_bins", inputs[0].item<int64_t>());
    const int64_t length = checked_length("dft_length", inputs[1].item<int64_t>());
    const std::vector<int64_t> corners = mel_corners(inputs, bands, length);
    Tensor matrix = full({length / 2 + 1, bands}, 0, DType::kFloat64);
    const std::span<double> weights = matrix.mutable_values<double>();
    for (int64_t band = 0; band < bands; ++band) {
      const int64_t peak = corners[band + 1];
      for (int64_t bin = corners[band]; bin <= corners[band + 2]; ++bin) {
        const int64_t foot = bin < peak ? corners[band] : corners[band + 2];
        weights[bin * bands + band] =
            bin == peak
                ? 1
                : std::abs(static_cast<double>(bin - foot) / static_cast<double>(peak - foot));
      }
    }
    return single(cast(std::move(matrix), dtype));
  };
}

}  // namespace

OperatorTable signal_operators() {
  return {{"DFT", build_dft}, {"MelWeightMatrix", build_mel_weight_matrix}, {"STFT", build_stft}};
}

}  // namespace wring
