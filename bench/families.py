"""Each model family through its recipe in configs/: float parity, metrics, and the int8 model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from harness import REPOSITORY
from harness.data import Arrays, inputs_of, read_batches
from harness.kernels import count_kernels
from harness.metrics import ARRAY_METRICS, Array, mean_average_precision
from harness.parity import check_parity
from harness.results import Results, run_benchmark
from harness.runtime import cached_outputs, first_outputs, sqnr_db
from harness.wring import Recipe, Wring

MODELS = [
    "resnet18",
    "vit",
    "distilbert",
    "distilbert_dynamo",
    "minilm",
    "distilgpt2",
    "piper",
    "silero_vad",
    "ppocr_detector",
    "ppocr_recognizer",
    "detector",
    "detector_nms",
]
# These recipes read image files, and wring's resizing may differ from Pillow's by a grey level.
IMAGE_FILE_TOLERANCE = {"resnet18": 0.005, "detector": 0.005, "detector_nms": 0.005}


@dataclass(frozen=True)
class Predictions:
    """The first output of both models in ONNX Runtime, batch by batch."""

    folder: Path
    batches: list[Arrays]
    original: list[Array]
    quantized: list[Array]

    def score(self, metric: str, outputs: list[Array]) -> float:
        if metric == "map":
            return mean_average_precision(self.folder / "eval.json", outputs)
        return ARRAY_METRICS[metric]([batch["labels"] for batch in self.batches], outputs)

    def top1_drop_points(self) -> float:
        return 100 * (self.score("top1", self.original) - self.score("top1", self.quantized))

    def agreement(self) -> float:
        original, quantized = np.concatenate(self.original), np.concatenate(self.quantized)
        return float(np.mean(original.argmax(1) == quantized.argmax(1)))

    def embedding_cosine(self) -> float:
        """A sentence's embedding is the mean over its tokens."""

        def embeddings(outputs: list[Array]) -> Array:
            pairs = zip(self.batches, outputs, strict=True)
            sums = np.concatenate(
                [
                    np.einsum("bt,btc->bc", batch["attention_mask"], states)
                    for batch, states in pairs
                ]
            )
            return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

        return float(np.mean(np.sum(embeddings(self.original) * embeddings(self.quantized), 1)))


def read_recipe(folder: Path) -> Recipe:
    family = folder.name.removesuffix("_dynamo")
    text = (REPOSITORY / "configs" / f"{family}.yaml").read_text()
    return dict(yaml.safe_load(text.replace(f"../out/models/{family}/", f"{folder}/")))


def check_metrics(
    predictions: Predictions, reported: list[dict[str, Any]], results: Results
) -> None:
    """The float predictions are the same in both runtimes, so the baselines must match."""
    for metric in reported:
        name = metric["name"]
        row = {"metric": name, "float": metric["baseline"], "int8": metric["compressed"]}
        if name == "map" or name in ARRAY_METRICS:
            reference = predictions.score(name, predictions.original)
            row |= {
                "reference float": reference,
                "reference int8": predictions.score(name, predictions.quantized),
            }
            error = abs(metric["baseline"] - reference) / max(1, reference)
            tolerance = IMAGE_FILE_TOLERANCE.get(predictions.folder.name, 1e-4)
            results.at_most(f"float {name} against the reference", error, tolerance)
        results.rows.append(row)
    if [each.shape for each in predictions.original] == [
        each.shape for each in predictions.quantized
    ]:
        sqnr = sqnr_db(
            np.concatenate(predictions.original, None), np.concatenate(predictions.quantized, None)
        )
        results.rows.append(
            {"metric": "SQNR of the first output, padding included", "reference int8": sqnr}
        )


def check_transformer(predictions: Predictions, quantized: Path, results: Results) -> None:
    match predictions.folder.name:
        case "vit":
            results.at_least("agreement with float", predictions.agreement(), 0.95)
        case "distilbert" | "distilbert_dynamo":
            results.at_most("SST-2 drop, points", predictions.top1_drop_points(), 0.5)
        case "minilm":
            results.at_least("mean cosine of embeddings", predictions.embedding_cosine(), 0.98)
        case _:
            return
    kernels = count_kernels(
        predictions.folder / "model.onnx", quantized, inputs_of(predictions.batches[0])
    )
    results.at_least("weighted multiply-adds in integers", kernels.integer_share, 0.9)


def measure(folder: Path, wring: Wring, results: Results) -> None:
    recipe, model = read_recipe(folder), folder / "model.onnx"
    constants = {
        name: np.array(value) for name, value in recipe["data"]["eval"].get("inputs", {}).items()
    }
    batches = [batch | constants for batch in read_batches(folder, "eval")]
    check_parity(model, batches, wring, results)

    output = wring.run("int8", recipe)
    quantized = first_outputs(output.model, batches)
    finite = all(np.isfinite(each).all() for each in quantized)
    results.check(
        "int8 outputs in ONNX Runtime", "finite" if finite else "not finite", "finite", finite
    )
    if finite:
        predictions = Predictions(
            folder, batches, cached_outputs(folder, model, batches), quantized
        )
        check_metrics(predictions, output.report["metrics"], results)
        check_transformer(predictions, output.model, results)


if __name__ == "__main__":
    run_benchmark(__doc__, MODELS, measure)
