#include "compression/train/training_text.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/arithmetic.h"
#include "core/base/error.h"
#include "core/files/language/step_graph.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

struct TextBatch {
  bool is_own;
  Positions source;  // in the given data's first epoch, or among the model's own sequences
  double due;        // how far through an epoch it comes
};

class MixedTrainingText final : public TrainingData {
 public:
  MixedTrainingText(const TrainingData* given, Tensor own, std::vector<TextBatch> units)
      : given_(given), own_(std::move(own)), units_(std::move(units)), order_(units_) {
    std::ranges::stable_sort(order_, {}, &TextBatch::due);
    for (const TextBatch& each : order_) {
      starts_.push_back(starts_.back() + each.source.count);
      batch_size_ = std::max(batch_size_, each.source.count);
    }
  }

  int64_t sample_count() const override { return starts_.back(); }
  int64_t batch_size() const override { return batch_size_; }
  int64_t batch_count() const override { return std::ssize(order_); }
  Positions batch(int64_t /*epoch*/, int64_t index) const override {
    return {starts_.at(index), order_.at(index).source.count};
  }
  std::optional<int64_t> fixed_rows() const override { return std::nullopt; }
  std::string why_indivisible() const override {
    return given_ != nullptr ? given_->why_indivisible() : "";
  }

  Batch read(int64_t /*epoch*/, int64_t first, int64_t count) const override {
    const int64_t index = batch_at(first);
    const int64_t start = in_source(first);
    Batch result = order_[index].is_own
                       ? Batch{.samples = count,
                               .rows = count,
                               .inputs = {{language::kTokenIds, slice(own_, 0, start, count)}}}
                       : given_->read(0, start, count);
    result.index = index;
    result.first_sample = first;
    return result;
  }

  // Only checks before the first step read that, and the model has written nothing by then.
  std::shared_ptr<const Dataset> in_file_order() const override {
    throw Error("a model's own text is in no file");
  }

  int64_t unit_count() const override { return std::ssize(units_); }
  std::unique_ptr<TrainingData> only(std::vector<int64_t> units) const override {
    return part(units, true);
  }
  std::unique_ptr<TrainingData> without(std::vector<int64_t> units) const override {
    return part(units, false);
  }

  bool has_labels(const std::string& /*array*/) const override { return false; }
  std::string locate_label(int64_t /*epoch*/, int64_t position) const override {
    if (!order_[batch_at(position)].is_own) return given_->locate_label(0, in_source(position));
    return fmt::format("the model's own text: sequence {}", in_source(position) + 1);
  }
  void for_each_file(const FileVisitor& visit) const override {
    if (given_ != nullptr) given_->for_each_file(visit);
  }

 private:
  int64_t batch_at(int64_t position) const {
    return std::ranges::upper_bound(starts_, position) - starts_.begin() - 1;
  }

  int64_t in_source(int64_t position) const {
    const int64_t index = batch_at(position);
    return order_[index].source.first + position - starts_[index];
  }

  std::unique_ptr<TrainingData> part(const std::vector<int64_t>& listed, bool keeps_those) const {
    std::vector<TextBatch> kept;
    for (int64_t unit = 0; unit < unit_count(); ++unit) {
      if (std::ranges::binary_search(listed, unit) == keeps_those) kept.push_back(units_[unit]);
    }
    return std::make_unique<MixedTrainingText>(given_, own_, std::move(kept));
  }

  const TrainingData* given_;
  Tensor own_;
  std::vector<TextBatch> units_;  // the given ones first, so that some of each are set aside
  std::vector<TextBatch> order_;
  std::vector<int64_t> starts_{0};  // of each batch in that order, and then the end
  int64_t batch_size_ = 0;
};

double middle_of(int64_t index, int64_t count) {
  return (static_cast<double>(index) + 0.5) / static_cast<double>(count);
}

}  // namespace

std::unique_ptr<TrainingData> mix_training_text(const TrainingData* given, int64_t given_batches,
                                                const Tensor& own, int64_t own_rows) {
  const int64_t own_batches = divide_up(own.dim(0), own_rows);
  std::vector<TextBatch> units;
  units.reserve(given_batches + own_batches);
  for (int64_t index = 0; index < given_batches; ++index) {
    units.push_back({false, given->batch(0, index), middle_of(index, given_batches)});
  }
  for (int64_t index = 0; index < own_batches; ++index) {
    const int64_t first = index * own_rows;
    units.push_back(
        {true, {first, std::min(own_rows, own.dim(0) - first)}, middle_of(index, own_batches)});
  }
  return std::make_unique<MixedTrainingText>(given, own, std::move(units));
}

}  // namespace wring
