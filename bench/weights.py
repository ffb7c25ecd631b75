"""quantize_weights on DistilGPT2: perplexity in ONNX Runtime, against its own quantizers."""

import filecmp
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import yaml
from harness import REPOSITORY, weight_only
from harness.data import inputs_of, read_batches
from harness.results import Results, Row, run_benchmark
from harness.runtime import cache_folder, open_session
from harness.wring import Recipe, Wring, quantize_recipe
from scipy.special import logsumexp

HEAD = "/model/lm_head/MatMul"
LAYERS = 24  # without the head
# The fused kernel rounds its input to 8 bits at level 4, the default, and not at level 1.
LEVELS = {"perplexity": 1, "with int8 compute": 4}


def perplexity(folder: Path, model: Path, level: int, optimized: Path) -> float:
    entries = {
        "session.intra_op.allow_spinning": "0",
        "session.qdq_matmulnbits_accuracy_level": str(level),
    }
    session = open_session(model, entries, optimized_model_filepath=str(optimized))
    losses = []
    for batch in read_batches(folder, "eval"):
        logits = session.run(None, inputs_of(batch))[0][:, :-1]
        chosen = np.take_along_axis(logits, batch["labels"][:, 1:, None], -1)[..., 0]
        losses.append(logsumexp(logits, -1) - chosen)
    return float(np.exp(np.concatenate(losses).mean(dtype=np.float64)))


def score(folder: Path, model: Path, levels: dict[str, int]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        optimized = Path(directory) / "optimized.onnx"
        row = {name: perplexity(folder, model, level, optimized) for name, level in levels.items()}
        kernels = Counter(node.op_type for node in onnx.load(optimized).graph.node)
    return row | {"MatMulNBits": kernels["MatMulNBits"], "MB": model.stat().st_size / 1e6}


def score_peer(folder: Path, method: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        model = Path(directory) / "model.onnx"
        calibration = read_batches(folder, "calibration", batch_size=32)
        weight_only.quantize_weights(method, folder / "model.onnx", calibration, HEAD, model)
        return score(folder, model, {"perplexity": 1})


def cached(folder: Path, name: str, compute: Callable[[], dict[str, float]]) -> dict[str, float]:
    path = cache_folder(folder) / f"weights-{name}.json"
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return dict(json.loads(path.read_text()))


def recipe(folder: Path, rounding: str, exclude: list[str]) -> Recipe:
    options = {"bits": 4, "block": weight_only.BLOCK, "rounding": rounding, "exclude": exclude}
    options["overrides"] = [{"match": HEAD, "bits": 4}]  # or it would keep 8 bits
    return quantize_recipe(folder) | {"steps": [{"quantize_weights": options}]}


def measure(folder: Path, wring: Wring, results: Results) -> None:
    original = partial(score, folder, folder / "model.onnx", {"perplexity": 1})
    rows = {"(float)": cached(folder, "float", original)}
    for method in weight_only.CONFIGURATIONS:
        rows[f"ORT {method}"] = cached(folder, method, partial(score_peer, folder, method))
    models = {}
    for rounding in ("nearest", "gptq"):
        models[rounding] = wring.run(rounding, recipe(folder, rounding, [HEAD])).model
        rows[f"wring {rounding}"] = score(folder, models[rounding], LEVELS)
    fused = {row["MatMulNBits"] for name, row in rows.items() if name != "(float)"}

    shipped = yaml.safe_load((REPOSITORY / "configs/language_model.yaml").read_text())
    others = {
        "nearest, with the head": recipe(folder, "nearest", []),
        "gptq, with the head": recipe(folder, "gptq", []),
        "language_model.yaml": quantize_recipe(folder) | {"steps": shipped["steps"]},
    }
    for name, other in others.items():
        rows[f"wring {name}"] = score(folder, wring.run("other", other).model, LEVELS)

    rise = {name: row["perplexity"] - rows["(float)"]["perplexity"] for name, row in rows.items()}
    for name, row in rows.items():
        heading: Row = {"quantizer": name, "rise": rise[name]}
        results.rows.append(heading | row)
    results.check("layers in MatMulNBits", sorted(fused), f"{LAYERS} for all", fused == {LAYERS})
    results.at_most("GPTQ's rise over nearest's", rise["wring gptq"] / rise["wring nearest"], 0.6)
    best_peer = min(rise[f"ORT {method}"] for method in weight_only.CONFIGURATIONS)
    results.at_most("GPTQ's rise, against the best peer's", rise["wring gptq"], best_peer)
    more_ranks = replace(wring, ranks=wring.ranks + 1).run("other", recipe(folder, "gptq", [HEAD]))
    same = filecmp.cmp(more_ranks.model, models["gptq"], shallow=False)
    results.check("the same bytes with another rank", same, "True", same)


if __name__ == "__main__":
    run_benchmark(__doc__, ["distilgpt2"], measure)
