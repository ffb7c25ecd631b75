#include "core/stats/metrics/boxes.h"

#include <algorithm>
#include <cmath>

#include "core/base/text.h"
#include "core/stats/metrics/classes.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

// Suppression as YOLO models are usually validated.
constexpr double kLeastScore = 0.001;
constexpr double kSuppressingOverlap = 0.7;
constexpr size_t kMostCandidates = 30000;
constexpr size_t kMostDetections = 300;

constexpr int64_t kDecodedColumns = 6;

bool fits(const Shape& shape, int64_t samples, BoxFormat format) {
  const bool batched = shape.size() == 3 && shape[0] == samples;
  if (format == BoxFormat::kYolo) return batched && shape[1] > 4;
  if (format == BoxFormat::kYoloV5) return batched && shape[2] > 5;
  return (batched || (shape.size() == 2 && samples == 1)) && shape.back() == kDecodedColumns;
}

bool holds_whole_numbers(const Tensor& x) {
  return std::ranges::all_of(x.to_vector<double>(),
                             [](double value) { return !(value > std::floor(value)); });
}

// A detector has more anchors than classes, and a class is a whole number where a score is not.
std::optional<BoxFormat> guess_format(const Tensor& output) {
  if (output.rank() == 2) return BoxFormat::kDecoded;
  if (output.rank() != 3) return std::nullopt;
  if (output.dim(2) == kDecodedColumns) {
    if (holds_whole_numbers(slice(output, 2, 5, 1))) return BoxFormat::kDecoded;
    return std::nullopt;
  }
  if (output.dim(2) >= 2 * output.dim(1)) return BoxFormat::kYolo;
  if (output.dim(1) >= 2 * output.dim(2)) return BoxFormat::kYoloV5;
  return std::nullopt;
}

bool is_usable(const Detection& detection) {
  const Box& box = detection.box;
  return std::isfinite(box.left + box.top + box.width + box.height) && !std::isnan(detection.score);
}

// Rows of zeros, and rows of a negative class, pad a list of fixed length.
std::vector<Detection> read_decoded(const Tensor& rows) {
  std::vector<Detection> detections;
  for (int64_t index = 0; index < rows.dim(0); ++index) {
    const std::span<const float> row = row_of(rows, index);
    if (!(row[5] >= 0 && row[5] < 1e9F) || std::ranges::count(row, 0.0F) == kDecodedColumns) {
      continue;
    }
    const Box box = {row[0], row[1], double{row[2]} - row[0], double{row[3]} - row[1]};
    detections.push_back({box, row[4], std::llround(row[5])});
  }
  return detections;
}

std::vector<Detection> read_anchors(const Tensor& rows, bool has_objectness) {
  std::vector<Detection> candidates;
  for (int64_t anchor = 0; anchor < rows.dim(0); ++anchor) {
    const std::span<const float> row = row_of(rows, anchor);
    const Box box = {row[0] - row[2] / 2.0, row[1] - row[3] / 2.0, row[2], row[3]};
    const double objectness = has_objectness ? row[4] : 1;
    const std::span<const float> scores = row.subspan(has_objectness ? 5 : 4);
    for (int64_t category = 0; category < std::ssize(scores); ++category) {
      const double score = objectness * scores[category];
      if (score > kLeastScore) candidates.push_back({box, score, category});
    }
  }
  return candidates;
}

// `candidates` are best first.
std::vector<Detection> suppress_overlaps(std::span<const Detection> candidates) {
  std::vector<Detection> kept;
  for (const Detection& candidate :
       candidates.first(std::min(candidates.size(), kMostCandidates))) {
    const auto hides_it = [&](const Detection& better) {
      if (better.category != candidate.category) return false;
      const double shared = intersection_area(better.box, candidate.box);
      return shared > kSuppressingOverlap * (better.box.area() + candidate.box.area() - shared);
    };
    if (std::ranges::none_of(kept, hides_it)) kept.push_back(candidate);
    if (kept.size() == kMostDetections) break;
  }
  return kept;
}

