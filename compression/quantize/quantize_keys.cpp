#include "compression/quantize/quantize_keys.h"

#include <set>

#include "compression/mentions.h"
#include "compression/quantize/faithful_quantization.h"
#include "compression/quantize/remedies.h"
#include "quant/calibrate/calibrator.h"
#include "quant/layer.h"
#include "quant/target.h"

namespace wring {
namespace {

Key type_key() {
  return {"type",
          takes::text(),
          {},
          "A type of [GGUF](language-models.md#gguf), of [a "
          "folder](language-models.md#folders-for-servers) or of "
          "[ONNX](quantize.md#fp8-int16-and-nvfp4), in any letter case, in place of `bits`."};
}

Key rounding_key(Fallback fallback = "nearest") {
  return {"rounding", takes::one_of(rounding_names()), std::move(fallback),
          "[`gptq`](quantize.md#gptq-and-adaround) and [`adaround`](quantize.md#gptq-and-adaround) "
          "take further passes, and have "
          "[keys of their own](#gptq-and-adaround)."};
}

KeyType smoothing_type() { return takes::flag() | takes::one_of({"products"}) | takes::real(0, 1); }
Key exclude_key() { return mentions_key("exclude", "Patterns of nodes to leave float."); }
Key exclude_after_key() {
  return mentions_key("exclude_after", "Tensors; everything downstream of one stays float.");
}

KeyTable solver_keys() {
  const SolverOptions usual;
  return {"GPTQ and AdaRound",
          {{"layers_per_round", takes::whole(1, 1'000'000), usual.layers_per_round,
            "The layers that are observed and solved together."},
           {"damping", takes::real(1e-6, 100), usual.damping,
            "Added to the Gram matrix's diagonal, as a share of that diagonal's mean."},
           {"adaround_iterations", takes::whole(0, 100'000), usual.adaround_iterations,
            "Steps of [AdaRound](quantize.md#gptq-and-adaround)'s relaxation. With 0, only the "
            "flips run."}}};
}

KeyTable quantized_layer_keys() {
  const LayerSettings usual;
  return {
      "quantize: a layer",
      {{"type", takes::text(), Fallback::varies("`int8`"),
        "Of weights and activations: `int8`, `int16`, `fp8` or `nvfp4` [in "
        "ONNX](quantize.md#fp8-int16-and-nvfp4), and "
        "[others in a folder](language-models.md#with-activations)."},
       {"calibrator", takes::one_of(calibrator_names()), usual.calibrator,
        "[How an activation's range is chosen](quantize.md#calibrators). `auto` goes by the effect "
        "on "
        "the outputs."},
       {"percentile", takes::real(0, 100), usual.percentile, "Of `hist`; at least 50."},
       {"weight_bits", takes::whole(2, 8) | takes::one_of({kWideBitsName}), usual.weight_bits,
        "`int16` goes with float activations. A target may [halve the "
        "range](models.md#saturation) of 8-bit weights."},
       {"activation_bits", takes::whole(2, 8), usual.activation_bits,
        "Of the activations that the layer reads."},
       {"per_channel", takes::flag(), usual.per_channel,
        "One weight scale for each output channel, or one for the tensor. Weights are symmetric."},
       {"clip_weights", takes::flag(), Fallback::varies("`true` below 7 bits"),
        "Choose each weight scale by least squared error, not by the greatest magnitude."},
       rounding_key(),
       {"activations", takes::one_of({"asymmetric", "symmetric", "static", "dynamic", "float"}),
        Fallback::varies("`asymmetric`, if the target takes it"),
        "A tensor that is never negative gets all the codes either way, except on `tensorrt` and "
        "the `paddle` targets, which take only `symmetric`. A step or an override can be "
        "[`dynamic`](quantize.md#dynamic-activations), and an override `float`. `static` is "
        "calibrated, in the target's usual way."}}};
}

KeyType given_scale_type() {
  const KeyType scales = takes::list_of(takes::real(kSmallestScale, kLargestGivenValue));
  const KeyType bound = takes::real(-kLargestGivenValue, kLargestGivenValue);
  return scales | takes::mapping(
                      {{"quantize: a given grid",
                        {{"scale", scales, {}, "One, or for a weight one an output channel."},
                         {"zero_point", takes::whole(-128, 255), {}, "Beside `scale`."},
                         {"min", bound, {}, "With `max`, in place of `scale`: the range to cover."},
                         {"max", bound, {}, "At least `min`."}}}});
}

// Those that any target can quantize.
std::vector<std::string> quantizable_ops() {
  std::set<std::string> others;
  for (const std::string& name : target_names()) {
    const std::set<std::string>& own = find_target(name).integer_ops;
    others.insert(own.begin(), own.end());
  }
  std::vector<std::string> ops = layer_ops();
  ops.insert(ops.end(), others.begin(), others.end());
  return ops;
}

KeyTable budget_keys() {
  const std::vector<std::string> names = remedy_names();
  std::vector<std::string> usual = names;
  std::erase(usual, "adaround");
  return {
      "quantize: repair and budget",
      {{"repair", takes::flag() | takes::real(0, 100), kUsualFidelity,
        "The SQNR, in dB, that [the result is repaired to](quantize.md#repair); or `false`, to "
        "leave it "
        "unchecked."},
       {"max_drop",
        takes::real(0, 1e30),
        {},
        "[The budget](quantize.md#keeping-a-given-accuracy), in the unit of the recipe's first "
        "metric, from the model that "
        "the step is given."},
       {"remedies", takes::list_of(takes::one_of(names)), usual,
        "Those that it may turn on, whatever the step's other keys say."},
       {"max_float", takes::real(0, 1), 1,
        "The share of the multiply-adds that it may return to float."},
       {"sensitivity", takes::flag(), false,
        "Report [each layer's sensitivity](quantize.md#layer-sensitivity), even with no budget."},
       {"sensitivity_samples", takes::whole(1, INT32_MAX), 64,
        "About how many samples, in whole batches, each layer is tried on."}}};
}

KeyTable packing_keys() {
  return {
      "Packed types",
      {{"own_text", takes::flag() | takes::whole(0, 1 << 24),
        Fallback::varies(
            "As many as the calibration data has, from 8,192 to 65,536; with no data, 16,384"),
        "How many tokens of [the model's own text](language-models.md#the-models-own-text) join "
        "the "
        "calibration data, or `false`."},
       {"shrinkage", takes::real(0, 100), 0.3,
        "Added to each entry of the Gram matrix's diagonal, as a share of itself. Less fits the "
        "calibration text more closely, and other text worse."},
       {"kv_cache",
        takes::one_of({"fp8"}),
        {},
        "In a folder: calibrates scales for [the cache of keys and "
        "values](language-models.md#with-activations)."}}};
}

KeyTable size_budget_keys() {
  return {"quantize_weights: a budget",
          {{"max_size",
            takes::text() | takes::whole(1),
            {},
            "For packed types: [chooses each layer's](language-models.md#a-given-size) for a file "
            "of at most this size, "
            "in bytes or as `85MB` or `3.8GiB`."},
           {"average_bits",
            takes::real(0, 64),
            {},
            "The same, as the whole file's bits for each parameter."},
           {"max_drop",
            takes::real(0, 1e30),
            {},
            "Or for [the smallest file](language-models.md#a-given-size) that loses at "
            "most this, in the unit of the recipe's first metric."}}};
}

}  // namespace

std::vector<std::string> rounding_names() { return {"nearest", "gptq", "adaround"}; }

std::vector<KeyTable> quantize_method_keys() {
  const QuantizeOptions usual;
  const KeyTable own{
      "quantize",
      {{"ops", takes::list_of(takes::one_of(quantizable_ops())), layer_ops(),
        "The operators to quantize. Beyond the default, it takes those that `full` adds for the "
        "target. One that lacks a default entry also leaves tables and recurrent layers float."},
       {"full", takes::flag(), usual.full,
        "Also quantize the target's [pooling and element-wise operators](models.md#targets)."},
       {"attention", takes::flag(), usual.attention, "Also quantize products of two activations."},
       exclude_key(),
       exclude_after_key(),
       overrides_key(quantized_layer_keys(), "What an entry leaves out comes from the step."),
       {"scales",
        takes::by_name(given_scale_type()),
        {},
        "[Grids of your own](quantize.md#scales-of-your-own), by tensor name."},
       mentions_key("tie",
                    "Groups of activations, such as `[[a, b], [c, d]]`. Each group shares one "
                    "grid, which covers every member's range."),
       {"bias_correction", takes::flag(), usual.bias_correction,
        "Take the mean shift that rounding the weights causes off each bias. It needs no further "
        "pass."},
       {"smooth", smoothing_type(), "products",
        "See [smoothing](quantize.md#smoothing). A number is an alpha, above 0."},
       {"equalize", takes::flag() | takes::one_of({"calibrated"}), false,
        "See [equalization](quantize.md#equalization)."}}};
  return {quantized_layer_keys(), own, solver_keys()};
}

std::vector<KeyTable> quantize_keys() {
  std::vector<KeyTable> tables = quantize_method_keys();
  tables.push_back(budget_keys());
  tables.push_back(packing_keys());
  return tables;
}

std::vector<KeyTable> quantize_weights_keys() {
  const KeyTable layer{
      "quantize_weights: a layer",
      {{"bits", takes::whole(2, 8), Fallback::varies("`8`"),
        "8 or 4. In GGUF also 6, 5, 3 or 2: the best type of that width."},
       type_key(),
       {"block", takes::whole(0, 256), Fallback::varies("`0`; `32` at 4 bits"),
        "Input channels that share a scale: 16, 32, 64, 128 or 256. With 0, each output channel "
        "has one scale. [The target](models.md#weights-alone-and-tables) may take fewer, and has "
        "the default."},
       {"symmetric", takes::flag(), Fallback::varies("`true`; `false` at 4 bits"),
        "Signed codes with no zero point, or unsigned codes with one beside each scale. `tensorrt` "
        "is always symmetric."},
       {"clip_weights", takes::flag(), Fallback::varies("`false`; `true` at 4 bits"),
        "Choose each range by least squared error, not by its extremes."},
       rounding_key(Fallback::varies("`nearest`; `gptq` for packed types"))}};
  const KeyTable own{
      "quantize_weights",
      {{"ops", takes::list_of(takes::one_of({"Conv", "DepthwiseConv", "Gemm", "MatMul"})),
        std::vector<std::string>{"Conv", "Gemm", "MatMul"},
        "The operators whose weights are quantized."},
       exclude_key(),
       exclude_after_key(),
       overrides_key(layer,
                     "What an entry leaves out comes from the step; but if it changes `bits`, then "
                     "`block`, `symmetric` and `clip_weights` take the defaults of those bits."),
       {"smooth", smoothing_type(), false,
        "See [smoothing](quantize.md#smoothing). A number is an alpha, above 0."}}};
  return {layer, own, size_budget_keys(), packing_keys(), solver_keys()};
}

std::vector<KeyTable> quantize_embeddings_keys() {
  return {
      {"quantize_embeddings",
       {{"method", takes::one_of({"abs_max", "log"}), "abs_max",
         "Evenly spaced codes, or a logarithmic dictionary."},
        {"bits", takes::whole(2, 16), 8, "4, 8 or 16; `log` takes only 8. In GGUF, as for layers."},
        type_key(),
        {"scale", takes::one_of({"auto", "row", "table"}), "auto",
         "Of `abs_max`: one a row or one a table. `auto` is `row`, unless a row has fewer than 8 "
         "values."},
        {"threshold", takes::real(1e-30, 1e30), {}, "Magnitudes are clipped to it."},
        mentions_key("tables",
                     "Patterns of a table's name, or of the name of a Gather that reads it.",
                     Fallback::varies("All that are found")),
        mentions_key("exclude", "The same, for tables that stay float."),
        {"share_tied", takes::flag(), true,
         "Whether [a tied projection](quantize.md#tied-projections) reads the table's codes."},
        {"storage", takes::one_of({"auto", "inline", "external"}), "auto",
         "`auto` is [`external`](quantize.md#large-tables) data for over 256 MiB of float "
         "tables."}}}};
}

}  // namespace wring
