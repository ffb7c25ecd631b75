#include "coordinator/recipe/recipe_keys.h"

#include <fmt/format.h>

#include <algorithm>

#include "compression/model_key.h"
#include "coordinator/recipe/recipe.h"
#include "quant/target.h"

namespace wring {
namespace {

KeyTable preprocess_keys() {
  const KeyType sides = takes::list_of(takes::whole(1, 1 << 15));
  return {
      "Preprocessing",
      {{"exif", takes::flag(), Fallback::varies("Applied"),
        "`false` ignores [EXIF orientation](data.md#orientation). `true` also says that masks and "
        "boxes were drawn on upright images."},
       {"resize", sides, Fallback::varies("With no `crop`, the model's size, if fixed"),
        "The short side, or `[height, width]`."},
       {"fit", takes::one_of({"stretch", "letterbox"}), "stretch",
        "`letterbox` keeps the aspect ratio and pads."},
       {"pad_value", takes::real(0, 255), Preprocess().pad_value, "A letterbox's border."},
       {"interpolation", takes::one_of({"bilinear", "bicubic", "lanczos", "nearest"}), "bilinear",
        "Of `resize`."},
       {"crop", sides, {}, "One size, or `[height, width]`, from the centre."},
       {"channels", takes::one_of({"rgb", "bgr", "gray"}),
        Fallback::varies("From the model's input"), "The channels, in their order."},
       {"layout", takes::one_of({"nchw", "nhwc"}), Fallback::varies("From the model's input"),
        "The order of the axes."},
       {"scale", takes::real(), Fallback::varies("`1/255`; `1` for a model that takes integers"),
        "A pixel becomes `(pixel * scale - mean) / std`."},
       {"mean", takes::list_of(takes::real()), Fallback::varies("`0`"),
        "One value, or one a channel in the order of `channels`."},
       {"std", takes::list_of(takes::real()), Fallback::varies("`1`"), "As `mean`."}}};
}

KeyTable sound_keys() {
  return {
      "Preprocessing sound",
      {{"sample_rate", takes::whole(kLowestSampleRate, kHighestSampleRate),
        Fallback::varies("The config's"), "The model's rate. Files at any other are resampled."},
       {"normalize", takes::flag(), Fallback::varies("The config's; with none, `false`"),
        "Gives each waveform a mean of 0 and a variance of 1."},
       {"config", takes::path(), Fallback::varies("The one beside the model"),
        "A `preprocessor_config.json`, which sets the [front end](data.md#front-ends)."},
       {"vocabulary", takes::path(), Fallback::varies("The one beside the model"),
        "A CTC model's `vocab.json` or `tokens.txt`, for `wer`."}}};
}

KeyType data_type() {
  const KeyType orders = takes::one_of({"bytewise", "numeric"});
  const KeyTable shared{
      "Every split, or one",
      {{"inputs",
        takes::by_name(takes::list_of(takes::flag() | takes::real() | takes::text())),
        {},
        "Maps a model input to an array of another name (`input_ids: tokens`) or to a constant "
        "(`sr: 16000`, `scales: [0, 1, 0]`, `use_cache: false`). Put quotes round a name that "
        "looks like a number."},
       {"mask", takes::flag() | takes::text(),
        Fallback::varies("`attention_mask`, or [the like](data.md#padding)"),
        "The array that is zero at padding, which counts in no statistic, metric or loss; or "
        "`false`."},
       {"preprocess",
        takes::mapping({preprocess_keys(), sound_keys()}),
        {},
        "For images, IDX files and [sound](data.md#sound). On arrays it has no effect, and draws a "
        "warning."}}};
  const KeyTable own{
      "A split",
      {{"path", takes::path(), Fallback::required(),
        "The [file or folder of samples](data.md#sources)."},
       {"labels", takes::path(), Fallback::varies("Those in `path`, if any"),
        "A separate label file."},
       {"label_order",
        orders,
        {},
        "The [order of a folder's files](data.md#which-label-is-whose) that `labels` follows. "
        "Needed where the two differ."},
       {"batch_size", takes::whole(1),
        Fallback::varies("The model's, if fixed; otherwise chosen from the size of a sample"),
        "Samples in a batch, at any number of ranks."},
       {"limit", takes::whole(1), Fallback::varies("All; `128` of calibration text"),
        "Use a seeded sample of this many. Of text, it counts sequences."},
       {"skip", takes::whole(0), Fallback::varies("None"),
        "Leave out the samples that a `limit` of this many would choose. Not for text."},
       {"sequence_length", takes::whole(2, 1 << 20),
        Fallback::varies(
            fmt::format("The model's, if fixed; otherwise `{}`, or its context if that is shorter",
                        kUsualSequenceLength)),
        "Of [text](data.md#text): the tokens in a sample."},
       {"field", takes::text(), Fallback::varies(fmt::format("`{}`", kUsualTextField)),
        "Of a `.jsonl` file: the key that holds each record's text."}}};
  const KeyTable training{
      "The train split",
      {{"shuffle", takes::flag(), true,
        "Draws a new order for each epoch from the recipe's `seed`."},
       {"augment",
        takes::list_of(takes::one_of({"crop", "flip"})),
        {},
        "Random changes to images; see [training data](data.md#training-data)."}}};
  const KeyType split = takes::mapping({own, shared}, "path");
  const KeyTable splits{
      "Data",
      {{"calibration", split, {}, "Samples of real inputs, for the steps that take statistics."},
       {"eval", split, {}, "For the final evaluation, and nothing else."},
       {"train", split | takes::mapping({training}), {}, "For the steps that train."},
       {"tune", split, {}, "For choosing among states and candidates."},
       {"classes",
        orders | takes::list_of(takes::text()) | takes::path(),
        {},
        "[Numbers the classes](data.md#classes): an order, a list of names, or a file of them."}}};
  return takes::mapping({splits, shared});
}

KeyType metrics_type() {
  constexpr int64_t kLargestLabel = std::numeric_limits<int32_t>::max();
  const KeyType label = takes::whole(-kLargestLabel, kLargestLabel);
  const MetricOptions usual;
  const KeyTable entry{
      "A metric",
      {{"metric", takes::one_of(metric_names()),
        Fallback::varies("`top1`; `command` if the entry has that key"),
        "[The manual](results.md#metrics) defines them."},
       {"max_drop",
        takes::real(),
        {},
        "A gate, in the metric's own unit: `0.01` is one point of top-1."},
       {"max_relative_drop",
        takes::real(),
        {},
        "A gate, as a fraction of the original model's score."},
       {"at_least",
        takes::real(),
        {},
        "A gate on the compressed model's own score, as in `{metric: sqnr, at_least: 20}`."},
       {"at_most", takes::real(), {}, "The same, from above: `{metric: kl, at_most: 0.05}`."},
       {"output", takes::text(), Fallback::varies("The first; for `sqnr`, all floating outputs"),
        "The model output to measure."},
       {"labels", takes::text(), usual.labels, "The array of labels."},
       {"ignore_label", label, {}, "A label, as written in the file, that counts in no figure."},
       {"label_offset", label, usual.label_offset,
        "Added to each label: 1 for a model with a background class, -1 for labels that count from "
        "1."},
       {"box_format", takes::one_of({"auto", "yolo", "yolov5", "decoded"}), usual.box_format,
        "Of `map`."},
       {"command",
        takes::list_of(takes::text()),
        {},
        "Of `command`: the program and its arguments, as a list, or as text that is split at "
        "spaces outside quotes. No shell is involved. A word that starts with `./` or `../`, or "
        "names a file beside the recipe, is a path from the recipe's folder."},
       {"higher_is_better", takes::flag(), usual.higher_is_better, "Of `command`."},
       {"timeout", takes::real(0.1, 1e9), usual.timeout,
        "Of `command`: the seconds that each run of it may take."}}};
  return takes::list_of(takes::mapping({entry}, "metric"));
}

KeyTable communication_keys() {
  const ReducerOptions usual;
  return {"Communication",
          {{"library", takes::one_of({"auto", "mpi", "nccl"}), HardwareRequest().library,
            "What merges statistics and gradients. `auto` is `nccl` if each of several ranks has "
            "its own GPU and [a trial](clusters.md#when-nccl-cannot-serve) works, and otherwise "
            "`mpi`."},
           {"communicators", takes::whole(1, 16), usual.communicators,
            "How many are used in turn, one at a time."},
           {"hierarchical", takes::flag(), usual.hierarchical,
            "Reduce within each group of ranks, then between the groups' first ranks, and "
            "broadcast back. For MPI too."},
           {"group_size", takes::whole(1, 1 << 20), Fallback::varies("Each host's ranks"),
            "Makes groups of this many consecutive ranks."},
           {"timeout", takes::real(0.001, 1e6), usual.timeout_seconds,
            "Seconds that a rank may be [dead or stuck](clusters.md#dead-and-stuck-ranks), and "
            "that one NCCL call may take. A time-out or an NCCL error ends the job with a message "
            "and status 1."}}};
}

KeyTable checkpoint_keys() {
  return {"Checkpoints",
          {{"every", takes::real(0) | takes::text(), "10m",
            "The time between checkpoints within a step: seconds, or `90s`, `10m`, `1h30m`."},
           {"keep", takes::whole(1, 1000), CheckpointOptions().keep,
            "How many of those are kept. The older ones serve if the newest is damaged."}}};
}

KeyTable output_file_keys() {
  return {"Output files",
          {{"model", takes::text(), Fallback::varies("`model.onnx` or `inference.pdmodel`"),
            "The written model's name within `output`."},
           {"params", takes::text(), Fallback::varies("After the model, as `inference.pdiparams`"),
            "That of Paddle's parameters."}}};
}

KeyTable top_level_keys() {
  std::vector<std::string> formats;
  for (const FileFormat* format : file_formats()) formats.push_back(format->name);
  std::ranges::sort(formats);
  const HardwareRequest hardware;
  return {
      "Top level",
      {version_key(),
       {"model", model_key_type(), Fallback::required(), "The model to compress."},
       {"compressed",
        model_key_type(),
        {},
        "In the place of `steps`: a model that is compressed already, by any tool, to [score "
        "against `model`](results.md#someone-elses-model)."},
       {"output", takes::path(), Fallback::varies("`out/<recipe's name>`, beside the recipe"),
        "The [output folder](recipes.md#the-output-folder)."},
       {"format", takes::one_of(formats), Fallback::varies("The model's own"),
        "The format to write. See also [writing Paddle models](paddle.md#writing)."},
       {"output_files",
        takes::mapping({output_file_keys()}, "model"),
        {},
        "The names of the written model's files."},
       {"target", takes::one_of(target_names()),
        Fallback::varies("[By the format](models.md#targets)"),
        "[The runtime](models.md#targets) that will run the result."},
       {"device", takes::one_of({"auto", "cpu", "cuda"}), hardware.device,
        "`auto` takes a [GPU](clusters.md#gpus) if it can, and otherwise says why it uses the CPU: "
        "one "
        "without memory pools, or that fails to open, counts as none. `cuda` makes that bad "
        "input."},
       {"tf32", takes::flag(), hardware.tf32,
        "Lets a GPU's products and convolutions round their inputs to 10 bits of mantissa, which "
        "is faster."},
       {"precision", takes::one_of({"auto", "float32", "bfloat16"}), hardware.precision,
        "Of the products in training and in packing a language model; sums, weights and "
        "evaluation stay float32. `auto` is `bfloat16` [where that is quicker and does no harm]"
        "(train.md#ranks-and-precision)."},
       {"communication", takes::mapping({communication_keys()}), {}, "Between ranks."},
       {"checkpoint", takes::flag() | takes::mapping({checkpoint_keys()}, "every"), true,
        "See [checkpoints](recipes.md#checkpoints)."},
       {"seed", takes::whole(0), 0,
        "Keys every random choice, such as the samples that `limit` takes."},
       {"threads", takes::whole(1, 1024), Fallback::varies("The rank's share of its host's cores"),
        "Threads on each rank. They change no result."},
       {"data", data_type(), {}, "[The samples](recipes.md#data)."},
       steps_key(),
       {"evaluate", metrics_type(), Fallback::varies("[By the kind of output](results.md#metrics)"),
        "The metrics, and their gates."},
       {"metrics", metrics_type(), {}, "Another name for `evaluate`."},
       {"default_gate", takes::flag(), true,
        "Whether a recipe with no gate gets [the default one](results.md#the-default-gate), and an "
        "original at "
        "chance is refused."}}};
}

}  // namespace

Key version_key() {
  return {"version", takes::whole(1), kRecipeVersion, "The version of the recipe format."};
}

const Key& recipe_key() {
  static const Key kRecipe{"", takes::mapping({top_level_keys()})};
  return kRecipe;
}

}  // namespace wring
