#include "compression/language/solving/held_rows.h"

#include <map>
#include <mutex>

#include "compression/language/solving/rounds.h"
#include "compression/layerwise/layer_taps.h"
#include "core/base/arithmetic.h"
#include "core/graph/packed/packing.h"
#include "core/graph/spill.h"
#include "core/tensor/device.h"
#include "core/tensor/finite.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/pack/strip_factor.h"

namespace wring {
namespace {

// Each count of rows has kernels of its own, and an expert gets another count in every batch.
constexpr int64_t kRowsAtOnce = 32;

// Where a tensor is among the outputs of the slices.
struct Tap {
  // Undefined if the rows do not correspond, as after a selection that depends on the data.
  Tensor shortfall(const Values& x, const Values& y) const {
    const bool are_alike = x[own].tensor.shape() == y[*reference].tensor.shape();
    return are_alike ? y[*reference].tensor - x[own].tensor : Tensor();
  }

  size_t own;
  std::optional<size_t> reference;
};

// One input, and at most one layer with a sum.
struct Reader {
  enum Sum : uint8_t { kRows, kSquares, kValues, kInputDrift, kAddendDrift, kSums };

  // Float32 [rows, any].
  struct Rows {
    Tensor values;
    Tensor shortfall;
    Tensor of_addend;
  };

  Rows read(const Values& x, const Values& y, bool wants_shortfall) const {
    const Value& value = x[input.own];
    const std::vector<int64_t> rows = unpadded_rows(matrix, value.tensor.shape(), value.marks);
    if (rows.empty()) return {};
    const auto chosen = [&](const Tensor& all) { return squeeze(chosen_rows(all, rows), 0); };
    Rows found{chosen(matrix.input_rows(value.tensor))};
    if (!wants_shortfall || !input.reference) return found;
    if (const Tensor more = input.shortfall(x, y); more.defined()) {
      found.shortfall = chosen(matrix.input_rows(more));
    }
    if (const Tensor more = addend ? addend->shortfall(x, y) : Tensor();
        more.defined() && found.shortfall.defined()) {
      const Shape output = matrix.output_shape(value.tensor.shape());
      found.of_addend = chosen(matrix.output_rows(broadcast_to(more, output)));
    }
    return found;
  }

  size_t first_layer;
  LayerMatrix matrix;
  bool is_centred;
  Tap input;
  std::optional<Tap> addend;
};

// Threads may share it.
class Holder {
 public:
  explicit Holder(const Pass& pass) : type_(operand_type(pass.precision)) {}

  Tensor hold(const Tensor& rows) {
    const Shape shape{round_up(rows.dim(0), kRowsAtOnce), rows.dim(1)};
    Tensor held = row_major(cast(rows, type_));
    if (shape != rows.shape()) {
      held = row_major(pad(held, {0, 0}, {shape[0] - rows.dim(0), 0}, full({}, 0, type_)));
    }
    if (&held.device() != &host() && held.device().has_room_for(0)) return held;
    held = to_device(held, host());
    const std::scoped_lock lock(mutex_);
    room_ -= held.byte_count();
    if (room_ < 0) spill_.move_out({&held});
    return held;
  }

