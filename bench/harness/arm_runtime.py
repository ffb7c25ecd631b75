"""Runs models in ONNX Runtime's aarch64 build, under QEMU.

That has an environment of its own, whose Python runs this file as a script.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]

LIBRARIES = "/usr/aarch64-linux-gnu/lib"  # of Debian's libc6-arm64-cross
# QEMU's names, and Arm's part numbers. Only the second has instructions for dot products.
CPUS = {"cortex-a53": "0xd03", "neoverse-n1": "0xd0c"}


def make_root(root: Path, cpu: str) -> None:
    """QEMU looks there first for any file. The runtime crashes on the host's /proc/cpuinfo."""
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to(LIBRARIES)
    facts = "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
    facts += f"CPU part\t: {CPUS[cpu]}\nCPU revision\t: 0\n\n"
    cores = range(os.sysconf("SC_NPROCESSORS_CONF"))
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {core}\n{facts}" for core in cores))


def run_on_arm(model: Path, batches: list[Arrays], cpu: str, optimized: Path) -> list[Arrays]:
    """Each batch's outputs, on QEMU's `cpu`. The graph that ran is written to `optimized`."""
    default = Path(__file__).resolve().parents[2] / ".env-arm/bin/python"
    python = Path(os.environ.get("ARM_PYTHON", default))
    if not python.exists():
        sys.exit(f"no {python}: install it as bench/README.md says")
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch) / f"{index}.npz" for index in range(len(batches))]
        for file, batch in zip(files, batches, strict=True):
            np.savez(file, **batch)
        make_root(root := Path(scratch) / "root", cpu)
        emulator: list[str | Path] = ["qemu-aarch64", "-L", root, "-cpu", cpu]
        emulator += ["-E", f"LD_LIBRARY_PATH={python.parents[1]}/lib"]
        subprocess.run([*emulator, python, __file__, model, optimized, *files], check=True)
        return [dict(np.load(file)) for file in files]


def replace_with_outputs(model: str, optimized: str, files: list[str]) -> None:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.optimized_model_filepath = optimized
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    for file in files:
        np.savez(file, **dict(zip(names, session.run(names, dict(np.load(file))), strict=True)))


if __name__ == "__main__":
    replace_with_outputs(sys.argv[1], sys.argv[2], sys.argv[3:])