// input = original * scale + offset.
struct Geometry {
  double width, height, scale_x, scale_y, offset_x, offset_y;

  Box to_original(const Box& box) const {
    return {(box.left - offset_x) / scale_x, (box.top - offset_y) / scale_y, box.width / scale_x,
            box.height / scale_y};
  }

  Box clip(const Box& box) const {
    const double left = std::clamp(box.left, 0.0, width);
    const double top = std::clamp(box.top, 0.0, height);
    return {left, top, std::clamp(box.left + box.width, 0.0, width) - left,
            std::clamp(box.top + box.height, 0.0, height) - top};
  }
};

Geometry geometry_of(const MetricInput& batch, int64_t sample) {
  const auto row = slice(batch.image_geometry, 0, sample, 1).to_vector<double>();
  return {row[0], row[1], row[2], row[3], row[4], row[5]};
}

}  // namespace

double intersection_area(const Box& a, const Box& b) {
  const double width = std::min(a.left + a.width, b.left + b.width) - std::max(a.left, b.left);
  const double height = std::min(a.top + a.height, b.top + b.height) - std::max(a.top, b.top);
  return width > 0 && height > 0 ? width * height : 0;
}

BoxFormat find_box_format(const MetricInput& batch, const std::string& requested) {
  const MetricOutput& output = batch.output();
  const std::vector<std::string> names = {"yolo", "yolov5", "decoded", "auto"};
  const auto named = std::ranges::find(names, requested);
  if (named == names.end()) {
    throw InputError("unknown box_format '{}'; {}", requested, suggest(requested, names));
  }
  const std::optional<BoxFormat> format = requested == "auto"
                                              ? guess_format(output.value)
                                              : static_cast<BoxFormat>(named - names.begin());
  const Shape& shape = output.value.shape();
  if (format && fits(shape, batch.samples, *format)) return *format;
  if (format == BoxFormat::kDecoded && fits(shape, 1, *format)) {
    throw InputError(
        "output '{}' of shape {} does not say which of {} images each box is in; set "
        "`batch_size: 1` for the evaluation data",
        output.name, to_string(shape), batch.samples);
  }
  throw InputError(
      "{} output '{}' of shape {}; set the metric's `box_format` to yolo for [N, 4 + classes, "
      "anchors], yolov5 for [N, anchors, 5 + classes] or decoded for [N, K, 6], or name another "
      "`output`",
      requested == "auto" ? "cannot tell the layout of"
                          : "box_format " + requested + " does not fit",
      output.name, to_string(shape));
}

std::optional<int64_t> class_count(const Tensor& output, BoxFormat format) {
  if (format == BoxFormat::kDecoded) return std::nullopt;
  return format == BoxFormat::kYolo ? output.dim(1) - 4 : output.dim(2) - 5;
}

std::vector<Detection> detect(const MetricInput& batch, BoxFormat format, int64_t sample) {
  Tensor rows = batch.output().value;
  if (rows.rank() == 3) rows = squeeze(slice(rows, 0, sample, 1), 0);
  rows = dense_floats(format == BoxFormat::kYolo ? swap_axes(rows, 0, 1) : rows);

  const bool decoded = format == BoxFormat::kDecoded;
  std::vector<Detection> detections =
      decoded ? read_decoded(rows) : read_anchors(rows, format == BoxFormat::kYoloV5);
  std::erase_if(detections, std::not_fn(is_usable));
  std::ranges::stable_sort(detections, std::greater(), &Detection::score);
  if (!decoded) detections = suppress_overlaps(detections);

  const Geometry geometry = geometry_of(batch, sample);
  for (Detection& detection : detections) {
    detection.box = geometry.to_original(detection.box);
    if (!decoded) detection.box = geometry.clip(detection.box);
  }
  return detections;
}

}  // namespace wring
