"""Quantized embedding tables in ONNX Runtime, a table of 4 GB, and training by rows."""

import filecmp
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import yaml
from harness import REPOSITORY
from harness.data import Arrays, inputs_of, labels_of, read_batches
from harness.results import Results, Row, run_benchmark
from harness.runtime import first_outputs, open_session
from harness.usage import measure_command
from harness.wring import Output, Recipe, Wring
from onnx import numpy_helper
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score
from zoo.clicks import WideAndDeep, draw_clicks
from zoo.common import save

FORMATS: dict[str, Recipe] = {"8 bits": {}, "4 bits": {"bits": 4}, "log": {"method": "log"}}
WIDTH = 128
ROWS_IN_4_GB = 2**32 // (4 * WIDTH)

SESSION_MEMORY = """
import sys, onnxruntime, psutil
from harness.usage import private_bytes
before = private_bytes(psutil.Process())
session = onnxruntime.InferenceSession(sys.argv[1])
print((private_bytes(psutil.Process()) - before) / 1e6)
"""


def footprint(model: Path) -> Row:
    """The session's memory is that of a new process, once it has loaded the model."""
    command = [sys.executable, "-c", SESSION_MEMORY, str(model)]
    memory = subprocess.check_output(command, cwd=REPOSITORY / "bench")
    return {"file MB": model.stat().st_size / 1e6, "session MB": float(memory)}


def compare_formats(
    folder: Path,
    wring: Wring,
    results: Results,
    score: Callable[[Path], Row],
    formats: dict[str, Recipe],
) -> tuple[Row, Row]:
    """Returns the rows of the float model and of the first format."""
    model = folder / "model.onnx"
    results.rows.append({"tables": "float"} | score(model) | footprint(model))
    for name, options in formats.items():
        recipe = {"model": str(model), "steps": [{"quantize_embeddings": options}]}
        output = wring.run(name.replace(" ", "_"), recipe)
        row: Row = {"tables": name} | score(output.model) | footprint(output.model)
        results.rows.append(row | {"largest table shrinks": shrinkage(model, output)})
    return results.rows[0], results.rows[1]


def shrinkage(original: Path, output: Output) -> float:
    """From the tensors in the two files."""
    name = max(output.report["steps"][0]["tables"]["embeddings"], key=lambda table: table["bytes"])[
        "name"
    ]
    before, after = (
        sum(len(t.raw_data) for t in onnx.load(path).graph.initializer if t.name.startswith(name))
        for path in (original, output.model)
    )
    return before / after


def shipped_options(recipe: str) -> Recipe:
    (step,) = yaml.safe_load((REPOSITORY / "configs" / f"{recipe}.yaml").read_text())["steps"]
    return dict(step["quantize_embeddings"])


def minilm(folder: Path, wring: Wring, results: Results) -> None:
    batches = read_batches(folder, "eval")
    masks = [batch["attention_mask"][..., None] for batch in batches]
    sentences: dict[Path, Any] = {}

    def score(model: Path) -> Row:
        tokens = zip(first_outputs(model, batches), masks, strict=True)
        pooled = np.concatenate([(states * mask).sum(1) for states, mask in tokens])
        sentences[model] = pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
        cosines = (sentences[model] * sentences[folder / "model.onnx"]).sum(1)
        return {"1 - mean cosine": 1 - cosines.mean(), "1 - least cosine": 1 - cosines.min()}

    formats = FORMATS | {"8 bits": shipped_options("sentence_encoder")}
    row: Any = compare_formats(folder, wring, results, score, formats)[1]
    results.at_most("1 - mean cosine of sentences", row["1 - mean cosine"], 0.001)
    results.at_least("the table shrinks", row["largest table shrinks"], 3.9)


