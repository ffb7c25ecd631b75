#include "core/data/subset.h"

#include <algorithm>

#include "core/base/arithmetic.h"

namespace wring {
namespace {

class SpreadSubset final : public Dataset {
 public:
  SpreadSubset(const Dataset& whole, int64_t batches) : whole_(whole), batches_(batches) {
    for (int64_t batch = 0; batch < batches; ++batch) samples_ += read(batch).samples;
  }

  int64_t sample_count() const override { return samples_; }
  int64_t batch_count() const override { return batches_; }
  int64_t batch_size() const override { return whole_.batch_size(); }
  bool has_labels(const std::string& array) const override { return whole_.has_labels(array); }

  Batch read(int64_t batch) const override {
    Batch result = whole_.read(in_whole(batch));
    result.index = batch;
    return result;
  }
  NamedTensors read_labels(int64_t batch) const override {
    return whole_.read_labels(in_whole(batch));
  }
  std::string locate_label(int64_t sample) const override { return whole_.locate_label(sample); }

 private:
  int64_t in_whole(int64_t batch) const { return batch * whole_.batch_count() / batches_; }

  const Dataset& whole_;
  int64_t batches_;
  int64_t samples_ = 0;
};

}  // namespace

std::unique_ptr<Dataset> spread_subset(const Dataset& data, int64_t samples) {
  const int64_t wanted = std::min(samples, data.sample_count()) * data.batch_count();
  return std::make_unique<SpreadSubset>(data, divide_up(wanted, data.sample_count()));
}

}  // namespace wring
