#include "compression/layerwise/layer_moments.h"

#include <algorithm>
#include <numeric>

#include "compression/layerwise/layer_taps.h"
#include "core/base/arithmetic.h"
#include "core/base/random.h"
#include "core/runtime/layer_matrix.h"
#include "core/tensor/finite.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"

namespace wring {
namespace {

// A fit to n rows for each column is about 1/n worse on other rows than the best fit.
constexpr int64_t kRowsPerColumn = 32;
constexpr int64_t kFewestRows = 32768;

// A Gram matrix is symmetric, so it is summed in strips of this height that end at the diagonal.
constexpr int64_t kStripHeight = 256;

// One from each of `count` equal stretches of `rows`.
std::vector<int64_t> sample_evenly(const std::vector<int64_t>& rows, int64_t count, uint64_t seed) {
  std::vector<int64_t> chosen(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t start = i * std::ssize(rows) / count;
    const int64_t end = (i + 1) * std::ssize(rows) / count;
    chosen[i] = rows[start + random_bits(seed, i) % (end - start)];
  }
  return chosen;
}

// One layer's part in a pass: which sums are its own, and what it adds to them.
class LayerSums {
 public:
  // `samples` is absent if every row counts.
  LayerSums(const Node& node, const Shape& weight_shape, MomentsAim aim,
            std::optional<int64_t> samples, uint64_t seed, std::vector<Shape>& shapes)
      : matrix_(*LayerMatrix::of(node, weight_shape)),
        seed_(seed),
        samples_(samples),
        aim_(aim),
        first_(shapes.size()) {
    const int64_t groups = matrix_.groups();
    const int64_t columns = matrix_.columns();
    const int64_t outputs = aim == MomentsAim::kNone ? 1 : matrix_.outputs();
    shapes.insert(shapes.end(),
                  {{}, {groups, 1, columns}, {groups, outputs, 1}, {groups, outputs, columns}});
    for (int64_t top = 0; top < columns; top += kStripHeight) {
      const int64_t end = std::min(top + kStripHeight, columns);
      shapes.push_back({groups, end - top, end});
    }
  }

  // `aimed` is the reference's output, if the layer aims at that.
  void add(const Batch& batch, const Value& marked, const Tensor& aimed,
           const Worker::AddTerm& add_term) const {
    const Tensor& input = marked.tensor;
    // After a data-dependent selection, the two models' rows may not correspond.
    if (aim_ == MomentsAim::kOutput && aimed.shape() != matrix_.output_shape(input.shape())) return;
    const std::vector<int64_t> rows = choose_rows(batch, input.shape(), marked.marks);
    if (rows.empty()) return;
    const auto chosen = [&](const Tensor& all) { return chosen_rows(all, rows); };
    const Tensor x = chosen(matrix_.input_rows(input));
    add_term(first_ + kRows, Tensor::scalar(static_cast<double>(rows.size())));
    add_term(first_ + kInputs, reduce(ReduceOp::kSum, x, {1}));
    if (aim_ != MomentsAim::kNone) {
      const Tensor y = swap_axes(chosen(matrix_.output_rows(aimed)), 1, 2);
      add_term(first_ + kOutputs, reduce(ReduceOp::kSum, y, {2}));
      add_term(first_ + kCross, matmul(y, x));
    }
    size_t strip = first_ + kStrips;
    for (int64_t top = 0; top < x.dim(2); top += kStripHeight) {
      const int64_t end = std::min(top + kStripHeight, x.dim(2));
      add_term(strip++, matmul(swap_axes(slice(x, 2, top, end - top), 1, 2), slice(x, 2, 0, end)));
    }
  }

  LayerMoments finish(Tensors& sums) const {
    const auto rows = sums[first_ + kRows].item<double>();
    bool all_finite = true;
    const auto mean_of = [&](size_t part) {
      Tensor sum = std::move(sums[first_ + part]);
      all_finite = all_finite && is_finite(sum);
      return std::move(sum) * (1 / rows);
    };
    if (rows == 0) return {};

    const int64_t columns = matrix_.columns();
    LayerMoments moments{
        .rows = static_cast<int64_t>(rows),
        .gram = Tensor::empty({matrix_.groups(), columns, columns}, DType::kFloat32),
        .inputs = mean_of(kInputs)};
    size_t part = kStrips;
    for (int64_t top = 0; top < columns; top += kStripHeight) {
      const Tensor strip = mean_of(part++);
      for (const Tensor& half : {swap_axes(moments.gram, 1, 2), moments.gram}) {
        assign(slice(slice(half, 1, top, strip.dim(1)), 2, 0, strip.dim(2)), strip);
      }
    }
    if (aim_ != MomentsAim::kNone) {
      moments.cross = mean_of(kCross);
      moments.outputs = mean_of(kOutputs);
    }
    return all_finite ? moments : LayerMoments();
  }

