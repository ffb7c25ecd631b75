"""Runs one peer for speed.py, and writes how long it took once its imports were done."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness.data import BATCH_SIZE, read_batches
from harness.quantizers import PRODUCTS, quantize_with_nncf, quantize_with_ort
from harness.runtime import open_session


def forward_pass(folder: Path, _: Path) -> None:
    session = open_session(folder / "model.onnx")
    for batch in read_batches(folder, "calibration"):
        session.run(None, batch)


with_ort = partial(quantize_with_ort, matched=True)
PEERS: dict[str, Callable[[Path, Path], None]] = {
    "ORT forward pass": forward_pass,
    "ORT min-max": partial(with_ort, calibrator="min-max"),
    "ORT min-max, products only": partial(with_ort, calibrator="min-max", operators=PRODUCTS),
    "ORT percentile": partial(with_ort, calibrator="percentile"),
    "NNCF": partial(quantize_with_nncf, matched=True, batch_size=BATCH_SIZE),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("folder", type=Path, help="a prepared model's")
    parser.add_argument("scratch", type=Path, help="receives peer.onnx and seconds.txt")
    arguments = parser.parse_args()
    start = time.perf_counter()
    PEERS[arguments.peer](arguments.folder, arguments.scratch / "peer.onnx")
    (arguments.scratch / "seconds.txt").write_text(str(time.perf_counter() - start))


if __name__ == "__main__":
    main()
