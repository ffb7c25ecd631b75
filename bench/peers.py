"""The default recipe's model in ONNX Runtime, against its own quantizer's and NNCF's."""

from dataclasses import asdict
from pathlib import Path

from harness.data import Arrays, inputs_of
from harness.kernels import count_kernels
from harness.quantizers import peer_models
from harness.results import Results, run_benchmark
from harness.runtime import Classifier, median_latencies_ms
from harness.wring import Wring, quantize_recipe

OURS, FULL_RANGE = "wring", "wring, onnxruntime-vnni"
TIMED_VALUES = 3 * 224 * 224


def timed_inputs(classifier: Classifier) -> Arrays:
    """One full-size image, or enough small ones that waking the threads is not what is timed."""
    inputs = inputs_of(classifier.batches[0])
    return {name: array[: max(1, TIMED_VALUES // array[0].size)] for name, array in inputs.items()}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    classifier = Classifier(folder)
    matched, defaults = peer_models(folder, matched=True), peer_models(folder, matched=False)
    ours = wring.run("default", quantize_recipe(folder, evaluate=True))
    full_range = wring.run("vnni", quantize_recipe(folder, "onnxruntime-vnni"))
    models = {"float": classifier.model, OURS: ours.model, FULL_RANGE: full_range.model}
    models |= matched | defaults

    sample = {name: array[:1] for name, array in inputs_of(classifier.batches[0]).items()}
    quality = {name: classifier.quality(model) for name, model in models.items()}
    kernels = {
        name: count_kernels(classifier.model, model, sample) for name, model in models.items()
    }
    latency = median_latencies_ms(models, timed_inputs(classifier))
    for name in models:
        row = {"model": name} | asdict(quality[name]) | asdict(kernels[name])
        lead = quality[OURS].sqnr_db - quality[name].sqnr_db
        row |= {"latency_ms": latency[name]} | ({} if name == "float" else {"our_lead_db": lead})
        results.rows.append(row)

    # ORT's matched models differ only in their scales, so their spread is this run's noise.
    alike = [latency[name] for name in matched if name.startswith("ORT")]
    noise = max(alike) / min(alike) - 1
    results.at_most("noise in the latencies, %", 100 * noise, 10)
    sqnr = quality[OURS].sqnr_db
    for peer in ("ORT", "NNCF"):
        versions = [name for name in matched if name.startswith(peer)]
        best = max(versions, key=lambda name: quality[name].sqnr_db)
        results.at_least(f"SQNR against {best}, dB", sqnr, quality[best].sqnr_db)
        fastest = min(latency[name] for name in versions)
        results.at_most(
            f"latency against {peer} plus {noise:.1%} of noise, ms",
            latency[OURS],
            fastest * (1 + noise),
        )
    results.at_most("float convolutions", kernels[OURS].float_convolutions, 0)
    results.at_most("error of the reported SQNR, dB", abs(ours.report["sqnr_db"] - sqnr), 0.5)


if __name__ == "__main__":
    run_benchmark(__doc__, ["resnet18", "resnet50", "mobilenet_v1_fashion"], measure)
