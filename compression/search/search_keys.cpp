#include "compression/search/search_keys.h"

#include <fmt/format.h>

#include "compression/prune/prune_keys.h"
#include "compression/quantize/quantize_keys.h"
#include "compression/search/search_settings.h"

namespace wring {

std::vector<KeyTable> search_keys() {
  const SearchOptions usual;
  const KeyType count = takes::whole(1, 100'000);
  const KeyTable limits{
      "search: limits",
      {{"keep_macs", takes::real(0, 1),
        Fallback::varies(fmt::format("`{}` if there is no other limit", kDefaultKeep)),
        "Searches channels. The share of the multiply-adds that may stay."},
       {"keep_params",
        takes::real(0, 1),
        {},
        "Searches channels. The share of the parameters that may stay, not counting any bias that "
        "repair adds."},
       {"keep_size",
        takes::real(0, 1),
        {},
        "Searches bits, and channels too with `prune: {}`. The share of the parameters' bytes as "
        "float32 that may stay. A weight counts as the target stores it, in 4 bits or in 8. Scales "
        "and the graph are not counted, so the file is somewhat larger."},
       {"average_bits",
        takes::real(2, 8),
        {},
        "Searches bits. The greatest mean width over the quantized layers' weights before any cut, "
        "whatever they are stored in."}}};
  const KeyTable own{
      "search",
      {{"controller", takes::one_of(controller_names()), "annealing",
        "What proposes the candidates. `random` is a baseline."},
       {"trials", count, usual.trials,
        "How many candidates to score. A small model may have fewer."},
       {"round", count, usual.round,
        "How many are scored side by side. Each takes one thread of one rank, so threads beyond "
        "this idle. A larger round learns less from each trial."},
       {"objective", takes::one_of({"sqnr", "metric"}), "sqnr",
        "`sqnr` is of the outputs, against the model that the step was given. `metric` goes by the "
        "recipe's first metric, which needs far more samples to tell candidates apart; so does a "
        "model with no floating output."},
       {"prune",
        takes::mapping({prune_method_keys()}),
        {},
        "How the candidates are [pruned](prune.md)."},
       max_ratio_key(),
       {"quantize",
        takes::mapping(quantize_method_keys()),
        {},
        "How they are [quantized](quantize.md), but for `weight_bits`."},
       {"weight_bits", takes::list_of(takes::whole(2, 8)),
        Fallback::varies("4 and 8; with `average_bits`, 4 to 8"), "The widths to choose from."},
       {"temperature", takes::real(0, 1000), usual.temperature,
        "Of `annealing`, at first, as a share of the mean change that a move makes."},
       {"learning_rate", takes::real(0, 1000), usual.learning_rate,
        "Of `lstm`, for each candidate of a round, up to ten."}}};
  return {limits, own};
}

}  // namespace wring
