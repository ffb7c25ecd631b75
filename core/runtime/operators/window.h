#pragma once

#include "core/runtime/operator.h"
#include "core/tensor/layers.h"

namespace wring {

// A list of sizes, empty if absent, and a count, 1 if absent. Both refuse what is out of range.
Shape read_sizes(NodeReader& node, const std::string& attribute, int64_t least);
int64_t read_count(NodeReader& node, const std::string& attribute);

// The attributes that convolutions and pools share.
class WindowAttributes {
 public:
  explicit WindowAttributes(NodeReader& node);

  const Shape& kernel() const { return kernel_; }  // empty if absent
  // The spatial sizes of `weight`, which must agree with kernel().
  Shape kernel_of(const Tensor& weight) const;

  // With defaults for what is absent, and no automatic padding.
  Window explicit_window(size_t spatial_axes) const;
  // Over an input [N, C, ...].
  Window window_over(const Shape& input, const Shape& kernel) const;

  bool pads_to_same_size() const { return auto_pad_.starts_with("SAME"); }
  // Divides `total` between the two ends of an axis.
  void split_padding(Window& window, size_t axis, int64_t total) const;

 private:
  Shape kernel_;
  Shape strides_;
  Shape dilations_;
  Shape pads_;
  std::string auto_pad_;
};

// The sizes after N and C. Throws InputError if there are none.
Shape spatial_sizes(const Shape& shape);
std::vector<int64_t> spatial_axes(const Tensor& x);

// The int64 coordinate along `axis` that each tap reads, as [places, taps] in row-major order.
Tensor tap_coordinates(const Shape& places, const Shape& kernel, const Window& window, size_t axis);

}  // namespace wring
