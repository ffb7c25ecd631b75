"""`steps: [quantize]` and nothing else, judged in ONNX Runtime on samples that it did not see."""

import argparse
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from harness.data import Arrays, inputs_of, read_batches, split_path
from harness.decoding import decode
from harness.kernels import count_convolutions, optimized_by_runtime
from harness.ort_quantizer import quantize_dynamically
from harness.results import Results, Row, run_benchmark
from harness.runtime import cache_folder, open_session, sqnr_db, time_in_turns
from harness.usage import measure_command
from harness.wring import GATE_MISSED, Recipe, Wring

OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--no-speed", action="store_true", help="skip what needs an idle machine")
OPTIONS.add_argument("--before", type=Path, help="the released wring, for the CNNs' comparison")

LEAST_SQNR_DB = 20
TIMING_NOISE = 0.03


@dataclass(frozen=True)
class Case:
    samples: int = 64  # the most that calibrate
    batches: int = 8  # the most that are held out
    outputs: tuple[str, ...] = ()  # those that matter, if not the first alone
    is_encoder: bool = False  # it must keep up with quantize_dynamic
    is_cnn: bool = False  # it must lose nothing to the released wring
    has_cnn: bool = False  # that does most of its work; else quantize_dynamic spares convolutions


CASES = {
    "wav2vec2": Case(),
    "whisper_encoder": Case(samples=4, batches=4, is_encoder=True),
    "whisper_decoder": Case(),
    "vit": Case(samples=16, batches=3, is_encoder=True),
    "distilbert": Case(is_encoder=True),
    "minilm": Case(is_encoder=True),
    "minilm_fused": Case(is_encoder=True),
    "cross_encoder": Case(is_encoder=True),
    "detr": Case(samples=8, outputs=("logits", "pred_boxes"), has_cnn=True),
    "ppocr_recognizer": Case(has_cnn=True),
    "resnet18": Case(samples=250, is_cnn=True),
    "resnet50": Case(samples=250, is_cnn=True),
    "mobilenet_v1": Case(samples=250, is_cnn=True),
    "mobilenet_v1_fashion": Case(samples=256, is_cnn=True),
    "mobilenet_v2_imagenet": Case(samples=250, is_cnn=True),
    "piper": Case(batches=20),
    # No default was chosen with these in view.
    "dinov2": Case(is_encoder=True),
    "t5_encoder": Case(is_encoder=True),
    "e5": Case(is_encoder=True),
    "bert_ner": Case(is_encoder=True),
}


class HeldOut:
    """Evenly spaced batches of a model's evaluation set."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.case = folder, CASES[folder.name]
        batches = read_batches(folder, "eval")
        count = min(self.case.batches, len(batches))
        self.batches = [inputs_of(batches[at * len(batches) // count]) for at in range(count)]
        self.is_decoder = "encoder_hidden_states" in self.batches[0]

    def predict(self, model: Path) -> Arrays:
        """The outputs that matter, without padding, under keys such as `logits/3`."""
        session = open_session(model, {"session.intra_op.allow_spinning": "0"})
        names = self.case.outputs or (session.get_outputs()[0].name,)
        predictions = {}
        for index, batch in enumerate(self.batches):
            if self.is_decoder:
                logits = [outputs["logits"] for _, outputs in decode(session, batch)]
                values = [np.concatenate(logits, axis=1)]
            else:
                values = session.run(names, batch)
            for name, value in zip(names, values, strict=True):
                has_padding = "attention_mask" in batch and value.ndim == 3
                kept = value[batch["attention_mask"] > 0] if has_padding else value
                predictions[f"{name}/{index}"] = kept.ravel()
        return predictions

    def cached(self, model: Path) -> Arrays:
        files = (model, split_path(self.folder, "eval"))
        key = repr([self.case, *(file.stat().st_mtime_ns for file in files)])
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        path = cache_folder(self.folder) / f"held-out-{digest}.npz"
        if not path.exists():
            np.savez(path, allow_pickle=False, **self.predict(model))
        return dict(np.load(path))

    def timed_inputs(self) -> Arrays:
        """A batch of middling length, or one image of it; for a decoder, a call with a cache."""
        batch = self.batches[len(self.batches) // 2]
        if self.is_decoder:
            return list(decode(open_session(self.folder / "model.onnx"), batch))[-1][0]
        return {name: array[:1] if array.ndim == 4 else array for name, array in batch.items()}


def compare(original: Arrays, quantized: Arrays) -> tuple[float, float]:
    """The worst output's SQNR over the batches that keep their size, and the share that do."""
    kept = [key for key in original if original[key].shape == quantized[key].shape]
    ratios = []
    for output in {key.rpartition("/")[0] for key in kept}:
        keys = [key for key in kept if key.rpartition("/")[0] == output]
        both = (np.concatenate([side[key] for key in keys]) for side in (original, quantized))
        ratios.append(sqnr_db(*both))
    return float(np.min(ratios or [np.nan])), len(kept) / len(original)


@dataclass(frozen=True)
class Run:
    model: Path
    status: int
    step_seconds: float
    peak_private_mb: float


