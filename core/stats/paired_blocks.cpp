#include "core/stats/paired_blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/base/arithmetic.h"
#include "core/stats/metrics/metrics.h"
#include "core/tensor/layout.h"

namespace wring {
namespace {

using Pair = PairedBlocks::Pair;

constexpr int64_t kMostBlocks = 1024;
// A metric with records goes through all of them again for each block, so its blocks are fewer.
constexpr int64_t kFewestBlocks = 20;
constexpr int64_t kMostRecordsRead = int64_t{1} << 21;

bool has_row_for_each_sample(const MetricInput& batch) {
  const auto fits = [&](const Tensor& x) { return x.rank() > 0 && x.dim(0) == batch.samples; };
  const bool labels_are_boxes = batch.image_geometry.defined() && batch.labels.defined() &&
                                batch.labels.dtype() == DType::kFloat64;
  return !labels_are_boxes && (!batch.labels.defined() || fits(batch.labels)) &&
         std::ranges::all_of(batch.outputs, [&](const MetricOutput& output) {
           return fits(output.value) && fits(output.reference);
         });
}

// It refers to `batch`.
MetricInput rows_of(const MetricInput& batch, int64_t first, int64_t count) {
  if (count == batch.samples) return batch;
  const auto rows = [=](const Tensor& x) { return x.defined() ? slice(x, 0, first, count) : x; };
  const auto valid_rows = [=](const Tensor& valid, const Shape& whole) {
    return valid.defined() ? rows(broadcast_to(valid, whole)) : valid;
  };
  // A lone vector would be read as the scores of one sample.
  const auto column = [](const Tensor& x) {
    return x.defined() && x.rank() == 1 ? unsqueeze(x, 1) : x;
  };
  MetricInput part{.first_sample = batch.first_sample + first,
                   .samples = count,
                   .labels = rows(batch.labels),
                   .image_geometry = rows(batch.image_geometry),
                   .vocabulary = rows(batch.vocabulary)};
  for (const auto& [name, value, reference, valid, summary] : batch.outputs) {
    part.outputs.push_back({name, column(rows(value)), column(rows(reference)),
                            column(valid_rows(valid, value.shape())), rows(summary)});
  }
  if (!batch.valid_positions) return part;
  part.valid_positions = [&batch, valid_rows](Shape positions) {
    positions.at(0) = batch.samples;
    return valid_rows(batch.valid_positions(positions), positions);
  };
  return part;
}

std::vector<Pair> coarsened(const std::map<int64_t, Pair>& blocks) {
  int64_t records = 1;
  for (const auto& [number, block] : blocks) {
    for (const auto& [sample, record] : block.compressed.records) records += std::ssize(record);
  }
  const int64_t count =
      std::min(std::ssize(blocks), std::max(kFewestBlocks, kMostRecordsRead / records));
  std::vector<Pair> coarse(count);
  int64_t position = 0;
  for (const auto& [number, block] : blocks) {
    coarse[position++ * count / std::ssize(blocks)].merge(block);
  }
  return coarse;
}

Pair with(Pair total, std::span<const Pair> blocks) {
  for (const Pair& block : blocks) total.merge(block);
  return total;
}

// Visits `rest` with all of `blocks` but one, for each in turn. Halving keeps the merges few.
void leave_each_out(const Pair& rest, std::span<const Pair> blocks,
                    const std::function<void(const Pair&)>& visit) {
  if (blocks.size() == 1) return visit(rest);
  const std::span<const Pair> left = blocks.first(blocks.size() / 2);
  const std::span<const Pair> right = blocks.subspan(left.size());
  leave_each_out(with(rest, right), left, visit);
  leave_each_out(with(rest, left), right, visit);
}

// Student's t at 97.5%; past the table, its expansion about the normal quantile.
double t_quantile(int64_t freedom) {
  constexpr std::array kFirst = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447};
  if (freedom <= std::ssize(kFirst)) return kFirst.at(freedom - 1);
  const double inverse = 1 / static_cast<double>(freedom);
  return 1.95996 + inverse * (2.3723 + inverse * (2.8225 + inverse * 2.5558));
}

}  // namespace

void Pair::merge(Pair other) {
  baseline.merge(std::move(other.baseline));
  compressed.merge(std::move(other.compressed));
}

void PairedBlocks::add(const Metric& metric, const MetricInput* baseline,
                       const MetricInput& compressed) {
  const int64_t length = divide_up(samples_, kMostBlocks);
  const bool splits = has_row_for_each_sample(compressed);
  for (int64_t row = 0; row < compressed.samples;) {
    const int64_t sample = compressed.first_sample + row;
    const int64_t left = compressed.samples - row;
    const int64_t count = splits ? std::min(left, length - sample % length) : left;
    Pair& block = blocks_[sample / length];
    if (baseline != nullptr) metric.add(rows_of(*baseline, row, count), block.baseline);
    metric.add(rows_of(compressed, row, count), block.compressed);
    row += count;
  }
}

void PairedBlocks::merge(PairedBlocks other) {
  for (auto& [number, block] : other.blocks_) blocks_[number].merge(std::move(block));
}

double PairedBlocks::margin(const Metric& metric) const {
  const std::vector<Pair> blocks = coarsened(blocks_);
  if (blocks.size() < 2) return kNotANumber;
  const Pair whole = with({}, blocks);
  const bool has_baseline = whole.baseline != MetricState();
  const auto figure = metric.smooth_figure(whole.compressed);
  std::vector<double> differences;
  leave_each_out({}, blocks, [&](const Pair& rest) {
    differences.push_back(figure(rest.compressed) - (has_baseline ? figure(rest.baseline) : 0));
  });

  const auto count = static_cast<double>(blocks.size());
  const double mean = std::accumulate(differences.begin(), differences.end(), 0.0) / count;
  double variance = 0;
  for (const double difference : differences) variance += std::pow(difference - mean, 2);
  variance *= (count - 1) / count;
  // As Bonett and Price do for paired shares, count one more changed answer each way. Otherwise a
  // few samples on which no answer changed would claim certainty.
  variance += 2 * std::pow(metric.resolution(whole.compressed), 2);
  return metric.margin_from(t_quantile(std::ssize(blocks) - 1) * std::sqrt(variance),
                            whole.compressed);
}

}  // namespace wring
