"""configs/wav2vec2.yaml, from sound files to word error rates, beside those of a script."""

import csv
import re
from pathlib import Path
from typing import Any

import jiwer
import librosa
import onnxruntime
import yaml
from harness import REPOSITORY
from harness.results import Results, run_benchmark
from harness.wring import Wring
from transformers import Wav2Vec2Processor


def plain_words(text: str) -> str:
    return " ".join(re.findall(r"\w+(?:'\w+)*", text.lower()))


def scripted_rate(folder: Path, model: Path) -> float:
    """By librosa, `transformers`, ONNX Runtime and jiwer."""
    processor: Any = Wav2Vec2Processor.from_pretrained(folder)
    session = onnxruntime.InferenceSession(model)
    spoken, heard = [], []
    with (folder / "eval/metadata.csv").open(newline="") as table:
        for row in csv.DictReader(table):
            sound, rate = librosa.load(folder / "eval" / row["file_name"], sr=16000)
            values = processor(sound, sampling_rate=rate, return_tensors="np").input_values
            (logits,) = session.run(None, {"input_values": values})
            spoken.append(plain_words(row["transcription"]))
            heard.append(plain_words(processor.decode(logits[0].argmax(-1))))
    return float(jiwer.wer(spoken, heard))


def measure(folder: Path, wring: Wring, results: Results) -> None:
    text = (REPOSITORY / "configs/wav2vec2.yaml").read_text()
    recipe = yaml.safe_load(text)
    recipe["model"] = str(folder / "model.onnx")
    recipe["data"] = {split: str(folder / split) for split in recipe["data"]}
    output = wring.run("int8", recipe | {"default_gate": None})
    wer = output.report["metric"]
    # Integer kernels round otherwise than a simulation does, which may tip a near tie.
    for name, model, gap in [
        ("baseline", folder / "model.onnx", 1e-9),
        ("compressed", output.model, 0.01),
    ]:
        scripted = scripted_rate(folder, model)
        results.rows.append(
            {
                "model": name,
                "wer": wer[name],
                "by script": scripted,
                "mb": model.stat().st_size / 1e6,
            }
        )
        results.at_most(f"{name}: difference from the script", abs(wer[name] - scripted), gap)
    results.check("the recipe's gate", wer["compressed"] - wer["baseline"], "passed", wer["passed"])


if __name__ == "__main__":
    run_benchmark(__doc__, ["wav2vec2_files"], measure)
