#include "compression/prune/language_survey.h"

#include <algorithm>
#include <numeric>

#include "compression/layerwise/layer_moments.h"
#include "core/files/language/graph_writer.h"
#include "core/tensor/layout.h"
#include "prune/elimination.h"
#include "prune/language_cut.h"
#include "worker/pass/resumable.h"

namespace wring {
namespace {

// Another expert's output takes the place of that which is lost, and is about as large.
constexpr double kHarmOfSwappedExpert = 2;
constexpr int64_t kBytesOfSurveyedMoment = 16;

// Attention, or the feed-forward half of a block.
struct BlockHalf {
  int64_t block;
  const Node* sum;
  std::string router;                // if it has experts
  std::vector<std::string> readers;  // the layers whose inputs are scored
  int64_t units;                     // that each of them reads
  int64_t unit_width = 1;
};

// Adds nodes to a slice that ends at a half's sum, so that gather_moments sees what they compute.
class HalfProbes {
 public:
  HalfProbes(const language::Architecture& model, const BlockHalf& half, Model& slice)
      : model_(model), half_(half), names_(slice.graph), out_(slice.graph, names_, "survey") {
    added_ = size_of_rows(half.sum->input(1));
    stream_ = size_of_rows(half.sum->outputs[0]);
    if (half.router.empty()) return;
    const std::string shares = out_.node("Softmax", {half.router});
    const std::string best =
        out_.outputs(2, "TopK", {shares, out_.integers({model.experts.used})}, {})[0];
    is_routed_ = out_.as_float(out_.node("GreaterOrEqual", {shares, of_rows("ReduceMin", best)}));
    shares_ = model.experts.renormalizes ? out_.node("Div", {shares, of_rows("ReduceSum", best)})
                                         : shares;
  }

  // Of the size of what the half adds, over the stream's; and of those two sizes.
  MomentsRequest sizes() const {
    const std::string ratio = out_.node("Div", {added_, stream_});
    return probe(out_.node("Concat", {ratio, added_, stream_}, {{"axis", int64_t{1}}}), 3);
  }

  MomentsRequest routes() const { return probe(is_routed_, model_.experts.count); }

  // Of a reader's input, each row scaled by what its output is worth in that token's stream. The
  // few tokens that carry huge values then count no more than the others.
  MomentsRequest inputs(int64_t reader, const GraphIndex& index) const {
    const Node& layer = *index.producer(half_.readers[reader]);
    std::string worth = out_.node("Div", {out_.real(1), stream_});
    if (!half_.router.empty()) {
      const Node& gate =
          *index.producer(module_name(model_, language::Part::kExpertGate, half_.block, reader));
      const std::string own =
          out_.node("Gather", {shares_, out_.integers({reader})}, {{"axis", int64_t{1}}});
      worth = out_.node("Gather",
                        {out_.node("Mul", {worth, own}), index.producer(gate.input(0))->input(1)});
    } else if (layer.outputs[0] != half_.sum->input(1)) {  // a norm lies between
      worth = out_.node("Div", {out_.node("Mul", {worth, added_}), size_of_rows(layer.outputs[0])});
    }
    return probe(out_.node("Mul", {layer.input(0), worth}), half_.units * half_.unit_width);
  }

 private:
  std::string of_rows(const std::string& reduction, const std::string& x) const {
    return out_.node(reduction, {x, out_.integers({1})});
  }

  std::string size_of_rows(const std::string& x) const {
    const std::string squares = of_rows("ReduceSum", out_.node("Mul", {x, x}));
    return out_.node("Sqrt", {out_.node("Add", {squares, out_.real(1e-12)})});
  }

  MomentsRequest probe(const std::string& rows, int64_t columns) const {
    return {out_.node("Gemm", {rows}), {columns, 1}, MomentsAim::kNone};
  }

  const language::Architecture& model_;
  const BlockHalf& half_;
  NameMaker names_;
  language::GraphWriter out_;
  std::string added_;
  std::string stream_;
  std::string shares_;
  std::string is_routed_;
};

// A half that gives a few tokens their huge values shows only in the ratio of the sums.
double harm_of_half(const LayerMoments& sizes) {
  if (sizes.rows == 0) return 0;
  const std::vector<double> squares = sizes.gram.to_vector<double>();
  return std::max(squares[0], squares[4] / squares[8]);
}

class BlockSurvey {
 public:
  BlockSurvey(const language::LanguageModel& model, const Model& graph,
              const SurveyOptions& options, Worker& worker)
      : model_(model), graph_(graph), index_(graph.graph), options_(options), worker_(worker) {}

