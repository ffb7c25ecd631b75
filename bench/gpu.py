"""Times ResNet-50's calibration on a GPU against PyTorch's plain forward pass.

It stands alone, so that it runs from wring's archive. It needs torch, torchvision and onnx.

wring's steady state is the time that a long calibration takes beyond a short one, which leaves out
start-up and the work on the weights, and includes reading and uploading the images. PyTorch runs
in eager mode on a batch that is already on the GPU. Weights and images are random.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torchvision

TARGET_RATIO = 1.3
SHORT_BATCHES = 16
IMAGE_SHAPE = (3, 224, 224)


def make_network() -> torch.nn.Module:
    """With batch norms fitted to the images, so that activations have ordinary sizes."""
    torch.manual_seed(0)
    network = torchvision.models.resnet50().cuda()
    with torch.no_grad():
        for _ in range(40):
            network(torch.randn(8, *IMAGE_SHAPE, device="cuda"))
    return network.eval()


def write_inputs(folder: Path, network: torch.nn.Module, batch_size: int, batches: int) -> None:
    torch.onnx.export(
        network,
        (torch.zeros(2, *IMAGE_SHAPE, device="cuda"),),
        folder / "model.onnx",
        input_names=["image"],
        dynamic_axes={"image": {0: "batch"}},
        dynamo=False,
    )
    images = np.random.default_rng(0).standard_normal((batch_size, *IMAGE_SHAPE), np.float32)
    np.savez(folder / "batch.npz", image=images)
    for name, count in (("short", SHORT_BATCHES), ("long", SHORT_BATCHES + batches)):
        (folder / name).mkdir()
        for number in range(count):
            (folder / name / f"{number:05}.npz").hardlink_to(folder / "batch.npz")
        recipe = f"model: model.onnx\ndata: {{calibration: {name}}}\nsteps: [quantize]\n"
        (folder / f"{name}.yaml").write_text(recipe)


def step_seconds(wring: Path, recipe: Path, tf32: bool) -> float:
    output = recipe.parent / "out"
    options = ["--set", "device=cuda", "--set", f"tf32={str(tf32).lower()}"]
    command = [str(wring), "run", str(recipe), "--fresh", "--output", str(output), *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"wring failed: {done.stderr}")
    return float(json.loads((output / "report.json").read_text())["timings"]["steps"])


def wring_seconds(wring: Path, folder: Path, tf32: bool) -> float:
    short = step_seconds(wring, folder / "short.yaml", tf32)
    return step_seconds(wring, folder / "long.yaml", tf32) - short


def pytorch_seconds(network: torch.nn.Module, batch_size: int, tf32: bool) -> float:
    """For one batch."""
    warm_up, timed = 5, 50
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    images = torch.randn(batch_size, *IMAGE_SHAPE, device="cuda")
    with torch.inference_mode():
        for count in (warm_up, timed):
            start = time.perf_counter()
            for _ in range(count):
                network(images)
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / timed


def describe(seconds: list[float]) -> str:
    times = [1000 * value for value in seconds]
    return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wring", type=Path, default=Path(__file__).parents[1] / "build/wring")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--batches", type=int, default=256, help="that are timed")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    network = make_network()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"Milliseconds a batch of {options.batch_size}: median (range) of {options.repeats}\n")
    print("| TF32 | wring calibrates | PyTorch runs forward | Ratio |\n|---|---|---|---|")
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch), network, options.batch_size, options.batches)
        for tf32 in (False, True):
            ours, theirs = [], []
            for _ in range(options.repeats):
                ours.append(wring_seconds(options.wring, Path(scratch), tf32) / options.batches)
                theirs.append(pytorch_seconds(network, options.batch_size, tf32))
            ratios.append(statistics.median(ours) / statistics.median(theirs))
            cells = ["on" if tf32 else "off", describe(ours), describe(theirs), f"{ratios[-1]:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\n{ratios[0]:.2f}x PyTorch without TF32, {ratios[1]:.2f}x with; target {TARGET_RATIO}x")
    return 0 if all(0 < ratio <= TARGET_RATIO for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
