// COCO's box mAP: ten overlap thresholds from 0.5 to 0.95, 101 recall levels, all sizes of object.
#include <algorithm>

#include "core/stats/metrics/boxes.h"
#include "core/stats/metrics/classes.h"

namespace wring {
namespace {

constexpr int kThresholds = 10;
constexpr int kRecallLevels = 101;
constexpr size_t kMostPerImageAndClass = 100;
constexpr size_t kLabelColumns = 8;
constexpr int64_t kGeometryColumns = 6;
constexpr const char* kObjects = "objects";

// Rounded as NumPy's linspace rounds, since overlaps and recalls often fall exactly on a level.
double level(double first, double last, int count, int index) {
  return index == count - 1 ? last : index * ((last - first) / (count - 1)) + first;
}

struct Object {
  Box box;
  bool is_crowd;
};

// A detection, and a bit for each threshold in each of its masks.
struct Verdict {
  double score = 0;
  uint32_t found_object = 0;
  uint32_t ignored = 0;  // neither right nor wrong
};

// A crowd is matched by the share of the detection that it covers.
double overlap(const Box& box, const Object& object) {
  const double shared = intersection_area(box, object.box);
  if (shared == 0) return 0;
  return shared / (object.is_crowd ? box.area() : box.area() + object.box.area() - shared);
}

// Gives one class's detections in one image, best first, each the free object that it overlaps
// most.
class Matcher {
 public:
  explicit Matcher(std::vector<Object> objects)
      : objects_(std::move(objects)), taken_(objects_.size()) {}

  bool is_full() const { return detections_ == kMostPerImageAndClass; }

  Verdict match(const Detection& detection) {
    ++detections_;
    std::vector<double> overlaps;
    overlaps.reserve(objects_.size());
    for (const Object& object : objects_) overlaps.push_back(overlap(detection.box, object));

    Verdict verdict = {.score = detection.score};
    for (int threshold = 0; threshold < kThresholds; ++threshold) {
      const uint32_t bit = 1U << threshold;
      const double least = level(0.5, 0.95, kThresholds, threshold);
      if (const auto found = best_object(overlaps, least, bit, false)) {
        taken_[*found] |= bit;
        verdict.found_object |= bit;
      } else if (best_object(overlaps, least, bit, true) || detection.box.area() < 0) {
        verdict.ignored |= bit;
      }
    }
    return verdict;
  }

 private:
  std::optional<size_t> best_object(const std::vector<double>& overlaps, double least, uint32_t bit,
                                    bool crowd) const {
    std::optional<size_t> best;
    for (size_t index = 0; index < objects_.size(); ++index) {
      if (objects_[index].is_crowd != crowd || (taken_[index] & bit) != 0) continue;
      if (overlaps[index] < least) continue;
      least = overlaps[index];
      best = index;
    }
    return best;
  }

  std::vector<Object> objects_;
  std::vector<uint32_t> taken_;  // a bit for each threshold
  size_t detections_ = 0;
};

// `verdicts` are one class's, best first.
double average_precision(const std::vector<Verdict>& verdicts, int64_t objects, uint32_t bit) {
  std::vector<double> precisions;  // on finding each object
  int64_t attempts = 0;
  for (const Verdict& verdict : verdicts) {
    if ((verdict.ignored & bit) != 0) continue;
    ++attempts;
    if ((verdict.found_object & bit) != 0) {
      precisions.push_back(average(static_cast<double>(precisions.size() + 1), attempts));
    }
  }
  // Each recall level takes the best precision at that recall or a greater one.
  double total = 0;
  double best = 0;
  for (int index = kRecallLevels - 1; index >= 0; --index) {
    const double recall = level(0, 1, kRecallLevels, index);
    while (!precisions.empty() &&
           average(static_cast<double>(precisions.size()), objects) >= recall) {
      best = std::max(best, precisions.back());
      precisions.pop_back();
    }
    total += best;
  }
  return total / kRecallLevels;
}

// Its records hold four numbers for each detection: the class, then the Verdict.
class MeanAveragePrecision final : public Metric {
 public:
  using Metric::Metric;