 private:
  DType type_;
  std::mutex mutex_;
  int64_t room_ = kHeldBytesInMemory;
  Spill spill_;
};

// Layers that read one input alike, as a query, a key and a value do, get one reader.
std::vector<Reader> find_readers(Sweep::Slices& slices, const std::vector<RoundLayer>& layers,
                                 HeldRound& round) {
  SliceOutputs own(slices.model);
  std::optional<SliceOutputs> reference;
  if (slices.reference) reference.emplace(*slices.reference);
  std::vector<Reader> readers;
  std::map<std::tuple<std::string, LayerAim, std::string, bool, std::array<int64_t, 3>>, size_t>
      places;
  for (const auto& [layer, shared, has_bias] : layers) {
    const Node& node = own.node(layer->name);
    const BlockScheme& scheme = layer->settings.format->scheme;
    const LayerAim aim = reference ? aim_of(*layer) : LayerAim::kNone;
    const auto [place, is_new] =
        places.try_emplace({node.inputs[0], aim, aim == LayerAim::kSum ? layer->name : "", has_bias,
                            ordering_key(scheme)},
                           readers.size());
    round.layers.push_back({place->second});
    if (!is_new) continue;
    round.inputs.push_back({&scheme});
    Reader& reader =
        readers.emplace_back(Reader{round.layers.size() - 1,
                                    *LayerMatrix::of(node, as_read_by(node, layer->weight).shape()),
                                    has_bias,
                                    {own.add(node.inputs[0])}});
    if (aim == LayerAim::kNone) continue;
    reader.input.reference = reference->add(reference->node(layer->name).inputs[0]);
    if (aim == LayerAim::kInput) continue;
    reader.addend = {own.add(own.addend(layer->sum, layer->name)),
                     reference->add(reference->addend(layer->sum, layer->name))};
  }
  if (slices.reference && slices.reference->graph.outputs.empty()) slices.reference.reset();
  return readers;
}

// Reader::kSums of them for each reader.
Tensors sum_columns(Sweep& sweep, Sweep::Slices slices, const std::vector<Reader>& readers) {
  std::vector<Shape> shapes;
  bool reads_reference = false;
  for (const Reader& reader : readers) {
    const Shape columns{1, reader.matrix.columns()};
    const auto if_centred = [&](const Shape& shape) { return reader.is_centred ? shape : Shape{}; };
    shapes.insert(shapes.end(), {{},
                                 columns,
                                 if_centred(columns),
                                 if_centred(columns),
                                 if_centred({1, reader.matrix.outputs()})});
    reads_reference |= reader.is_centred;
  }
  if (!reads_reference) slices.reference.reset();
  const auto observe = [&](const Batch& /*batch*/, const Values& x, const Values& y,
                           const Worker::AddTerm& add_term) {
    for (size_t at = 0; at < readers.size(); ++at) {
      const auto [values, shortfall, of_addend] = readers[at].read(x, y, readers[at].is_centred);
      const auto add = [&](Reader::Sum sum, const Tensor& rows) {
        if (rows.defined()) add_term(at * Reader::kSums + sum, reduce(ReduceOp::kSum, rows, {0}));
      };
      if (!values.defined()) continue;
      add_term(at * Reader::kSums + Reader::kRows,
               Tensor::scalar(static_cast<double>(values.dim(0))));
      add(Reader::kSquares, map(MapOp::kSquare, values));
      if (!readers[at].is_centred) continue;
      add(Reader::kValues, values);
      add(Reader::kInputDrift, shortfall);
      add(Reader::kAddendDrift, of_addend);
    }
  };
  return sweep.sum(slices, shapes, observe);
}

void describe_input(size_t place, const Reader& reader, std::span<const Tensor> sums,
                    HeldRound& round) {
  const auto rows = sums[Reader::kRows].item<double>();
  if (rows == 0 || !std::ranges::all_of(sums, [](const Tensor& sum) { return is_finite(sum); }))
    return;
  const auto mean_of = [&](Reader::Sum sum) { return sums[sum] * (1 / rows); };
  HeldInput& input = round.inputs[place];
  input.rows = static_cast<int64_t>(rows);
  Tensor variances = mean_of(Reader::kSquares);
  if (reader.is_centred) {
    input.means = mean_of(Reader::kValues);
    variances = map(MapOp::kRelu, std::move(variances) - input.means * input.means);
  }
  input.order = order_columns(variances.to_vector<float>(), *input.scheme);
  const Tensor unit =
      Conditioning::unit(mean(variances, {1}), mean(mean_of(Reader::kSquares), {1}));
  input.scale = 1 / (rows * unit.item<double>());
  for (HeldLayer& layer : round.layers) {
    if (layer.input != place || !reader.is_centred) continue;
    layer.input_drift = swap_axes(mean_of(Reader::kInputDrift), 0, 1);
    if (reader.addend) layer.addend_drift = swap_axes(mean_of(Reader::kAddendDrift), 0, 1);
  }
}

// `turned_weights` are defined if the layer aims at a sum.
void hold_batch(Reader::Rows rows, int64_t batch, const Tensor& turned_weights, Precision precision,
                Holder& holder, HeldInput& input, HeldLayer& layer) {
  auto& [values, shortfall, of_addend] = rows;
  if (!values.defined()) return;
  if (input.means.defined()) values = std::move(values) - input.means;
  input.values[batch] = holder.hold(
      take(cast(std::move(values), operand_type(precision)), Tensor::of(input.order), 1));
  if (!shortfall.defined()) return;
  if (!turned_weights.defined()) {
    input.shortfall[batch] = holder.hold(shortfall);
    return;
  }
  // Both models have the same float weights here, so one product gives the difference.
  Tensor missing = multiply(shortfall, turned_weights, precision);
  if (of_addend.defined()) missing = std::move(missing) + of_addend;
  layer.shortfall[batch] = holder.hold(missing);
}

}  // namespace

HeldRound hold_rows(Sweep& sweep, Sweep::Slices slices, const std::vector<RoundLayer>& layers,
                    const Pass& pass) {
  HeldRound round;
  const std::vector<Reader> readers = find_readers(slices, layers, round);
  const Tensors sums = sum_columns(sweep, slices, readers);
  Tensors turned_weights(readers.size());
  for (size_t at = 0; at < readers.size(); ++at) {
    const Reader& reader = readers[at];
    describe_input(at, reader, std::span(sums).subspan(at * Reader::kSums, Reader::kSums), round);
    if (round.inputs[at].rows == 0) continue;
    round.inputs[at].values.resize(sweep.batch_count());
    if (!reader.input.reference) continue;
    (reader.addend ? round.layers[reader.first_layer].shortfall : round.inputs[at].shortfall)
        .resize(sweep.batch_count());
    if (!reader.addend) continue;
    const Tensor& weight = layers[reader.first_layer].packed->weight;
    turned_weights[at] =
        swap_axes(cast(to_device(weight, pass.device), operand_type(pass.precision)), 0, 1);
  }

  Holder holder(pass);
  sweep.visit(slices, [&](const Batch& batch, const Values& x, const Values& y) {
    for (size_t at = 0; at < readers.size(); ++at) {
      if (round.inputs[at].rows == 0) continue;
      hold_batch(readers[at].read(x, y, true), batch.index, turned_weights[at], pass.precision,
                 holder, round.inputs[at], round.layers[readers[at].first_layer]);
    }
  });
  return round;
}

}  // namespace wring
