#include "compression/language/solving/round_solving.h"

#include <future>

#include "compression/language/solving/shared_factoring.h"
#include "core/base/arithmetic.h"
#include "core/tensor/encoding.h"
#include "core/tensor/finite.h"
#include "core/tensor/layers.h"
#include "core/tensor/layout.h"
#include "core/tensor/math.h"
#include "quant/layer.h"
#include "quant/pack/block_solver.h"
#include "worker/comm/communicator.h"
#include "worker/comm/team.h"

namespace wring {
namespace {

Tensor rows_of(const Tensor& all, Stretch rows) {
  return all.defined() ? slice(all, 0, rows.first, rows.size()) : Tensor();
}

PackedRows as_packed(const PackedFormat& format, const RoundedRows& rounded) {
  return {.bytes = format.pack(rounded.coded), .error = rounded.error, .energy = rounded.energy};
}

// A collective. Each of `parts` is filled in on every rank, from the one that is its `peer`.
void spread(Team& team, const std::vector<Transfer>& parts, Device& device) {
  std::vector<Transfer> sent;
  std::vector<Transfer> received;
  int64_t bytes = 0;
  for (const auto& [owner, values] : parts) {
    bytes += values.byte_count();
    if (owner != team.rank()) received.push_back({owner, values});
    for (int rank = 0; owner == team.rank() && rank < team.size(); ++rank) {
      if (rank != owner) sent.push_back({rank, values});
    }
  }
  const WorkTrace::Span span(team.trace(), WorkTrace::Kind::kAllGather, bytes);
  team.exchange(sent, received, device);
}

class RoundSolver {
 public:
  RoundSolver(HeldRound held, const std::vector<RoundLayer>& layers, const SolverOptions& options,
              const Pass& pass, int64_t batches)
      : held_(std::move(held)),
        layers_(layers),
        options_(options),
        pass_(pass),
        seating_(Seating::of(pass.team, pass.threads)),
        sums_(pass, seating_, batches) {
    for (size_t layer = 0; layer < layers.size(); ++layer) {
      const Tensor& weight = layers[layer].packed->weight;
      const int64_t row_bytes = layers[layer].packed->settings.format->row_bytes(weight.dim(1));
      bytes_.push_back(Tensor::empty({weight.dim(0), row_bytes}, DType::kUInt8));
      const int64_t count = outputs_of_task(weight.dim(0), pass.device);
      for (int64_t first = 0; first < weight.dim(0); first += count) {
        layer_of_task_.push_back(layer);
        tasks_.push_back({&input_of(layer).values,
                          {0, weight.dim(1)},
                          &held_.layers[layer].shortfall,
                          {first, std::min(first + count, weight.dim(0))},
                          seating_.owner(std::ssize(tasks_))});
      }
    }
  }

  std::vector<PackedRows> solve() && {
    std::future<std::vector<SumForOwner>> first_slopes;
    const auto start_slopes = [&] {
      const auto when = pass_.team.size() > 1 ? std::launch::async : std::launch::deferred;
      first_slopes = std::async(when, [this] { return own_slopes(wave_from(0)); });
    };
    factors_ = factor_inputs(held_.inputs, sums_, options_, pass_, seating_, start_slopes);
    for (size_t input = 0; input < factors_.size(); ++input) crosses_.push_back(solve_cross(input));

    std::vector<std::vector<PackedRows>> parts(layers_.size());
    for (Stretch wave = wave_from(0); wave.size() > 0; wave = wave_from(wave.end)) {
      std::vector<SumForOwner> slopes;
      {
        const WorkTrace::Span span(pass_.team.trace(), WorkTrace::Kind::kBatches, sums_.batches(),
                                   "summing products");
        slopes = first_slopes.valid() ? first_slopes.get() : own_slopes(wave);
      }
      for (auto& [task, rows] : solve_wave(wave, sums_.send(std::move(slopes)))) {
        parts[layer_of_task_[task]].push_back(std::move(rows));
      }
    }
    std::vector<PackedRows> solved;
    solved.reserve(parts.size());
    for (size_t layer = 0; layer < parts.size(); ++layer) {
      solved.emplace_back(join_rows(parts[layer])).bytes = std::move(bytes_[layer]);
    }
    return solved;
  }