  void add(const MetricInput& batch, MetricState& state) const override {
    require_boxes(batch);
    const BoxFormat format = find_box_format(batch, options().box_format);
    std::vector<ObjectsByClass> objects =
        read_objects(batch, class_count(batch.output().value, format));
    std::vector<double>& record = state.records[batch.first_sample];
    for (int64_t sample = 0; sample < batch.samples; ++sample) {
      for (const auto& [category, members] : objects[sample]) {
        const int64_t count = std::ranges::count(members, false, &Object::is_crowd);
        if (count > 0) state.tallies[kObjects][category] += count;
      }
      std::map<int64_t, Matcher> matchers;
      for (const Detection& detection : detect(batch, format, sample)) {
        const int64_t category = detection.category;
        Matcher& matcher = matchers.try_emplace(category, objects[sample][category]).first->second;
        if (matcher.is_full()) continue;
        const Verdict verdict = matcher.match(detection);
        record.insert(record.end(), {static_cast<double>(category), verdict.score,
                                     static_cast<double>(verdict.found_object),
                                     static_cast<double>(verdict.ignored)});
      }
    }
  }

  double result(const MetricState& state) const override {
    std::map<int64_t, std::vector<Verdict>> verdicts;
    for (const auto& [first_sample, record] : state.records) {
      for (size_t at = 0; at < record.size(); at += 4) {
        verdicts[static_cast<int64_t>(record[at])].push_back(
            {record[at + 1], static_cast<uint32_t>(record[at + 2]),
             static_cast<uint32_t>(record[at + 3])});
      }
    }
    const std::map<int64_t, int64_t> objects = state.tally(kObjects);
    double total = 0;
    for (const auto& [category, count] : objects) {
      std::ranges::stable_sort(verdicts[category], std::greater(), &Verdict::score);
      for (int threshold = 0; threshold < kThresholds; ++threshold) {
        total += average_precision(verdicts[category], count, 1U << threshold);
      }
    }
    return average(total, std::ssize(objects) * kThresholds);
  }

  void check_labels(const MetricInput& example, const MetricInput& batch,
                    MetricState& /*seen*/) const override {
    const BoxFormat format = find_box_format(example, options().box_format);
    const std::optional<int64_t> classes = class_count(example.output().value, format);
    const std::vector<double> labels = batch.labels.to_vector<double>();
    for (size_t at = 0; at < labels.size(); at += kLabelColumns) {
      class_of_label(labels[at + 5], static_cast<int64_t>(labels[at]), classes, options());
    }
  }

 private:
  using ObjectsByClass = std::map<int64_t, std::vector<Object>>;

  static void require_boxes(const MetricInput& batch) {
    if (batch.labels.rank() != 2 || batch.labels.dim(1) != kLabelColumns ||
        !batch.image_geometry.defined() ||
        batch.image_geometry.shape() != Shape{batch.samples, kGeometryColumns}) {
      throw InputError(
          "the labels are not boxes; give a folder of images as the data's `path`, and a COCO JSON "
          "file as its `labels`");
    }
  }

  // A label is: row in the batch, left, top, width, height, class, whether a crowd, area.
  std::vector<ObjectsByClass> read_objects(const MetricInput& batch,
                                           std::optional<int64_t> classes) const {
    std::vector<ObjectsByClass> objects(batch.samples);
    const std::vector<double> labels = batch.labels.to_vector<double>();
    for (size_t at = 0; at < labels.size(); at += kLabelColumns) {
      const double* label = &labels[at];
      const auto row = static_cast<int64_t>(label[0]);
      const int64_t category = class_of_label(label[5], row, classes, options());
      if (category == kNoClass) continue;
      objects.at(row)[category].push_back(
          {{label[1], label[2], label[3], label[4]}, label[6] != 0});
    }
    return objects;
  }
};

}  // namespace

std::unique_ptr<Metric> make_map(const MetricOptions& options) {
  return std::make_unique<MeanAveragePrecision>(options);
}

}  // namespace wring
