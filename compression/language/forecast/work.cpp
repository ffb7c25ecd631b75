#include "compression/language/forecast/work.h"

#include <algorithm>
#include <set>

#include "compression/language/packing_sweep.h"
#include "compression/language/solving/band_sums.h"
#include "compression/language/solving/round_solving.h"
#include "compression/language/solving/rounds.h"
#include "core/base/arithmetic.h"
#include "core/files/language/step_graph.h"
#include "core/tensor/device.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"

namespace wring {
namespace {

using language::Architecture;

constexpr double kFloatBytes = sizeof(float);

// How often lighter operations pass over each value, found by timing models of several shapes.
constexpr double kPassesOfActivation = 9;  // of a layer's input or output, in a run
constexpr double kPassesOfHolding = 9;     // of one that is held for a sum
constexpr double kPassesOfScore = 6;       // of attention
constexpr double kPassesOfLogit = 14;
constexpr double kPassesOfUnpacking = 3;  // of a weight
// Products with few rows, or of the sizes that attention and factoring have, run more slowly.
constexpr double kSlownessOfSmallProducts = 1.6;
// Freed memory is kept for reuse, though not all of it fits what is asked for next.
constexpr double kMemoryOverUsed = 1.3;

struct Seats {
  explicit Seats(Worker& worker)
      : ranks(worker.pass().team.size()),
        threads(worker.pass().threads),
        all(Seating::of(worker.pass().team, worker.pass().threads).seats()) {}

  // Of work that comes in `count` equal parts: the share of the busiest thread.
  double share(int64_t count) const {
    return count > 0 ? static_cast<double>(divide_up(count, all)) / static_cast<double>(count) : 0;
  }
  // How many threads of a rank have some of it.
  double busy(int64_t count) const {
    return static_cast<double>(std::min(threads, divide_up(count, ranks)));
  }

  int64_t ranks;
  int64_t threads;
  int64_t all;
};

double count(int64_t whole) { return static_cast<double>(whole); }

int64_t packed_bytes(const LayerToPack& layer) {
  return layer.settings.format->file_bytes(layer.weight.size());
}

int64_t widest_activation(const Architecture& model) {
  return std::max({model.width, model.inner_width, model.experts.width});
}

// Of one token's way through the blocks, but for the products with weights.
Forecast count_light_work(const Architecture& model, int64_t length) {
  const double scores = count(count_attention_multiply_adds(model, length)) / count(length);
  const int64_t inner = std::max(model.inner_width, model.experts.used * model.experts.width);
  const double values = count(std::ssize(model.blocks) * (4 * model.width + inner));
  return {.products = scores * kSlownessOfSmallProducts,
          .elements =
              values * kPassesOfActivation + scores / count(2 * model.head_width) * kPassesOfScore};
}

class PackingCount {
 public:
  PackingCount(const Model& model, const std::vector<LayerToPack>& layers, TextSize text,
               Worker& worker)
      : model_(*language::architecture_of(model)),
        layers_(layers),
        text_(text),
        seats_(worker),
        operand_bytes_(count(size_of(operand_type(worker.precision())))),
        streams_(needs_reference(layers) ? 2 : 1),
        own_tokens_(count(text.tokens) * seats_.share(text.batches)) {
    for (const LayerToPack& layer : layers) {
      total_.temporary += packed_bytes(layer);
      const int64_t outputs = layer.weight.dim(0);
      total_.roundings[layer.settings.format] += count(layer.weight.size()) * task_share(outputs);
    }
    if (text.tokens == 0) return;
    for (const Round& round : find_rounds(model.graph, layers)) add_round(round);
    const Forecast light = count_light_work(model_, text.length);
    total_.products += streams_ * own_tokens_ * light.products;
    total_.elements += streams_ * own_tokens_ * light.elements;
    total_.temporary += overflow_;
  }

  const Forecast& total() const { return total_; }

 private:
  double task_share(int64_t outputs) const {
    return seats_.share(divide_up(outputs, outputs_of_task(outputs, host())));
  }

  // Of the tokens.
  double share_reaching(const LayerToPack& layer) const {
    const auto& experts = model_.experts;
    return layer.role == LayerRole::kExpert ? count(experts.used) / count(experts.count) : 1;
  }

