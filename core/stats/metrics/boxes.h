#pragma once

#include <optional>
#include <vector>

#include "core/stats/metric.h"

// Turns a detector's output into boxes on the original images.
namespace wring {

struct Box {
  double left = 0;
  double top = 0;
  double width = 0;
  double height = 0;

  double area() const { return width * height; }
};

double intersection_area(const Box& a, const Box& b);

struct Detection {
  Box box;
  double score = 0;
  int64_t category = 0;
};

enum class BoxFormat : uint8_t {
  kYolo,     // [N, 4 + classes, anchors]: centre, size, a score for each class
  kYoloV5,   // [N, anchors, 5 + classes]: centre, size, objectness, a score for each class
  kDecoded,  // [K, 6] or [N, K, 6]: two corners, score, class
};

// Throws InputError if the output does not fit `requested`, or if that is "auto" and the output
// fits no format or several.
BoxFormat find_box_format(const MetricInput& batch, const std::string& requested);

// Unknown for decoded boxes.
std::optional<int64_t> class_count(const Tensor& output, BoxFormat format);

// One sample's detections, best first, in the original image's pixels.
std::vector<Detection> detect(const MetricInput& batch, BoxFormat format, int64_t sample);

}  // namespace wring