def wide_and_deep(folder: Path, wring: Wring, results: Results) -> None:
    batches = read_batches(folder, "eval", 4096)

    def score(model: Path) -> Row:
        clicks = np.concatenate(first_outputs(model, batches), None)
        return {"AUC": f"{roc_auc_score(labels_of(batches), clicks):.6f}"}

    formats = FORMATS | {"8 bits": shipped_options("wide_and_deep")}
    rows = compare_formats(folder, wring, results, score, formats)
    before, after = (float(str(row["AUC"])) for row in rows)
    results.at_most("AUC lost", before - after, 0.001)


def distilgpt2(folder: Path, wring: Wring, results: Results) -> None:
    batches = read_batches(folder, "eval")

    def perplexity(model: Path, accuracy_level: str) -> float:
        session = open_session(model, {"session.qdq_matmulnbits_accuracy_level": accuracy_level})
        likelihoods = []
        for batch in batches:
            scores = log_softmax(session.run(None, inputs_of(batch))[0][:, :-1], -1)
            likelihoods.append(np.take_along_axis(scores, batch["labels"][:, 1:, None], -1))
        return float(np.exp(-np.mean(likelihoods)))

    def score(model: Path) -> Row:
        """By default, ONNX Runtime rounds the input of a product with codes to 8 bits."""
        return {"perplexity": perplexity(model, "4"), "at accuracy level 1": perplexity(model, "1")}

    compare_formats(folder, wring, results, score, {"8 bits": {}})
    tensors = onnx.load(wring.scratch / "8_bits" / "model.onnx").graph.initializer
    copies = sum(sorted(tensor.dims) == [768, 50257] for tensor in tensors)
    results.at_most("copies of the tied table", copies, 1)