 private:
  using Results = std::map<int64_t, PackedRows>;  // by task

  const HeldInput& input_of(size_t layer) const { return held_.inputs[held_.layers[layer].input]; }

  Stretch wave_from(int64_t task) const {
    return {task, task + static_cast<int64_t>(sums_.count_wave(std::span(tasks_).subspan(task)))};
  }

  bool has_own_slope(int64_t task) const { return !tasks_[task].right->empty(); }

  // Of the tasks that have their own.
  std::vector<SumForOwner> own_slopes(Stretch wave) const {
    std::vector<Band> bands;
    for (int64_t task = wave.first; task < wave.end; ++task) {
      if (has_own_slope(task)) bands.push_back(tasks_[task]);
    }
    return sums_.sum_own(bands);
  }

  // From a sum of the input's rows by some shortfalls, to what its columns owe for those.
  Tensor to_debts(size_t place, Tensor sum) const {
    const HeldInput& input = held_.inputs[place];
    const Conditioning conditioning(sum.dim(0), input.rows, options_);
    sum = row_major(std::move(sum) * (input.scale * conditioning.slope_share));
    solve_in_place(factors_[place], sum);
    return sum;
  }

  // Those for the input's own shortfalls, turned: [its columns, its columns in the factor's order],
  // on every rank. A layer that widens gets its debts from that more quickly than from its outputs.
  Tensor solve_cross(size_t place) const {
    const HeldInput& input = held_.inputs[place];
    if (input.shortfall.empty()) return {};
    const int64_t columns = std::ssize(input.order);
    const int64_t count = outputs_of_task(columns, pass_.device);
    std::vector<Band> bands;
    for (int64_t first = 0; first < columns; first += count) {
      bands.push_back({&input.values,
                       {0, columns},
                       &input.shortfall,
                       {first, std::min(first + count, columns)},
                       seating_.owner(std::ssize(bands))});
    }
    Tensors sums = sums_.sum(bands);
    Tensor cross = Tensor::empty({columns, columns}, operand_type(pass_.precision), pass_.device);
    std::vector<size_t> own;
    std::vector<Transfer> parts;
    for (size_t at = 0; at < bands.size(); ++at) {
      parts.push_back({bands[at].owner, rows_of(cross, bands[at].columns)});
      if (bands[at].owner == pass_.team.rank()) own.push_back(at);
    }
    pass_.run_own_tasks("solving for slopes", std::ssize(own), [&](int64_t task) {
      const Tensor debts = to_debts(place, std::exchange(sums[own[task]], {}));
      assign(rows_of(cross, bands[own[task]].columns), swap_axes(debts, 0, 1));
    });
    spread(pass_.team, parts, pass_.device);
    return cross;
  }

  // The results have no bytes: those go straight to their places in `bytes_`.
  Results solve_wave(Stretch wave, Tensors slopes) const {
    std::vector<std::pair<int64_t, Tensor>> own;
    std::vector<Transfer> places;
    auto slope = slopes.begin();
    for (int64_t task = wave.first; task < wave.end; ++task) {
      places.push_back(
          {tasks_[task].owner, rows_of(bytes_[layer_of_task_[task]], tasks_[task].columns)});
      Tensor summed = has_own_slope(task) ? std::move(*slope++) : Tensor();
      if (tasks_[task].owner == pass_.team.rank()) own.emplace_back(task, std::move(summed));
    }
    std::vector<std::pair<int64_t, PackedRows>> solved(own.size());
    pass_.run_own_tasks("rounding", std::ssize(own), [&](int64_t at) {
      auto& [task, summed] = own[at];
      solved[at] = {task, solve_task(task, std::move(summed))};
      assign(places[task - wave.first].values, std::exchange(solved[at].second.bytes, {}));
    });
    Results all;
    for (const std::string& message : pass_.team.all_gather(encode(solved))) {
      for (auto& result : decoded<decltype(solved)>(message)) all.insert(std::move(result));
    }
    spread(pass_.team, places, host());
    return all;
  }

