"""Runs one peer for speed.py, and writes how long it took once its imports were done."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from harness.data import BATCH_SIZE, read_batches
from harness.runtime import open_session

type Peer = Callable[[Path, Path], None]


def forward_pass(folder: Path, _: Path) -> None:
    session = open_session(folder / "model.onnx")
    for batch in read_batches(folder, "calibration"):
        session.run(None, batch)


def with_ort(calibrator: str, products_only: bool = False) -> Peer:
    from harness.ort_quantizer import PRODUCTS, quantize_with_ort

    operators = PRODUCTS if products_only else None
    return partial(quantize_with_ort, matched=True, calibrator=calibrator, operators=operators)


def with_nncf() -> Peer:
    from harness.nncf_quantizer import quantize_with_nncf

    return partial(quantize_with_nncf, matched=True, batch_size=BATCH_SIZE)


# Each imports only its own library, so that its memory holds no other's.
PEERS: dict[str, Callable[[], Peer]] = {
    "ORT forward pass": lambda: forward_pass,
    "ORT min-max": partial(with_ort, "min-max"),
    "ORT min-max, products only": partial(with_ort, "min-max", products_only=True),
    "ORT percentile": partial(with_ort, "percentile"),
    "NNCF": with_nncf,
}


def warm_up(peer: Peer) -> None:
    """The peers import much of themselves only when they first run."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> '
        "g (float[N, 1, 2, 2] image) => (float[N, 1, 2, 2] y) "
        "<float[1, 1, 1, 1] w = {1}> { [layer] y = Conv(image, w) }"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        np.save(folder / "calibration.npy", np.ones((BATCH_SIZE, 1, 2, 2), np.float32))
        peer(folder, folder / "peer.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path, help="a prepared model's")
    parser.add_argument("scratch", type=Path, help="receives peer.onnx and seconds.txt")
    arguments = parser.parse_args()
    # Both quantizers would import PyTorch, which they do not need here, and so seem larger.
    sys.modules["torch"] = None  # type: ignore[assignment, unused-ignore]
    peer = PEERS[arguments.peer]()
    warm_up(peer)
    start = time.perf_counter()
    peer(arguments.folder, arguments.scratch / "peer.onnx")
    (arguments.scratch / "seconds.txt").write_text(str(time.perf_counter() - start))


if __name__ == "__main__":
    main()
