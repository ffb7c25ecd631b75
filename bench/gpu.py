"""Times ResNet-50 on a GPU: calibration against PyTorch's forward pass, and QAT against its QAT.

It stands alone, so that it runs from wring's archive. It needs torch, torchvision and onnx.

wring's steady state is the time that a long run takes beyond a short one, which leaves out start-up
and the work on the weights, and includes reading and uploading the images. PyTorch runs in eager
mode on a batch that is already on the GPU; its QAT is timed in the better of two memory formats.
Both train with folded batch norms, 8-bit quantizers and SGD. Weights and images are random.
"""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.ao import quantization
from torchvision.models.quantization import QuantizableResNet, resnet50

DEVICE = "cuda"
IMAGE_SHAPE = (3, 224, 224)
SHORT_BATCHES, SHORT_STEPS = 16, 4
LEARNING_RATE, MOMENTUM = 1e-5, 0.9
PYTORCHS_RANGES = {
    "weight_ranges": "channel_wise_abs_max",
    "activation_ranges": "moving_average_abs_max",
}
TARGET_RATIOS = {"calibration": 1.3, "QAT step": 1.0}


def make_network() -> QuantizableResNet:
    """With batch norms fitted to the images, so that activations have ordinary sizes."""
    torch.manual_seed(0)
    network = resnet50().to(DEVICE)
    with torch.no_grad():
        for _ in range(40):
            network(torch.randn(8, *IMAGE_SHAPE, device=DEVICE))
    return network.eval()


def write_inputs(folder: Path, network: torch.nn.Module, images: torch.Tensor) -> None:
    torch.onnx.export(
        network,
        (images[:2],),
        folder / "model.onnx",
        input_names=["image"],
        dynamic_axes={"image": {0: "batch"}},
        dynamo=False,
    )
    np.savez(folder / "batch.npz", image=images.cpu().numpy(), labels=np.arange(len(images)))


@dataclass
class Wring:
    program: Path
    folder: Path  # that holds what write_inputs wrote
    batch_size: int
    tf32: bool

    def last_step_seconds(self, data: dict[str, object], steps: list[object]) -> float:
        recipe = {"model": "model.onnx", "output": "out", "device": DEVICE, "tf32": self.tf32}
        path = self.folder / "recipe.yaml"
        path.write_text(json.dumps(recipe | {"data": data, "steps": steps}))
        command = [str(self.program), "run", str(path), "--fresh"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"wring failed: {done.stderr}")
        report = json.loads((self.folder / "out/report.json").read_text())
        return float(report["steps"][-1]["seconds"])

    def calibrate(self, batches: int) -> float:
        with tempfile.TemporaryDirectory(dir=self.folder) as data:
            for number in range(batches):
                Path(data, f"{number:05}.npz").hardlink_to(self.folder / "batch.npz")
            return self.last_step_seconds({"calibration": data}, ["quantize"])

    def train(self, steps: int) -> float:
        split = {"path": "batch.npz", "batch_size": self.batch_size}
        options = {"optimizer": "sgd", "learning_rate": LEARNING_RATE, "momentum": MOMENTUM}
        options |= PYTORCHS_RANGES
        return self.last_step_seconds(
            {"calibration": split, "train": split},
            [{"quantize": {"bias_correction": False}}, {"train": options | {"iterations": steps}}],
        )


def steady_seconds(run: Callable[[int], float], short: int, more: int) -> float:
    """For one of the batches or steps, of which `run` times any number."""
    start_up = run(short)
    return (run(short + more) - start_up) / more


def pytorch_seconds(work: Callable[[], object], timed: int) -> float:
    for count in (5, timed):  # the first round warms up
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / timed


def pytorch_forward_seconds(network: torch.nn.Module, images: torch.Tensor) -> float:
    with torch.inference_mode():
        return pytorch_seconds(lambda: network(images), 50)


def pytorch_qat_seconds(
    network: QuantizableResNet, images: torch.Tensor, layout: torch.memory_format
) -> float:
    model = copy.deepcopy(network)
    model.fuse_model(is_qat=False)  # folds the batch norms
    model.qconfig = quantization.get_default_qat_qconfig("x86")  # type: ignore[no-untyped-call, unused-ignore]
    quantization.prepare_qat(model.train(), inplace=True)
    model.to(DEVICE, memory_format=layout)
    images = images.contiguous(memory_format=layout)
    labels = torch.arange(len(images), device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.step()

    return pytorch_seconds(step, 10)


def measure(
    wring: Wring, network: QuantizableResNet, images: torch.Tensor, options: argparse.Namespace
) -> dict[str, tuple[float, float]]:
    """wring's and PyTorch's seconds a batch, for each task."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = wring.tf32
    layouts = (torch.contiguous_format, torch.channels_last)
    forward = pytorch_forward_seconds(network, images)
    step = min(pytorch_qat_seconds(network, images, layout) for layout in layouts)
    torch.cuda.empty_cache()  # wring needs that memory
    return {
        "calibration": (steady_seconds(wring.calibrate, SHORT_BATCHES, options.batches), forward),
        "QAT step": (steady_seconds(wring.train, SHORT_STEPS, options.steps), step),
    }


def describe(seconds: tuple[float, ...]) -> str:
    times = [1000 * value for value in seconds]
    return f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wring", type=Path, default=Path(__file__).parents[1] / "build/wring")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--batches", type=int, default=256, help="of calibration that are timed")
    parser.add_argument("--steps", type=int, default=32, help="of QAT that are timed")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    network = make_network()
    images = torch.randn(options.batch_size, *IMAGE_SHAPE, device=DEVICE)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"Milliseconds a batch of {options.batch_size}: median (range) of {options.repeats}\n")
    print("| Task | TF32 | wring | PyTorch | Ratio | Target |\n|---|---|---|---|---|---|")
    misses = []
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch), network, images)
        for tf32 in ("off", "on"):
            wring = Wring(options.wring, Path(scratch), options.batch_size, tf32 == "on")
            rounds = [measure(wring, network, images, options) for _ in range(options.repeats)]
            for task, target in TARGET_RATIOS.items():
                ours, theirs = zip(*(times[task] for times in rounds), strict=True)
                ratio = statistics.median(ours) / statistics.median(theirs)
                cells = [task, tf32, describe(ours), describe(theirs), f"{ratio:.2f}", str(target)]
                print(f"| {' | '.join(cells)} |", flush=True)
                if not 0 < ratio <= target:
                    misses.append(f"{task} with TF32 {tf32} is {ratio:.2f}x PyTorch")
    print("\n" + ("; ".join(misses) or "calibration and QAT meet their targets"))
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
