// Worker's passes that score a model.
#include <algorithm>
#include <cmath>
#include <optional>

#include "core/files/language/architecture.h"
#include "core/runtime/executor.h"
#include "core/stats/paired_blocks.h"
#include "core/tensor/layout.h"
#include "worker/comm/team.h"
#include "worker/pass/language_model.h"
#include "worker/pass/padding.h"
#include "worker/pass/resumable.h"
#include "worker/pass/scorer.h"
#include "worker/pass/weight_copies.h"
#include "worker/predictor.h"
#include "worker/worker.h"

namespace wring {

template <typename Archive>
void serialize(Archive& archive, Scores& scores) {
  auto& [baseline, compressed, margin] = scores;
  archive(baseline, compressed, margin);
}

namespace {

bool is_command(const MetricOptions& options) { return make_metric(options) == nullptr; }

// One for each metric but the commands, in order.
std::vector<Scorer> make_scorers(const std::vector<MetricOptions>& metrics, const Model& model,
                                 const Dataset* data) {
  std::vector<Scorer> scorers;
  for (const MetricOptions& options : metrics) {
    if (is_command(options)) continue;
    if (data == nullptr) throw InputError("metric {} needs data; add `data.eval`", options.name);
    scorers.emplace_back(options, model, *data);
  }
  return scorers;
}

// What one scorer has gathered of each model.
struct States {
  MetricState baseline;
  MetricState compressed;
  PairedBlocks blocks;

