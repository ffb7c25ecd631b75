#include "compression/prune/prune_keys.h"

#include <fmt/format.h>

#include "compression/mentions.h"
#include "compression/model_key.h"
#include "compression/prune/prune_settings.h"
#include "compression/train/train_keys.h"

namespace wring {
namespace {

KeyType alignment_type() { return takes::one_of({"auto"}) | takes::whole(1, 4096); }

KeyType or_auto(std::vector<std::string> names) {
  return takes::one_of(std::move(names)) | takes::one_of({"auto"});
}

KeyTable sparsity_rule_keys() {
  return {"sparsify: what to zero",
          {{"ratio", takes::real(0, 1), 0.5,
            "The share of weights that become zero, to the nearest weight."},
           {"scope", takes::one_of({"layer", "global"}), "layer",
            "`global` applies `ratio` to the layers together. Folded batch norms skew that."},
           {"threshold",
            takes::real(0, 1e30),
            {},
            "In place of `ratio`: zero each weight of smaller magnitude."},
           {"pattern",
            takes::text(),
            {},
            "In place of `ratio`: `\"N:M\"` keeps the N largest of every M consecutive inputs."}}};
}

}  // namespace

KeyTable prune_method_keys() {
  const RepairOptions repair;
  const KeyTable entry{"prune: an override",
                       {{"ratio", takes::real(0, 1), Fallback::required(),
                         "The share of each matching group that is removed."},
                        {"align", alignment_type(), Fallback::varies("The step's"),
                         "Channel counts are rounded to a multiple of this."}}};
  return {
      "prune: the method",
      {overrides_key(entry, "A budget is met by the other groups."),
       mentions_key("exclude",
                    "Patterns of layers whose groups stay whole, whatever the overrides say."),
       mentions_key("exclude_after", "Tensors, after which no layer loses output channels."),
       {"align", alignment_type(), "auto", "Channel counts are rounded to a multiple of this."},
       {"criterion", or_auto(criterion_names()), "auto",
        "How units are scored. `auto` is `l2` without calibration data. With it, it is `taylor`, "
        "or for a language model the measured error."},
       {"use_labels", takes::flag(), PruneSettings().use_labels,
        "Whether `taylor` reads the data's labels."},
       {"repair", takes::flag() | takes::one_of({"auto", "true", "false"}), "auto",
        "Refits the layers that lost inputs. It is on with calibration data, but off with "
        "`mode: mask`."},
       {"repair_passes", takes::whole(1, 10'000), repair.passes,
        "The layers are refitted in this many runs, during one sweep of the data. A later run "
        "also makes up for what the earlier ones lost."},
       {"repair_memory", takes::whole(1, 1'000'000), repair.most_bytes >> 20U,
        "MiB for the sums of one pass. If they need more, there are more passes, and a layer "
        "that needs more by itself has only some of its inputs refitted."}}};
}

Key max_ratio_key() {
  return {"max_ratio", takes::real(0, 1), 0.9, "The most that a group may lose."};
}

std::vector<KeyTable> prune_keys() {
  const KeyTable sensitivity{
      "prune: sensitivity",
      {{"file",
        takes::path(),
        {},
        "An earlier result. One made with other weights or another criterion is refused."},
       {"ratios", takes::list_of(takes::real(0, 1)), std::vector{0.25, 0.5, 0.75},
        "Where to measure."}}};
  KeyTable sizes{"prune: sizes"};
  for (const auto& [name, size, meaning] : size_keys()) {
    sizes.keys.push_back({name, takes::whole(1, language::kLargestSize), {}, meaning});
  }
  const KeyTable own{
      "prune",
      {{"keep_macs", takes::real(0, 1),
        Fallback::varies(fmt::format("`{}` if nothing says how much", kDefaultKeep)),
        "A budget: the share of the multiply-adds that stays."},
       {"keep_params", takes::real(0, 1), {}, "A budget: the share of the parameters that stays."},
       {"ratio",
        takes::real(0, 1),
        {},
        "The share of each group that is removed. 0.5 leaves about a quarter of a CNN's "
        "multiply-adds."},
       {"sizes",
        takes::mapping({sizes}),
        {},
        "Of a [language model](prune.md#language-models). A budget is met by those that are not "
        "named."},
       {"own_text", takes::flag() | takes::whole(0, 1 << 24),
        Fallback::varies("As for `quantize_weights`"),
        "Of a language model: how many tokens of [its own "
        "text](language-models.md#the-models-own-text) join "
        "the calibration data, or `false`."},
       {"allocation", or_auto(allocation_names()), "auto",
        "Shares out a budget. `uniform`: all groups lose about the same share. `global`: the units "
        "with the lowest scores for what they save go first. `sensitivity`: likewise, by [measured "
        "harm](prune.md#sensitivity)."},
       max_ratio_key(),
       {"sensitivity",
        takes::mapping({sensitivity}, "file"),
        {},
        "Of `allocation: sensitivity`, which it implies."},
       {"mode", takes::one_of({"cut", "mask"}), "cut",
        "`mask` zeroes the channels, and leaves them in place."},
       {"masks",
        takes::one_of({"cut", "restore"}),
        {},
        "Ends an earlier step's `mode: mask`. It goes with no other key."}}};
  return {own, prune_method_keys()};
}

std::vector<KeyTable> sparsify_keys() {
  const std::vector<std::string> ops{"Conv",   "DepthwiseConv", "ConvTranspose", "Gemm",
                                     "MatMul", "RNN",           "GRU",           "LSTM"};
  const KeyTable own{
      "sparsify",
      {{"ops", takes::list_of(takes::one_of(ops) | takes::one_of({"PointwiseConv"})), ops,
        "`PointwiseConv` is the `Conv` layers with 1×1 kernels."},
       mentions_key("exclude", "Patterns of layers to leave alone."),
       mentions_key("exclude_after", "Tensors; everything downstream of one is left alone."),
       overrides_key(sparsity_rule_keys(),
                     "Each entry has its own `ratio` and `scope`, `threshold` or `pattern`."),
       {"ramp", takes::real(0, 1), 0.5,
        "In training, the share of the run over which the zeros grow. The rest recovers."},
       {"rounds", takes::whole(1, 1'000'000), 20,
        "How many times they grow, each time by the weights as they are then."},
       {"initial_ratio", takes::real(0, 1), 0, "The ratio before the first update."}}};
  std::vector<KeyTable> tables = train_keys();
  tables.insert(tables.begin(), {sparsity_rule_keys(), own});
  return tables;
}

std::vector<KeyTable> subnet_keys() {
  const KeyType ratio = takes::real(0, 1);
  const KeyTable axes{"subnet: a weight",
                      {{"output", ratio, {}, "The share of its outputs that stays."},
                       {"input", ratio, {}, "The share of its inputs that stays."}}};
  return {{"subnet",
           {{"weights",
             takes::by_name(takes::list_of(ratio) | takes::mapping({axes})),
             {},
             "Patterns of weights' or layers' names, each with its ratios. Of two for the same "
             "axis, the later decides."},
            {"supernet",
             model_key_type(),
             {},
             "A model, given as `model` is, or an `.npz` file, from which the weights take their "
             "values, by name."}}}};
}

}  // namespace wring