 private:
  enum Part : uint8_t { kRows, kInputs, kOutputs, kCross, kStrips };

  std::vector<int64_t> choose_rows(const Batch& batch, const Shape& input,
                                   const Tensor& marks) const {
    std::vector<int64_t> rows = unpadded_rows(matrix_, input, marks);
    if (!samples_) return rows;
    const int64_t wanted = std::max(kFewestRows, kRowsPerColumn * matrix_.columns());
    const int64_t share = divide_up(wanted * batch.samples, *samples_);
    if (share >= std::ssize(rows)) return rows;
    return sample_evenly(rows, share, random_bits(seed_, batch.index));
  }

  LayerMatrix matrix_;
  uint64_t seed_;
  std::optional<int64_t> samples_;
  MomentsAim aim_;
  size_t first_;
};

// Where a layer's tensors are among the outputs of the slices.
struct LayerTaps {
  size_t input;
  std::optional<size_t> addend;  // the other operand of its sum
  std::optional<size_t> aimed;   // in the reference
};

LayerTaps tap_layer(const MomentsRequest& request, MomentsAim aim, SliceOutputs& own,
                    std::optional<SliceOutputs>& reference) {
  const Node& node = own.node(request.layer);
  LayerTaps taps{own.add(node.inputs[0])};
  if (aim == MomentsAim::kNone || !reference) return taps;
  if (request.sum.empty()) {
    taps.aimed = reference->add(reference->node(request.layer).outputs[0]);
  } else {
    taps.addend = own.add(own.addend(request.sum, request.layer));
    taps.aimed = reference->add(reference->node(request.sum).outputs[0]);
  }
  return taps;
}

}  // namespace

std::vector<LayerMoments> gather_moments(Sweep& sweep, Sweep::Slices slices,
                                         const std::vector<MomentsRequest>& requests,
                                         uint64_t seed) {
  SliceOutputs own(slices.model);
  std::optional<SliceOutputs> reference;
  if (slices.reference) reference.emplace(*slices.reference);
  std::vector<Shape> shapes;
  std::vector<LayerSums> layers;
  std::vector<LayerTaps> taps;
  std::vector<size_t> places;  // of each request, in `layers`
  std::map<std::string, size_t> products_by_input;
  for (const MomentsRequest& request : requests) {
    const Node& node = own.node(request.layer);
    const MomentsAim aim = reference ? request.aim : MomentsAim::kNone;
    // Products of one input, as a query's, a key's and a value's are, have the same moments.
    const bool may_share =
        node.op != "Conv" && !transposes_operand(node, 0) && aim != MomentsAim::kOutput;
    places.push_back(
        may_share ? products_by_input.try_emplace(node.inputs[0], layers.size()).first->second
                  : layers.size());
    if (places.back() < layers.size()) continue;
    const auto samples =
        request.takes_every_row ? std::nullopt : std::optional(sweep.sample_count());
    layers.emplace_back(node, request.weight_shape, aim, samples, seed, shapes);
    taps.push_back(tap_layer(request, aim, own, reference));
  }
  if (slices.reference && slices.reference->graph.outputs.empty()) slices.reference.reset();

  const auto observe = [&](const Batch& batch, const Values& x, const Values& y,
                           const Worker::AddTerm& add_term) {
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto [input, addend, aimed] = taps[i];
      Tensor wanted = aimed ? y[*aimed].tensor : Tensor();
      if (addend) wanted = std::move(wanted) - x[*addend].tensor;
      layers[i].add(batch, x[input], wanted, add_term);
    }
  };
  Tensors sums = sweep.sum(slices, shapes, observe);

  std::vector<LayerMoments> distinct;
  distinct.reserve(layers.size());
  for (const LayerSums& layer : layers) distinct.push_back(layer.finish(sums));
  std::vector<LayerMoments> moments;
  moments.reserve(places.size());
  for (const size_t place : places) moments.push_back(distinct[place]);
  return moments;
}

}  // namespace wring
