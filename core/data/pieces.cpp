#include "core/data/pieces.h"

#include <algorithm>
#include <numeric>

#include "core/base/arithmetic.h"
#include "core/tensor/math.h"

namespace wring {
namespace {

bool has_rows(const Tensor& x, int64_t rows) {
  return x.defined() && x.rank() > 0 && x.dim(0) == rows;
}

Batch with_rows(Batch batch, const std::vector<int64_t>& rows) {
  const auto choose = [&](Tensor& x) {
    if (has_rows(x, batch.rows)) x = take(x, Tensor::of(rows), 0);
  };
  for (auto& [name, x] : batch.inputs) choose(x);
  for (auto& [name, x] : batch.input_masks) choose(x);
  choose(batch.mask);
  batch.rows = std::ssize(rows);
  batch.samples = std::min(batch.samples, batch.rows);
  return batch;
}

// Whether each input has the rows along a free first axis and no other, or is plainly a setting.
bool can_be_cut(const Batch& batch, const std::vector<InputSpec>& inputs) {
  return std::ranges::all_of(inputs, [&](const InputSpec& input) {
    const Tensor& x = batch.inputs.at(input.name);
    const Shape declared = input.shape.value_or(Shape(x.rank(), -1));
    if (x.rank() == 0) return true;
    if (!has_rows(x, batch.rows)) return std::ranges::count(declared, -1) == 0;
    for (int64_t axis = 1; axis < x.rank(); ++axis) {
      if (declared[axis] < 0 && x.dim(axis) == batch.rows) return false;
    }
    return declared[0] < 0;
  });
}

class Unlabelled : public Dataset {
 public:
  explicit Unlabelled(const Dataset& whole) : whole_(whole) {}

  bool has_labels(const std::string& /*array*/) const override { return false; }
  NamedTensors read_labels(int64_t /*batch*/) const override { return {}; }
  std::string locate_label(int64_t sample) const override { return whole_.locate_label(sample); }

 protected:
  Batch read_as(int64_t in_whole, int64_t number) const {
    Batch batch = whole_.read(in_whole);
    batch.index = number;
    batch.labels.clear();
    return batch;
  }
  const Dataset& whole() const { return whole_; }

 private:
  const Dataset& whole_;
};

class Pieces final : public Unlabelled {
 public:
  Pieces(const Dataset& data, std::vector<InputSpec> inputs, int64_t samples, int64_t most_rows)
      : Unlabelled(data),
        inputs_(std::move(inputs)),
        rows_(divide_up(data.sample_count(), data.batch_count())) {
    const bool cuts = most_rows < rows_ && can_be_cut(data.read(0), inputs_);
    const int64_t pieces_each = cuts ? rows_ / most_rows : 1;
    rows_ = cuts ? most_rows : rows_;
    cuts_ = cuts;
    count_ = std::min(divide_up(samples, rows_), data.batch_count() * pieces_each);
  }

  int64_t sample_count() const override { return std::min(count_ * rows_, whole().sample_count()); }
  int64_t batch_count() const override { return count_; }
  int64_t batch_size() const override { return cuts_ ? rows_ : whole().batch_size(); }

  Batch read(int64_t piece) const override {
    // Batches of several kinds may take turns, so the steps between those chosen are uneven.
    const int64_t batches = whole().batch_count();
    const int64_t stride = std::max<int64_t>(batches / count_, 1);
    const int64_t number =
        count_ > batches ? piece % batches : piece * batches / count_ + piece % stride;
    Batch batch = read_as(number, piece);
    if (!cuts_ || batch.samples <= rows_ || !can_be_cut(batch, inputs_)) return batch;
    std::vector<int64_t> rows(rows_);
    std::iota(rows.begin(), rows.end(), piece / batches * rows_);
    for (int64_t& row : rows) row %= batch.samples;
    return with_rows(std::move(batch), rows);
  }

 private:
  std::vector<InputSpec> inputs_;
  int64_t rows_;  // of a usual piece
  int64_t count_ = 0;
  bool cuts_ = false;
};

class WithoutSamples final : public Unlabelled {
 public:
  WithoutSamples(const Dataset& data, std::set<int64_t> samples)
      : Unlabelled(data), left_out_(std::move(samples)) {}

  int64_t sample_count() const override { return whole().sample_count(); }
  int64_t batch_count() const override { return whole().batch_count(); }
  int64_t batch_size() const override { return whole().batch_size(); }

  Batch read(int64_t number) const override {
    for (int64_t source = number;; source = (source + 1) % batch_count()) {
      Batch batch = read_as(source, number);
      std::vector<int64_t> kept;
      for (int64_t row = 0; row < batch.samples; ++row) {
        if (!left_out_.contains(batch.first_sample + row)) kept.push_back(row);
      }
      if (std::ssize(kept) == batch.samples) return batch;
      if (kept.empty()) continue;
      for (size_t at = 0; std::ssize(kept) < batch.rows; ++at) kept.push_back(kept[at]);
      return with_rows(std::move(batch), kept);
    }
  }

 private:
  std::set<int64_t> left_out_;
};

}  // namespace

std::unique_ptr<Dataset> spread_pieces(const Dataset& data, const std::vector<InputSpec>& inputs,
                                       int64_t samples, int64_t most_rows) {
  return std::make_unique<Pieces>(data, inputs, samples, most_rows);
}

std::unique_ptr<Dataset> without_samples(const Dataset& data, std::set<int64_t> samples) {
  return std::make_unique<WithoutSamples>(data, std::move(samples));
}

}  // namespace wring