  PackedRows solve_task(int64_t task, Tensor slope) const {
    const size_t place = layer_of_task_[task];
    const RoundLayer& layer = layers_[place];
    const HeldLayer& held = held_.layers[place];
    const HeldInput& input = input_of(place);
    const Stretch outputs = tasks_[task].columns;
    if (input.rows == 0) return pack_nearest(layer, outputs.first, outputs.size(), pass_.device);

    const Tensor weights = rows_of(layer.packed->weight, outputs);
    Tensor owed = slope.defined() ? to_debts(held.input, std::move(slope)) : Tensor();
    if (const Tensor& cross = crosses_[held.input]; cross.defined()) {
      owed = multiply(swap_axes(cross, 0, 1), swap_axes(weights, 0, 1), pass_.precision);
    }
    if (owed.defined() && !is_finite(owed)) owed = {};  // the reference failed, and not this model
    const PackedFormat& format = *layer.packed->settings.format;
    const RoundedRows rounded = solve_blocks(weights, factors_[held.input], owed, format.scheme,
                                             rows_of(layer.shared_factors, outputs));
    PackedRows rows = as_packed(format, rounded);
    rows.data_rows = input.rows;
    if (!layer.has_bias) return rows;
    const Tensor exact = cast(weights, DType::kFloat32);
    Tensor shift =
        matmul(exact, held.input_drift) +
        matmul(exact - weights_of(format.scheme, rounded.coded), swap_axes(input.means, 0, 1));
    if (held.addend_drift.defined()) shift = std::move(shift) + rows_of(held.addend_drift, outputs);
    rows.bias_shift = reshape(shift, {-1});
    return rows;
  }

  HeldRound held_;
  const std::vector<RoundLayer>& layers_;
  const SolverOptions& options_;
  const Pass& pass_;
  Seating seating_;
  BandSums sums_;
  std::vector<Band> tasks_;  // each as its slope would be summed
  std::vector<size_t> layer_of_task_;
  Tensors bytes_;  // by layer, on the host
  // By input.
  std::vector<StripFactor> factors_;
  Tensors crosses_;
};

}  // namespace

PackedRows join_rows(std::span<const PackedRows> parts) {
  PackedRows whole{.data_rows = parts.front().data_rows};
  Tensors bytes;
  Tensors shifts;
  for (const PackedRows& part : parts) {
    if (part.bytes.defined()) bytes.push_back(part.bytes);
    if (part.bias_shift.defined()) shifts.push_back(part.bias_shift);
    whole.error += part.error;
    whole.energy += part.energy;
  }
  if (!bytes.empty()) whole.bytes = concatenate(bytes, 0);
  if (!shifts.empty()) whole.bias_shift = concatenate(shifts, 0);
  return whole;
}

PackedRows pack_nearest(const RoundLayer& layer, int64_t first, int64_t count, Device& device) {
  const PackedFormat& format = *layer.packed->settings.format;
  const Stretch outputs{first, first + count};
  return as_packed(format, round_blocks(rows_of(layer.packed->weight, outputs), format.scheme,
                                        rows_of(layer.shared_factors, outputs), device));
}

// On the CPU, tasks of one size, and an even number of them. A GPU gives each output a thread.
int64_t outputs_of_task(int64_t outputs, Device& device) {
  if (&device != &host()) return 4096;
  const int64_t usual = outputs < 16384 ? 128 : 256;
  return round_up(divide_up(outputs, round_up(divide_up(outputs, usual), 2)), kOutputsAtOnce);
}

std::vector<PackedRows> solve_round(Sweep& sweep, Sweep::Slices slices,
                                    const std::vector<RoundLayer>& layers,
                                    const SolverOptions& options, const Pass& pass) {
  return RoundSolver(hold_rows(sweep, std::move(slices), layers, pass), layers, options, pass,
                     sweep.batch_count())
      .solve();
}

}  // namespace wring
