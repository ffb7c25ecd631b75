"""The range methods of QAT, compared on Fashion-MNIST training images that QAT does not see."""

import argparse
import gzip
from pathlib import Path

import numpy as np
from harness import REPOSITORY
from harness.results import Row, markdown
from harness.wring import Recipe, Wring

HELD_OUT = 2000
STEPS = 100
BITS = [(4, 8), (3, 8), (4, 4)]
METHODS = [
    ("channel_wise_abs_max", "moving_average_abs_max"),
    ("lsq", "moving_average_abs_max"),
    ("lsq", "fixed"),
    ("lsq", "lsq"),
    ("fixed", "fixed"),
]


def write_splits(source: Path, folder: Path) -> Recipe:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8, offset=header)

    pixels = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)
    labels = read("train-labels-idx1-ubyte.gz", 8)
    parts = {"calibration": slice(256), "train": slice(32 * STEPS), "eval": slice(-HELD_OUT, None)}
    for name, part in parts.items():
        images = ((pixels[part] / 255 - 0.286) / 0.353).astype(np.float32)
        np.savez(folder / f"{name}.npz", image=images, labels=labels[part])
    return {name: {"path": str(folder / f"{name}.npz"), "batch_size": 32} for name in parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fashion-mnist", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    parser.add_argument("--output", type=Path, default=REPOSITORY / "out/bench/ranges")
    parser.add_argument("--ranks", type=int, default=2)
    arguments = parser.parse_args()
    wring = Wring(arguments.output.resolve(), arguments.ranks)
    wring.scratch.mkdir(parents=True, exist_ok=True)
    recipe: Recipe = {
        "model": str(REPOSITORY / "configs/quickstart/model.onnx"),
        "data": write_splits(arguments.fashion_mnist, wring.scratch),
        "evaluate": {"metric": "top1"},
        "threads": 1,
    }

    def measure(label: str, *later_steps: Recipe) -> Row:
        row: Row = {"weights / activations": label}
        for weight_bits, activation_bits in BITS:
            quantize = {"weight_bits": weight_bits, "activation_bits": activation_bits}
            steps = [{"quantize": quantize}, *later_steps]
            metric = wring.run("run", recipe | {"steps": steps}).report["metric"]
            row["float"] = metric["baseline"]
            row[f"W{weight_bits}A{activation_bits}"] = metric["compressed"]
        return row

    rows = [measure("no training")]
    for weights, activations in METHODS:
        train = {"iterations": STEPS, "weight_ranges": weights, "activation_ranges": activations}
        rows.append(measure(f"{weights} / {activations}", {"train": train}))
    print(markdown(rows))


if __name__ == "__main__":
    main()
