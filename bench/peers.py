"""The default recipe's model in ONNX Runtime, against its own quantizer's and NNCF's."""

import math
from dataclasses import asdict
from pathlib import Path

from harness.data import Arrays, inputs_of, sample_of
from harness.kernels import Kernels, count_kernels
from harness.quantizers import peer_models
from harness.results import Results, run_benchmark
from harness.runtime import Classifier, Quality, median_latencies_ms
from harness.wring import Wring, quantize_recipe

OURS, ATTENTION, FULL_RANGE = "wring", "wring, attention: true", "wring, onnxruntime-vnni"
LEAD_DB = 1
TRANSFORMERS = ["vit", "distilbert"]
VIT_IMAGES = {"calibration": 32, "evaluation": 96}
TIMED_VALUES = 3 * 224 * 224


def timed_inputs(classifier: Classifier) -> Arrays:
    """One full-size image, or enough small ones that waking the threads is not what is timed."""
    inputs = inputs_of(classifier.batches[0])
    return {name: array[: max(1, TIMED_VALUES // array[0].size)] for name, array in inputs.items()}


def compare(
    classifier: Classifier, models: dict[str, Path], peers: list[str], results: Results
) -> tuple[dict[str, Quality], dict[str, Kernels]]:
    """Each of `peers` is held against our best model with no less in integers."""
    sample = {name: array[:1] for name, array in inputs_of(classifier.batches[0]).items()}
    quality = {name: classifier.quality(model) for name, model in models.items()}
    kernels = {
        name: count_kernels(classifier.model, model, sample) for name, model in models.items()
    }
    results.rows += [
        {"model": name} | asdict(quality[name]) | asdict(kernels[name]) for name in models
    ]
    for peer in peers:
        ours = [
            quality[name].sqnr_db
            for name in models.keys() & {OURS, ATTENTION}
            if kernels[name].integer_share_of_all >= kernels[peer].integer_share_of_all
        ]
        lead = max(ours, default=-math.inf) - quality[peer].sqnr_db
        results.at_least(f"lead in SQNR over {peer}, dB", lead, LEAD_DB)
    return quality, kernels


def measure_transformer(folder: Path, wring: Wring, results: Results) -> None:
    if folder.name == "vit":
        folder = sample_of(folder, **VIT_IMAGES)
    classifier = Classifier(folder)
    peers = peer_models(folder, matched=True, transformer=True)
    ours = {
        OURS: wring.run("default", quantize_recipe(folder)).model,
        ATTENTION: wring.run("attention", quantize_recipe(folder, attention=True)).model,
    }
    quality, _ = compare(classifier, ours | peers, list(peers), results)
    if folder.name == "distilbert":
        drop = classifier.quality_of(classifier.float_logits).top1 - quality[OURS].top1
        results.at_most("SST-2 drop, points", 100 * drop, 0.5)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    if folder.name in TRANSFORMERS:
        measure_transformer(folder, wring, results)
        return
    classifier = Classifier(folder)
    matched, defaults = peer_models(folder, matched=True), peer_models(folder, matched=False)
    ours = wring.run("default", quantize_recipe(folder, evaluate=True))
    full_range = wring.run("vnni", quantize_recipe(folder, "onnxruntime-vnni"))
    models = {"float": classifier.model, OURS: ours.model, FULL_RANGE: full_range.model}
    models |= matched | defaults

    quality, kernels = compare(classifier, models, list(matched), results)
    latency = median_latencies_ms(models, timed_inputs(classifier))
    for row, name in zip(results.rows, models, strict=True):
        row["latency_ms"] = latency[name]

    # ORT's matched models differ only in their scales, so their spread is this run's noise.
    alike = [latency[name] for name in matched if name.startswith("ORT")]
    noise = max(alike) / min(alike) - 1
    results.at_most("noise in the latencies, %", 100 * noise, 10)
    sqnr = quality[OURS].sqnr_db
    for peer in ("ORT", "NNCF"):
        versions = [name for name in matched if name.startswith(peer)]
        fastest = min(latency[name] for name in versions)
        results.at_most(
            f"latency against {peer} plus {noise:.1%} of noise, ms",
            latency[OURS],
            fastest * (1 + noise),
        )
    results.at_most("float convolutions", kernels[OURS].float_convolutions, 0)
    results.at_most("error of the reported SQNR, dB", abs(ours.report["sqnr_db"] - sqnr), 0.5)


if __name__ == "__main__":
    run_benchmark(__doc__, ["resnet18", "resnet50", "mobilenet_v1_fashion", *TRANSFORMERS], measure)
