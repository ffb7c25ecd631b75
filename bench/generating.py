"""An ONNX decoder in 4 bits against onnxruntime-genai's builder's, both run by that library.

A model's case gives each one's KL from transformers in float32, by ONNX Runtime with its default
options. A case that ends in `.speed` then times generating, and needs an idle machine.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import onnxruntime_genai as genai
import torch
from harness.language import check_ratios, means, run_language_benchmark
from harness.results import Results
from harness.transformers_judge import Predict, TransformersJudge
from harness.wring import Wring

MODELS = ("smollm2-135m", "smollm2-360m")
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 32, 128, 9


def build(judge: TransformersJudge) -> Path:
    folder = judge.cache / "builder"
    if not (folder / "genai_config.json").exists():
        builder = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        files = ["-i", str(judge.folder), "-o", str(folder), "-c", str(judge.cache / "building")]
        subprocess.run([*builder, *files], check=True, stdout=sys.stderr)
    return folder


def predictor(folder: Path) -> Predict:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    config = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
    empty = np.zeros((1, config["num_key_value_heads"], 0, config["head_size"]), np.float32)

    def predict(ids: torch.Tensor) -> torch.Tensor:
        given = {"input_ids": ids[None].numpy(), "attention_mask": np.ones((1, len(ids)), np.int64)}
        inputs = {each.name: given.get(each.name, empty) for each in session.get_inputs()}
        return torch.from_numpy(session.run(["logits"], inputs)[0][0])

    return predict


def compare(judge: TransformersJudge, wring: Wring, results: Results) -> None:
    recipe = judge.recipe([{"quantize_weights": {"bits": 4}}]) | {"format": "onnx"}
    folders = {"the builder": build(judge), "wring": wring.run("wring", recipe).model.parent}
    losses = {name: judge.divergences(predictor(folder)) for name, folder in folders.items()}
    for name, folder in folders.items():
        megabytes = sum(file.stat().st_size for file in folder.glob("model.onnx*")) / 1e6
        results.rows.append({"quantizer": name, "MB": megabytes} | means(losses[name]))
    check_ratios(results, "the builder's", losses["wring"], losses["the builder"], (0.5, 0.5))


def tokens_a_second(model: genai.Model, prompt: torch.Tensor) -> float:
    options = genai.GeneratorParams(model)
    length = PROMPT_TOKENS + NEW_TOKENS
    options.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, options)
    start = time.perf_counter()
    generator.append_tokens(prompt.numpy())
    while not generator.is_done():
        generator.generate_next_token()
    return (len(generator.get_sequence(0)) - PROMPT_TOKENS) / (time.perf_counter() - start)


def time_generating(judge: TransformersJudge, own: Path, results: Results) -> None:
    models = [genai.Model(str(folder)) for folder in (build(judge), own)]
    prompt = judge.chunks("wikitext")[0, :PROMPT_TOKENS]
    runs = [[tokens_a_second(model, prompt) for model in models] for _ in range(ROUNDS)]
    speeds = np.median(runs, axis=0)
    for name, speed in zip(("the builder", "wring"), speeds, strict=True):
        results.rows.append({"quantizer": name, "tokens a second": float(speed)})
    results.at_least("speed over the builder's", float(speeds[1] / speeds[0]), 0.95)


def measure(data: Path, case: Path, wring: Wring, results: Results) -> None:
    name = case.name.removesuffix(".speed")
    judge = TransformersJudge.prepare(name, data, case.parent / name / "cache")
    if name == case.name:
        compare(judge, wring, results)
    else:
        time_generating(judge, wring.scratch.with_name(name) / "wring", results)


if __name__ == "__main__":
    run_language_benchmark(
        __doc__, [name + end for name in MODELS for end in ("", ".speed")], measure
    )