  template <typename Archive>
  void serialize(Archive& archive) {
    archive(baseline, compressed, blocks);
  }
};

void merge_into(std::vector<States>& total, std::vector<States> more) {
  for (size_t index = 0; index < total.size(); ++index) {
    total[index].baseline.merge(std::move(more[index].baseline));
    total[index].compressed.merge(std::move(more[index].compressed));
    total[index].blocks.merge(std::move(more[index].blocks));
  }
}

// `sqnr` has no drop, being infinite for the original.
bool has_margin(const Scorer& scorer, Margins margins) {
  return margins == Margins::kFind && std::isfinite(scorer.perfect().value_or(0));
}

// `outputs` are the compressed model's, or null if there is none.
void add_batch(const std::vector<Scorer>& scorers, const Batch& batch,
               const MarkedTensors& reference, const MarkedTensors* outputs, Margins margins,
               std::vector<States>& by_metric) {
  SharedSummaries summaries;
  for (size_t index = 0; index < scorers.size(); ++index) {
    const Scorer& scorer = scorers[index];
    States& states = by_metric[index];
    MetricInput before = scorer.select(batch, reference, reference);
    MetricInput after = outputs != nullptr ? scorer.select(batch, *outputs, reference) : before;
    summaries.attach(scorer, before, after);
    if (outputs == nullptr || !scorer.perfect()) scorer.add(before, states.baseline);
    if (outputs == nullptr) continue;
    scorer.add(after, states.compressed);
    if (has_margin(scorer, margins)) {
      states.blocks.add(scorer.metric(), scorer.perfect() ? nullptr : &before, after);
    }
  }
}

// By scorer. With no `compressed` model, only the baseline's are filled.
std::vector<States> gather_states(const Pass& pass, const Candidate& baseline,
                                  const Candidate* compressed, const Dataset& data,
                                  const std::vector<Scorer>& scorers, Margins margins) {
  const WeightCopies copies = choose_copies(*baseline.model, data);
  const Predictor predict_baseline(baseline, pass.device, copies);
  std::optional<Predictor> predict_compressed;
  const Engine* engine = compressed != nullptr ? compressed->engine : nullptr;
  if (compressed != nullptr && engine == nullptr) {
    predict_compressed.emplace(*compressed, pass.device, copies);
  }

  const std::vector<States> empty(scorers.size(), {.blocks = PairedBlocks(data.sample_count())});
  std::vector<std::vector<States>> by_thread(pass.threads, empty);
  std::vector<States> whole = empty;
  const PassTotal total = total_in(whole, [&] {
    std::vector<States> own = empty;
    for (std::vector<States>& states : by_thread) merge_into(own, std::exchange(states, empty));
    for (const std::string& bytes : pass.team.all_gather(encode(own))) {
      merge_into(whole, decoded<std::vector<States>>(bytes));
    }
  });
  const auto score = [&](int thread, const Batch& batch) {
    // It goes first, so that its decoded weights are never held beside both models' outputs.
    MarkedTensors outputs = predict_compressed ? (*predict_compressed)(batch) : MarkedTensors();
    const MarkedTensors reference = predict_baseline(batch);
    if (engine != nullptr) outputs = run_marked(*engine, batch, reference);
    add_batch(scorers, batch, reference, compressed != nullptr ? &outputs : nullptr, margins,
              by_thread[thread]);
  };
  const BatchCutter cutter(*baseline.model);
  pass.run("evaluating", data, total, [&](int thread, const Batch& batch) {
    for (const Batch& part : cutter.parts_of(batch)) score(thread, part);
  });
  return whole;
}

MetricState merge_states(Team& team, const MetricState& own) {
  MetricState whole;
  for (const std::string& bytes : team.all_gather(encode(own))) {
    whole.merge(decoded<MetricState>(bytes));
  }
  return whole;
}

std::vector<Scores> score_batches(const Pass& pass, const Candidate& baseline,
                                  const Candidate* compressed, const Dataset& data,
                                  const std::vector<Scorer>& scorers, Margins margins) {
  const std::vector<States> states =
      gather_states(pass, baseline, compressed, data, scorers, margins);
  std::vector<Scores> scores;
  for (size_t index = 0; index < scorers.size(); ++index) {
    const Scorer& scorer = scorers[index];
    const double original = compressed != nullptr && scorer.perfect()
                                ? *scorer.perfect()
                                : scorer.result(states[index].baseline);
    scores.push_back(
        {original, compressed != nullptr ? scorer.result(states[index].compressed) : original});
    if (compressed != nullptr && has_margin(scorer, margins)) {
      const double margin = states[index].blocks.margin(scorer.metric());
      if (std::isfinite(margin)) scores.back().margin = margin;
    }
  }
  return scores;
}

// Launchers send an interrupt to the command too, so after one its outcome means nothing.
double score_file(Team& team, Journal& journal, const MetricOptions& options,
                  const std::filesystem::path& model) {
  std::string number;
  std::exception_ptr failure;
  try {
    if (team.is_coordinator()) number = fmt::format("{:a}", run_command(options, model));
  } catch (const Error&) {
    failure = std::current_exception();
  }
  team.barrier();  // the others look for an interrupt only now
  int64_t is_interrupted = journal.need() == CheckpointNeed::kInterrupted ? 1 : 0;
  team.max({&is_interrupted, 1});
  if (is_interrupted != 0) journal.save(CheckpointNeed::kInterrupted);
  if (failure) std::rethrow_exception(failure);
  return std::strtod(team.broadcast(number).c_str(), nullptr);
}

// For checks of shapes and labels. Those of a language model that wring built need no run.
MarkedTensors example_outputs(const Model& model, const Batch& batch, Device& device) {
  const auto architecture = language::architecture_of(model);
  const PaddingTrace padding = PaddingFinder(model).trace(batch);
  if (!architecture || model.graph.outputs.size() != 1 || !padding.inputs.empty() ||
      padding.mask.defined()) {
    return Predictor({&model}, device, WeightCopies::kPerUse)(batch);
  }
  Shape shape = batch.inputs.at(token_input(model)).shape();
  shape.push_back(architecture->vocabulary);
  return {{model.graph.outputs.front(), {full(shape, 0, DType::kFloat32)}}};
}

// Each rank takes a run of batches, so the lowest rank that fails has the first bad label.
void check_labels(Team& team, const Dataset& data, const std::vector<Scorer>& scorers,
                  const std::vector<MetricInput>& examples) {
  if (std::ranges::none_of(scorers, &Scorer::reads_label_array)) return;
  std::vector<MetricState> seen(scorers.size());
  const int64_t end = data.batch_count() * (team.rank() + 1) / team.size();
  for (int64_t batch = data.batch_count() * team.rank() / team.size(); batch < end; ++batch) {
    const NamedTensors labels = data.read_labels(batch);
    for (size_t index = 0; index < scorers.size(); ++index) {
      if (scorers[index].reads_label_array()) {
        scorers[index].check_labels(examples[index], batch, labels, seen[index]);
      }
    }
  }
  for (size_t index = 0; index < scorers.size(); ++index) {
    scorers[index].check_all_labels(merge_states(team, seen[index]));
  }
}

}  // namespace

void Worker::check_metrics(const Model& model, const Dataset& data,
                           const std::vector<MetricOptions>& metrics) {
  check_commands(metrics);
  team_.guard([&] {
    const std::vector<Scorer> scorers = make_scorers(metrics, model, &data);
    if (scorers.empty()) return;
    const Batch batch = BatchCutter(model).parts_of(data.read(0)).front();
    const MarkedTensors outputs = example_outputs(model, batch, device_);
    std::vector<MetricInput> examples;
    for (const Scorer& scorer : scorers) {
      MetricState discarded;
      scorer.add(examples.emplace_back(scorer.select(batch, outputs, outputs)), discarded);
    }
    check_labels(team_, data, scorers, examples);
  });
}

void Worker::check_commands(const std::vector<MetricOptions>& metrics) {
  team_.guard([&] {
    for (const MetricOptions& options : metrics) {
      if (is_command(options) && team_.is_coordinator()) check_command(options);
    }
  });
}

std::vector<Scores> Worker::evaluate(const Candidate& baseline, const Candidate& compressed,
                                     const Dataset* data, const std::vector<MetricOptions>& metrics,
                                     Margins margins) {
  const bool same = baseline.model == compressed.model;
  std::vector<Scores> scores;
  team_.guard([&] {
    const std::vector<Scorer> scorers = make_scorers(metrics, *baseline.model, data);
    if (!scorers.empty()) {
      const std::string place =
          compressed.engine != nullptr ? " in " + compressed.engine->name : "";
      scores = recall(journal_, fmt::format("{} scores{}", scorers.size(), place), [&] {
        return score_batches(pass(), baseline, same ? nullptr : &compressed, *data, scorers,
                             margins);
      });
    }
    for (size_t index = 0; index < metrics.size(); ++index) {
      if (!is_command(metrics[index])) continue;
      const auto score = [&](const Candidate& model) {
        return score_file(team_, journal_, metrics[index], model.file);
      };
      const double original = score(baseline);
      scores.insert(scores.begin() + static_cast<ptrdiff_t>(index),
                    {original, same ? original : score(compressed)});
    }
  });
  return scores;
}

}  // namespace wring