def write_lookup(folder: Path, rows: int) -> Path:
    """A model that scores the sum of some rows of a table, which is external data."""
    block = np.random.default_rng(0).standard_normal((min(rows, 2**16), WIDTH), np.float32)
    with (folder / "table.bin").open("wb") as file:
        for number in range(rows // len(block)):
            file.write((block * np.float32(0.1 + number / 1000)).data)
        os.fsync(file.fileno())
    graph = onnx.parser.parse_graph(
        """lookup (int64[N, K] ids) => (float[N, 1] score) <int64[1] axis = {1}> {
            rows = Gather(table, ids)
            bag = ReduceSum<keepdims = 0>(rows, axis)
            score = MatMul(bag, weights)
        }"""
    )
    table = onnx.TensorProto(name="table", dims=[rows, WIDTH], data_type=onnx.TensorProto.FLOAT)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table.bin")
    graph.initializer.extend([table, numpy_helper.from_array(block[0, :, None] / 10, "weights")])
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(
        onnx.helper.make_model_gen_version(graph, opset_imports=opsets), folder / "model.onnx"
    )
    return folder / "model.onnx"


def random_lookups(rows: int, samples: int) -> Arrays:
    random = np.random.default_rng(0)
    return {
        "ids": random.integers(rows, size=(samples, 8)),
        "labels": random.integers(2, size=samples),
    }


def large_table(_: Path, wring: Wring, results: Results) -> None:
    """Needs 10 GB of disk. The table is in the page cache, for cp as for wring."""
    with tempfile.TemporaryDirectory(dir=wring.scratch) as temporary:
        folder, log = Path(temporary), wring.scratch / "log"
        model = write_lookup(folder, ROWS_IN_4_GB)
        data = random_lookups(ROWS_IN_4_GB, 64)
        save(folder / "eval.npz", data)
        recipe = {"model": str(model), "threads": 1, "steps": [{"quantize_embeddings": {}}]}
        recipe |= {"data": {"eval": str(folder / "eval.npz")}, "evaluate": "sqnr"}

        usages = {
            "cp": measure_command(
                ["cp", "--reflink=never", folder / "table.bin", folder / "copy"], log
            )
        }
        (folder / "copy").unlink()
        for name, ranks in (("shared", wring.ranks), ("alone", 1)):
            usages[f"run, ranks: {ranks}"] = measure_command(
                Wring(folder, ranks).command(name, recipe), log
            )
        for command, file in (("check", folder / "alone.yaml"), ("inspect", model)):
            usages[command] = measure_command([REPOSITORY / "build/wring", command, file], log)
        for name, usage in usages.items():
            row = {"command": name, "seconds": usage.seconds}
            results.rows.append(row | {"private MB, all ranks": usage.peak_private_mb})

        seconds = usages[f"run, ranks: {wring.ranks}"].seconds
        results.at_most("time, in copies of the file", seconds / usages["cp"].seconds, 3)
        results.at_most("private MB", max(u.peak_private_mb for u in usages.values()), 1000)
        files = ["model.onnx", "model.onnx.data"]
        same, *_others = filecmp.cmpfiles(folder / "shared", folder / "alone", files, shallow=False)
        results.check("files as on one rank", len(same), "2", same == files)
        inputs = {"ids": data["ids"]}
        exact, coded = (
            open_session(path).run(None, inputs)[0]
            for path in (model, folder / "shared/model.onnx")
        )
        error = float(np.linalg.norm(coded - exact) / np.linalg.norm(exact))
        results.at_most("relative error in ONNX Runtime", error, 0.02)


def train_recipe(folder: Path, batch_size: int, **options: object) -> Recipe:
    split = {"path": str(folder / "train.npz"), "batch_size": batch_size, "shuffle": False}
    step = {"optimizer": "adam", "schedule": "constant", "warmup": 0, **options}
    return {
        "model": str(folder / "model.onnx"),
        "data": {"train": split},
        "steps": [{"train": step}],
    }


def sparse_adam(_: Path, wring: Wring, results: Results) -> None:
    """SparseAdam adds epsilon before it corrects the bias, and Adam after; so it is tiny here."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rate, epsilon, batch_size = 0.001, 1e-15, 64
    model, data = WideAndDeep(), draw_clicks(10 * batch_size)
    model.write(wring.scratch, data)
    save(wring.scratch / "train.npz", data)
    model.fit(data, batch_size, rate, epsilon)
    for ranks in (1, 2, 3):
        recipe = train_recipe(wring.scratch, batch_size, learning_rate=rate, epsilon=epsilon)
        written = onnx.load(Wring(wring.scratch, ranks).run("trained", recipe).model)
        ours = {tensor.name: numpy_helper.to_array(tensor) for tensor in written.graph.initializer}
        apart = max(np.abs(ours[name] - x.numpy()).max() for name, x in model.state_dict().items())
        results.at_most(f"ranks: {ranks}, weights from PyTorch's", float(apart), 1e-5)


def step_time(_: Path, wring: Wring, results: Results) -> None:
    """A step's time is the difference between a long and a short run, over their steps."""
    batch_size, short, long = 256, 20, 220
    milliseconds = {}
    for rows in (2**14, 2**17, 2**20):
        with tempfile.TemporaryDirectory(dir=wring.scratch) as temporary:
            folder = Path(temporary)
            write_lookup(folder, rows)
            save(folder / "train.npz", random_lookups(rows, batch_size * long))

            def seconds(iterations: int, folder: Path = folder) -> float:
                recipe = train_recipe(folder, batch_size, iterations=iterations) | {"threads": 1}
                return float(
                    Wring(folder, wring.ranks).run("out", recipe).report["steps"][0]["seconds"]
                )

            extra = statistics.median(seconds(long) - seconds(short) for _ in range(3))
            milliseconds[rows] = 1000 * extra / (long - short)
        results.rows.append({"rows": rows, "ms a step": milliseconds[rows]})
    results.at_most(
        "64 times the rows, times the time", milliseconds[2**20] / milliseconds[2**14], 2
    )


CASES = {
    case.__name__: case
    for case in (minilm, wide_and_deep, distilgpt2, large_table, sparse_adam, step_time)
}

if __name__ == "__main__":
    run_benchmark(
        __doc__, CASES, lambda folder, *rest: CASES[folder.name](folder, *rest), prepared=False
    )