  // Bytes, for one round.
  struct Room {
    double held = 0;     // of each token
    double solving = 0;  // factors, and the packed rows on their way
    double running = 0;  // weights that are decoded
    double band = 0;     // the largest that is summed at once
    int64_t bands = 0;
  };

  void add_input(const LayerToPack& reader, LayerAim aim, Room& room) {
    const double columns = count(reader.weight.dim(1));
    const double tokens = own_tokens_ * share_reaching(reader);
    const double square = columns * columns;
    const double held = aim == LayerAim::kInput ? 2 : 1;
    total_.products += tokens * square * (held - 0.5);
    total_.elements += (tokens * columns * kPassesOfHolding +
                        square * seats_.share(seats_.all) * count(text_.batches)) *
                       held;
    total_.exact_products +=
        square * columns / 6 * kSlownessOfSmallProducts * task_share(reader.weight.dim(1));
    room.held += columns * share_reaching(reader) * held * operand_bytes_;
    room.solving += square / 2 * (operand_bytes_ + kFloatBytes / count(seats_.ranks));
    if (aim != LayerAim::kInput) return;
    total_.products += square * columns / 2 * task_share(reader.weight.dim(1));
    room.solving += square * (operand_bytes_ + kFloatBytes / count(seats_.ranks));
  }

  void add_layer(const LayerToPack& layer, LayerAim aim, Room& room) {
    const double weights = count(layer.weight.size());
    const double columns = count(layer.weight.dim(1));
    const double tokens = own_tokens_ * share_reaching(layer);
    const double squares = aim == LayerAim::kInput ? 1.5 : aim == LayerAim::kSum ? 1 : 0.5;
    total_.products += weights * columns * squares * task_share(layer.weight.dim(0));
    if (aim == LayerAim::kSum) {
      total_.products += 2 * tokens * weights;
      total_.elements += tokens * count(layer.weight.dim(0)) * kPassesOfHolding;
      room.held += count(layer.weight.dim(0)) * operand_bytes_;
    }
    room.solving += 2 * count(packed_bytes(layer));
    const int64_t outputs = outputs_of_task(layer.weight.dim(0), host());
    room.band = std::max(room.band, kFloatBytes * columns * count(outputs));
    room.bands += divide_up(layer.weight.dim(0), outputs);
    if (layer.role == LayerRole::kHead) return;  // nothing runs it
    total_.products += streams_ * tokens * weights;
    total_.elements += weights * kPassesOfUnpacking / count(seats_.threads);
    const bool is_read_in_place = count(size_of(layer.weight.dtype())) == operand_bytes_;
    room.running += weights * operand_bytes_ * (is_read_in_place ? 1 : streams_);
  }

  void add_round(const Round& round) {
    Room room;
    std::set<std::string> inputs;
    for (const size_t place : round) {
      const LayerToPack& layer = layers_[place];
      const LayerAim aim = streams_ > 1 ? aim_of(layer) : LayerAim::kNone;
      if (inputs.insert(layer.input).second) add_input(layer, aim, room);
      add_layer(layer, aim, room);
    }
    const double tokens_of_rank = count(text_.tokens) / count(seats_.ranks);
    const double crossing =
        streams_ * count(model_.width + widest_activation(model_)) * kFloatBytes;
    const double stream = tokens_of_rank * crossing;
    const double held = tokens_of_rank * room.held;
    const double stored =
        std::min(stream, count(kStreamBytesInMemory)) + std::min(held, count(kHeldBytesInMemory));
    overflow_ = std::max(overflow_, static_cast<int64_t>(stream + held - stored));

    const double batch = count(text_.tokens) / count(text_.batches) * crossing * 2;
    // A wave's sums are both sent and received, and a task holds several arrays of their size.
    const double wave =
        std::min(count(room.bands) * room.band,
                 std::max(count(BandSums::kBytesOfWave), count(seats_.all) * room.band));
    const double tasks = 2 * wave + seats_.busy(room.bands) * 6 * room.band;
    const double working =
        std::max(room.running + seats_.busy(text_.batches) * batch, room.solving + tasks);
    total_.memory =
        std::max(total_.memory, static_cast<int64_t>(stored + working * kMemoryOverUsed));
  }

