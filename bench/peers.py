"""The default recipe's model in ONNX Runtime, against its own quantizer's and NNCF's."""

from dataclasses import asdict
from pathlib import Path
from statistics import median

from harness.data import inputs_of
from harness.kernels import count_kernels
from harness.quantizers import peer_models
from harness.results import Results, run_benchmark
from harness.runtime import Classifier, median_latencies_ms
from harness.wring import Wring, quantize_recipe

OURS, FULL_RANGE = "wring", "wring, onnxruntime-vnni"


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
    latency = median_latencies_ms(models, sample)
    for name in models:
        row = {"model": name} | asdict(quality[name]) | asdict(kernels[name])
        lead = quality[OURS].sqnr_db - quality[name].sqnr_db
        row |= {"latency_ms": latency[name]} | ({} if name == "float" else {"our_lead_db": lead})
        results.rows.append(row)

    sqnr = quality[OURS].sqnr_db
    for peer in ("ORT", "NNCF"):
        versions = [name for name in matched if name.startswith(peer)]
        best = max(versions, key=lambda name: quality[name].sqnr_db)
        results.at_least(f"SQNR against {best}, dB", sqnr, quality[best].sqnr_db)
        # The most integer of a peer's graphs; those differ only in their scales, and by noise.
        most = max(kernels[name].integer_share for name in versions)
        theirs = median(latency[name] for name in versions if kernels[name].integer_share == most)
        results.at_most(f"latency against {peer}, matched, ms", latency[OURS], theirs)
    results.at_most("float convolutions", kernels[OURS].float_convolutions, 0)
    results.at_most("error of the reported SQNR, dB", abs(ours.report["sqnr_db"] - sqnr), 0.5)


if __name__ == "__main__":
    run_benchmark(__doc__, ["resnet18", "resnet50", "mobilenet_v1_fashion"], measure)