  std::vector<BlockScores> run(const Dataset& data) const {
    const std::vector<BlockHalf> halves = find_halves();
    std::vector<Stop> stops;
    stops.reserve(halves.size());
    for (const BlockHalf& half : halves) {
      stops.push_back({half.router.empty() ? half.readers.front() : half.router, half.sum->name});
    }
    Sweep sweep("measuring", graph_, nullptr, stops, data, worker_, kRepairBytesInMemory);
    std::vector<BlockScores> blocks(model_.architecture.blocks.size());
    for (size_t stop = 0; stop < halves.size(); ++stop) {
      const BlockHalf& half = halves[stop];
      const bool is_attention = stop % 2 == 0;
      auto [whole, units] = recall(worker_.journal(), "the scores of half a block", [&] {
        return measure(half, is_attention ? options_.heads : options_.channels, sweep, stop);
      });
      BlockScores& block = blocks[half.block];
      block.whole += whole;
      if (is_attention) {
        block.heads = std::move(units.front());
        continue;
      }
      block.channels = std::move(units);
      for (size_t expert = 0; !half.router.empty() && expert < half.readers.size(); ++expert) {
        const std::vector<double>& own = block.channels[expert];
        block.experts.push_back(kHarmOfSwappedExpert *
                                std::accumulate(own.begin(), own.end(), 0.0));
      }
    }
    return blocks;
  }

 private:
  std::vector<BlockHalf> find_halves() const {
    using enum language::Part;
    const language::Architecture& model = model_.architecture;
    std::vector<BlockHalf> halves;
    for (int64_t block = 0; block < std::ssize(model.blocks); ++block) {
      const BlockSums sums = find_block_sums(model, index_, block);
      halves.push_back({block,
                        &sums.attention,
                        "",
                        {module_name(model, kOutput, block)},
                        model.heads,
                        model.head_width});
      if (!model.blocks[block].has_experts) {
        halves.push_back(
            {block, &sums.feed, "", {module_name(model, kDown, block)}, model.inner_width});
        continue;
      }
      halves.push_back(
          {block, &sums.feed, module_name(model, kRouter, block), {}, model.experts.width});
      for (int64_t expert = 0; expert < model.experts.count; ++expert) {
        halves.back().readers.push_back(module_name(model, kExpertDown, block, expert));
      }
    }
    return halves;
  }

  std::vector<double> score_reader(const BlockHalf& half, int64_t reader,
                                   const LayerMoments& moments) const {
    const Tensor& weight = model_.weights.at(half.readers[reader] + ".weight");
    const bool is_turned = model_.architecture.stores_inputs_first;
    return elimination_scores(is_turned ? swap_axes(weight, 0, 1) : weight, moments,
                              half.unit_width, options_.is_repaired);
  }

  // The harm of losing the half, and each unit of each reader. Experts are observed as many at a
  // time as memory allows.
  std::pair<double, UnitScores> measure(const BlockHalf& half, bool scores_units, Sweep& sweep,
                                        size_t stop) const {
    const Sweep::Slices slices = sweep.move_to(stop);
    const int64_t readers = std::ssize(half.readers);
    const int64_t inputs = half.units * half.unit_width;
    const int64_t at_once =
        std::max<int64_t>(options_.repair.most_bytes / kBytesOfSurveyedMoment / inputs / inputs, 1);
    UnitScores scores(readers, std::vector<double>(half.units));
    double whole = 0;
    for (int64_t first = 0; first < (scores_units ? readers : 1); first += at_once) {
      const int64_t count = scores_units ? std::min(at_once, readers - first) : 0;
      Sweep::Slices probed = slices;
      const HalfProbes probes(model_.architecture, half, probed.model);
      std::vector<MomentsRequest> requests;
      requests.reserve(count + 2);
      for (int64_t at = 0; at < count; ++at) requests.push_back(probes.inputs(first + at, index_));
      if (!half.router.empty()) requests.push_back(probes.routes());
      requests.push_back(probes.sizes());
      const std::vector<LayerMoments> moments =
          gather_moments(sweep, std::move(probed), requests, options_.repair.seed);
      whole = harm_of_half(moments.back());

      const auto score = [&](int64_t at, Worker& /*alone*/) {
        return Tensors{Tensor::of(score_reader(half, first + at, moments[at]))};
      };
      const std::vector<Tensors> found = worker_.map("scoring channels", count, score);
      const bool is_routed = !half.router.empty() && moments[count].rows > 0;
      const std::vector<double> routed =
          is_routed ? moments[count].inputs.to_vector<double>() : std::vector(readers, 1.0);
      for (int64_t at = 0; at < count; ++at) {
        scores[first + at] = found[at].front().to_vector<double>();
        for (double& own : scores[first + at]) own *= routed[first + at];
      }
    }
    return {whole, std::move(scores)};
  }

  const language::LanguageModel& model_;
  const Model& graph_;
  GraphIndex index_;
  const SurveyOptions& options_;
  Worker& worker_;
};

}  // namespace

std::vector<BlockScores> survey_blocks(const language::LanguageModel& model, const Model& graph,
                                       const SurveyOptions& options, const Dataset& data,
                                       Worker& worker) {
  return BlockSurvey(model, graph, options, worker).run(data);
}

}  // namespace wring
