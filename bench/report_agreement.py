"""The report's SQNR and speed-up, against Python's ONNX Runtime with its default options."""

import argparse
from pathlib import Path

from harness.data import Arrays
from harness.held_out import choose_batches, pooled_sqnr, save_batches
from harness.results import Results, run_benchmark
from harness.runtime import open_session, run_model, time_in_turns
from harness.wring import Recipe, Wring

OPTIONS = argparse.ArgumentParser(add_help=False)
OPTIONS.add_argument("--no-speed", action="store_true", help="skip what needs an idle machine")
OPTIONS.add_argument("--batches", type=int, default=64, help="the most to evaluate on")
OPTIONS.add_argument("--step", help="in the place of each model's usual one")
OPTIONS.add_argument("--target", default="onnxruntime")

CALIBRATION_BATCHES = 2
MOST_GAP_DB = 0.1
MOST_SPEED_UP_ERROR = 0.15

USUAL_STEPS = dict.fromkeys(
    """bert_ner cnn_fashion cross_encoder detector detector_nms detr dinov2 distilbert
    distilbert_dynamo e5 lenet minilm minilm_fused mobilenet_v1 mobilenet_v1_fashion mobilenet_v2
    mobilenet_v2_deep_fashion mobilenet_v2_fashion mobilenet_v2_imagenet mobilenet_v3 piper
    ppocr_detector ppocr_direction ppocr_recognizer resnet18 resnet18_dynamo resnet18_unfolded
    resnet50 silero_vad t5_encoder transformer_fashion vit wav2vec2 whisper_decoder
    whisper_encoder""".split(),  # noqa: SIM905
    "quantize",
) | {
    "distilgpt2": "quantize_weights",
    "smollm2": "quantize_weights",
    "wide_and_deep": "quantize_embeddings",
}


def first_sample(model: Path, batch: Arrays) -> Arrays:
    """Or the whole batch, unless every input's first axis counts its samples."""
    shapes = {each.name: each.shape for each in open_session(model).get_inputs()}
    is_free = all(shape and not isinstance(shape[0], int) for shape in shapes.values())
    has_rows = is_free and len({len(batch[name]) for name in shapes}) == 1
    return {name: batch[name][:1] if has_rows else batch[name] for name in shapes}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    options, original = OPTIONS.parse_known_args()[0], folder / "model.onnx"
    step = options.step or USUAL_STEPS[folder.name]
    batches = choose_batches(folder, "eval", options.batches)
    data = {"eval": save_batches(wring.scratch / "eval", batches)}
    if step != "quantize_embeddings":
        calibration = choose_batches(folder, "calibration", CALIBRATION_BATCHES)
        data["calibration"] = save_batches(wring.scratch / "calibration", calibration)
    recipe: Recipe = {"model": str(original), "target": options.target, "data": data}
    output = wring.run(f"{step}-{options.target}", recipe | {"steps": [step]}, resumes=True)

    runtime, reported = output.report["runtime"], output.report["sqnr_db"]
    measured = pooled_sqnr(batches, run_model(original, batches), run_model(output.model, batches))
    row = {"step": step, "release": runtime["version"], "samples": output.report["eval_samples"]}
    row |= {"reported dB": reported, "measured dB": measured}
    results.rows.append(row)
    simulated = runtime["simulated"]
    results.check("the figures are the runtime's", simulated or "yes", "yes", not simulated)
    results.at_most("dB from the report", abs(measured - reported), MOST_GAP_DB)
    if options.no_speed or simulated:
        return

    # Other work on a shared host only ever adds time, so the fastest run of each counts.
    models = {"baseline": original, "compressed": output.model}
    seconds = time_in_turns(models, first_sample(original, batches[0]), rounds=5)
    speed_up = min(seconds["baseline"]) / min(seconds["compressed"])
    foretold = runtime["latency_ms"]["baseline"] / runtime["latency_ms"]["compressed"]
    row |= {"float ms": 1000 * min(seconds["baseline"])}
    row |= {"reported speed-up": foretold, "measured speed-up": speed_up}
    results.at_most("error in the speed-up", abs(foretold / speed_up - 1), MOST_SPEED_UP_ERROR)


if __name__ == "__main__":
    run_benchmark(__doc__, USUAL_STEPS, measure, options=OPTIONS, ranks=1)