def quantize(
    folder: Path, wring: Wring, name: str, step: Any = "quantize", program: Path | None = None
) -> Run:
    samples = {"path": str(split_path(folder, "calibration")), "limit": CASES[folder.name].samples}
    recipe: Recipe = {"model": str(folder / "model.onnx"), "data": {"calibration": samples}}
    command = wring.command(name, recipe | {"steps": [step], "default_gate": None})
    if program:
        command = ["env", f"WRING_PROGRAM={program.resolve()}", *command]
    usage = measure_command(command, wring.scratch / f"{name}.log", also_allowed=GATE_MISSED)
    output = wring.scratch / name
    seconds = json.loads((output / "report.json").read_text())["steps"][0]["seconds"]
    return Run(output / "model.onnx", usage.status, seconds, usage.peak_private_mb)


def dynamic_peer(folder: Path) -> Path:
    path = cache_folder(folder) / "dynamic.onnx"
    if not path.exists():
        case = CASES[folder.name]
        quantize_dynamically(folder / "model.onnx", path, case.is_cnn or case.has_cnn)
    return path


def check_speed(
    held_out: HeldOut, models: dict[str, Path], rows: dict[str, Row], results: Results
) -> None:
    # Other work on a shared host only ever adds time, so the fastest run of each counts.
    seconds = time_in_turns(models, held_out.timed_inputs(), rounds=5)
    latencies = {name: 1000 * min(times) for name, times in seconds.items()}
    speeds = {name: latencies["float"] / latency for name, latency in latencies.items()}
    for name, speed in speeds.items():
        rows[name] |= {"ms": latencies[name], "speed": speed}
    results.check("speed over float", speeds["wring"], "above 1", speeds["wring"] > 1)
    if held_out.case.is_encoder:
        over_peer = speeds["wring"] / speeds["quantize_dynamic"]
        results.at_least("speed over quantize_dynamic", over_peer, 1 - TIMING_NOISE)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    options, held_out = OPTIONS.parse_known_args()[0], HeldOut(folder)
    is_voice, is_timed = folder.name == "piper", not options.no_speed
    runs = {"wring": quantize(folder, wring, "default")}
    if held_out.case.is_cnn and options.before:
        runs["released wring"] = quantize(folder, wring, "released", program=options.before)
        for name, output, program in (
            2
            * is_timed
            * [
                ("wring", "default", None),
                ("released wring", "released", options.before),
            ]
        ):
            again = quantize(folder, wring, output, program=program)
            runs[name] = min(runs[name], again, key=lambda run: run.step_seconds)
    if folder.name == "wav2vec2" and is_timed:
        runs["without repair"] = quantize(folder, wring, "plain", {"quantize": {"repair": False}})
    own = runs["wring"]

    fixed = {"float": folder / "model.onnx"}
    if not is_voice:
        fixed["quantize_dynamic"] = dynamic_peer(folder)
    models = fixed | {name: run.model for name, run in runs.items()}
    original = held_out.cached(fixed["float"])
    rows: dict[str, Row] = {}
    sqnr, kept, size = {}, {}, {}
    for name, model in models.items():
        predictions = held_out.cached(model) if name in fixed else held_out.predict(model)
        sqnr[name], kept[name] = compare(original, predictions)
        size[name] = model.stat().st_size
        rows[name] = {"model": name, "sqnr_db": sqnr[name], "mb": size[name] / 1e6}
    for name, run in runs.items():
        rows[name] |= {"step_s": run.step_seconds, "private_mb": round(run.peak_private_mb)}
    results.rows += rows.values()

    results.at_most("exit status", own.status, 0)
    results.at_least("SQNR, dB", sqnr["wring"], LEAST_SQNR_DB)
    results.at_least("share that keep their lengths", kept["wring"], 0.9 if is_voice else 1)
    results.at_most("size over float", size["wring"] / size["float"], 0.5 if is_voice else 0.4)
    if not is_voice:
        results.at_least("SQNR beside quantize_dynamic", sqnr["wring"], sqnr["quantize_dynamic"])
    if is_timed and not is_voice:
        check_speed(held_out, fixed | {"wring": own.model}, rows, results)
    if held_out.case.is_cnn:
        _, in_float = count_convolutions(optimized_by_runtime(own.model))
        results.at_most("float convolutions", in_float, 0)
    if released := runs.get("released wring"):
        results.at_least("SQNR beside the released wring", sqnr["wring"], sqnr["released wring"])
        if is_timed:
            results.at_most("time over released", own.step_seconds / released.step_seconds, 1.15)
    elif held_out.case.is_cnn:
        results.rows.append({"model": "released wring: skipped, for lack of --before"})
    if folder.name == "wav2vec2":
        results.at_most("peak private memory, MB", own.peak_private_mb, 2000)
    if plain := runs.get("without repair"):
        results.at_most("time over the plain step", own.step_seconds / plain.step_seconds, 4)


if __name__ == "__main__":
    run_benchmark(__doc__, CASES, measure, options=OPTIONS, ranks=1)
