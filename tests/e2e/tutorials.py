"""Runs the commands of the tutorials' pages, as a reader would.

The tests have no network, so a tiny model stands in for each tutorial's first block, which
downloads the real one (and exports it, for ResNet-18). That is the only stand-in: every other
block runs as it is written, on made-up photos and text in the place of the reader's own.
"""

import json
import os
import re
import subprocess

import numpy as np
import onnx
from folders import read_safetensors
from language_models import write_safetensors
from onnx import helper, numpy_helper
from packing import widened_folder, write_text
from PIL import Image

# The tests may run as root, or on one core.
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
TIMM_CONFIG = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.95,
    "interpolation": "bicubic",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}


def command_blocks(page):
    return re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)


def run_blocks(blocks, folder, programs, **variables):
    """`programs` are the folders that the reader has put on the PATH. Gives all the output."""
    path = os.pathsep.join(map(str, [*programs, "/usr/bin", "/bin"]))
    done = subprocess.run(
        ["bash", "-e", "-c", "".join(blocks)],
        cwd=folder,
        env={"PATH": path, "HOME": str(folder)} | MPI_SETTINGS | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=600,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def read_report(folder):
    assert (folder / "report.html").exists()
    return json.loads((folder / "report.json").read_text())


def write_classifier(folder):
    graph = onnx.parser.parse_graph(
        """g (float[batch, 3, 224, 224] image) => (float[batch, 10] logits) {
            a = Conv<strides = [8, 8]>(image, w1)
            b = Relu(a)
            c = Conv(b, w2)
            d = GlobalAveragePool(c)
            e = Flatten(d)
            logits = Gemm<transB = 1>(e, w3)
        }"""
    )
    random = np.random.default_rng(0)
    for name, shape in {"w1": (64, 3, 8, 8), "w2": (64, 64, 3, 3), "w3": (10, 64)}.items():
        weight = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    folder.mkdir(parents=True)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"pretrained_cfg": TIMM_CONFIG}))


def write_photos(folder, seed):
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    for number in range(32):
        pixels = random.uniform(30, 225, 3) + random.uniform(-30, 30, (24, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"IMG_{number}.jpg")


def write_language_model(folder):
    """Its likeliest token is always a letter, since llama-cli aborts on text that is not UTF-8."""
    file = widened_folder(folder, "llama", 8) / "model.safetensors"
    weights = read_safetensors(file)
    head = weights["lm_head.weight"].copy()
    head[: ord("A")] = head[ord("z") + 1 :] = 0
    write_safetensors(file, weights | {"lm_head.weight": head})


def follow_vision_tutorial(docs, folder, programs):
    download, *blocks = command_blocks(docs / "tutorial-vision.md")
    assert "--local-dir resnet18" in download and '"resnet18/model.onnx"' in download
    write_classifier(folder / "resnet18")
    write_photos(folder / "photos/calibration", 0)
    write_photos(folder / "photos/eval", 1)
    run_blocks(blocks, folder, programs)

    report = read_report(folder / "out/recipe")
    assert (report["metric"]["name"], report["metric"]["passed"]) == ("agreement", True)
    assert report["metric"]["at_least"] and report["steps"][0]["reused"]
    assert (report["measured_on"], report["runtime"]["name"]) == ("eval", "onnxruntime")
    assert report["size_bytes"]["compressed"] < report["size_bytes"]["baseline"] / 3
    assert read_report(folder / "out/two-ranks")["ranks"] == 2


def follow_language_tutorial(docs, folder, programs):
    """Gives the blocks that it has not run, because they need llama.cpp."""
    download, *blocks = command_blocks(docs / "tutorial-language.md")
    name = re.fullmatch(r"hf download (\S+)\n", download)[1]
    entry = folder / ".cache/huggingface/hub" / f"models--{name.replace('/', '--')}"
    write_language_model(entry / "snapshots/c0ffee")
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text("c0ffee")
    write_text(folder / "corpus.txt", 0)
    write_text(folder / "held_out.txt", 1)
    chats = [block for block in blocks if block.startswith("llama-cli ")]
    run_blocks([block for block in blocks if block not in chats], folder, programs)

    for output in ("recipe", "sized"):
        report = read_report(folder / "out" / output)
        assert (report["metric"]["name"], report["metric"]["passed"]) == ("kl", True)
        assert report["measured_on"] == "eval" and "model.gguf" in report["files"]
        assert 4 < report["bits_per_weight"]["compressed"] <= 6
    return chats