  Architecture model_;
  const std::vector<LayerToPack>& layers_;
  TextSize text_;
  Seats seats_;
  double operand_bytes_;
  double streams_;
  double own_tokens_;  // of the busiest thread
  int64_t overflow_ = 0;
  Forecast total_;
};

// One model's run through `text`, which widens each weight for each of the `parts` of a batch.
Forecast count_whole_runs(const Architecture& model, TextSize text, int64_t parts,
                          const Seats& seats) {
  const double share = seats.share(text.batches);
  const double weights = count(count_token_multiply_adds(model));
  const Forecast light = count_light_work(model, text.length);
  const double widest = count(widest_activation(model));
  const double rows = count(text.tokens) / count(text.batches * parts);
  return {.memory = static_cast<int64_t>(seats.busy(text.batches) * kFloatBytes * widest *
                                         (count(model.width) + 3 * rows) * kMemoryOverUsed),
          .exact_products = share * count(text.tokens) * (weights + light.products),
          .elements = share * (count(text.tokens) * light.elements +
                               count(text.batches * parts) * weights * kPassesOfUnpacking)};
}

}  // namespace

TextSize TextSize::of(const Dataset* text) {
  if (text == nullptr) return {};
  const int64_t length = text->read(0).inputs.at(language::kTokenIds).dim(1);
  return {text->sample_count() * length, text->batch_count(), length};
}

Forecast forecast_packing(const Model& model, const std::vector<LayerToPack>& layers, int passes,
                          OwnTextAmount own_text, const StepContext& context) {
  const Architecture architecture = *language::architecture_of(model);
  if (passes == 0 && std::ranges::none_of(layers, is_solved)) {
    return PackingCount(model, layers, {}, context.worker).total();
  }
  const int64_t own_tokens = count_own_tokens(model, context.calibration, own_text);
  TextSize text = TextSize::of(context.calibration);
  text.length = (text.tokens * text.length + own_tokens * kOwnSequenceLength) /
                std::max<int64_t>(text.tokens + own_tokens, 1);
  text.tokens += own_tokens;
  text.batches += divide_up(own_tokens, tokens_of_own_batch(context.calibration));

  Forecast total = forecast_own_text(architecture, own_tokens, context.worker);
  for (int pass = 0; pass < passes && text.tokens > 0; ++pass) {
    total.then(count_whole_runs(architecture, text, 1, Seats(context.worker)));
  }
  // The keys and values of its own text are gone by then.
  const int64_t cache = std::exchange(total.temporary, 0);
  total.then(PackingCount(model, layers, text, context.worker).total());
  total.temporary = std::max(total.temporary, cache);
  return total;
}

Forecast forecast_own_text(const Architecture& model, int64_t tokens, Worker& worker) {
  const Seats seats(worker);
  const int64_t tasks = divide_up(tokens, kOwnSequenceLength * kOwnSequencesOfTask);
  if (tasks == 0) return {};
  const double own = count(tokens) * seats.share(tasks);
  const double weights = count(count_token_multiply_adds(model));
  const double cached = count(std::ssize(model.blocks) * 2 * model.key_heads * model.head_width);
  const double steps = count(divide_up(tasks, seats.all) * kOwnSequenceLength);
  return {.temporary = static_cast<int64_t>(seats.busy(tasks) * count(tokens / tasks) * cached *
                                            kFloatBytes),
          .products = own * weights * kSlownessOfSmallProducts,
          .elements =
              steps * weights * kPassesOfUnpacking +
              own * (count_light_work(model, 1).elements + cached * count(2 * kOwnSequenceLength) +
                     count(model.vocabulary) * kPassesOfLogit)};
}

Forecast forecast_evaluation(const Architecture& model, TextSize text, Worker& worker) {
  const Seats seats(worker);
  const int64_t sequences = divide_up(text.tokens, text.batches * text.length);
  const int64_t at_once =
      std::clamp<int64_t>(kMostLogitsOfPart / (model.vocabulary * text.length), 1, sequences);
  const Forecast one = count_whole_runs(model, text, divide_up(sequences, at_once), seats);
  Forecast total = one;
  total.then(one);
  // Those of both models, the pieces of one, and what the metrics make of them.
  total.memory += static_cast<int64_t>(seats.busy(text.batches) * 4 * kFloatBytes *
                                       count(at_once * text.length * model.vocabulary));
  total.elements +=
      seats.share(text.batches) * count(text.tokens * model.vocabulary) * kPassesOfLogit;
  return total;
}

}  // namespace wring
