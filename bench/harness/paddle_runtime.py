"""Runs models in Paddle Inference.

Paddle has an environment of its own, whose Python runs this file as a script.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]


def paddle_python(release: int) -> str:
    """The Python that has Paddle 2 or 3; see bench/README.md."""
    default = Path(__file__).resolve().parents[2] / f".env-paddle{release}/bin/python"
    python = os.environ.get(f"PADDLE{release}_PYTHON", str(default))
    if not Path(python).exists():
        sys.exit(f"no {python}: install Paddle {release} as bench/README.md says")
    return python


def run_in_paddle(
    program: Path, batches: list[Arrays], release: int = 2, mode: str = "plain"
) -> list[Arrays]:
    """Each batch's outputs, in the model's order.

    The `plain` mode runs the program as it is written, `optimized` after Paddle's default passes,
    and `int8` with oneDNN's integer kernels.
    """
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch) / f"{index}.npz" for index in range(len(batches))]
        for file, batch in zip(files, batches, strict=True):
            np.savez(file, **batch)
        subprocess.run([paddle_python(release), __file__, mode, program, *files], check=True)
        return [dict(np.load(file)) for file in files]


def replace_with_outputs(mode: str, program: Path, files: list[str]) -> None:
    from paddle import inference

    config = inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.disable_glog_info()
    if mode == "int8":
        config.enable_mkldnn()
        config.enable_mkldnn_int8()
    else:
        config.disable_mkldnn()
    config.switch_ir_optim(mode != "plain")
    config.set_cpu_math_library_num_threads(1)
    predictor = inference.create_predictor(config)
    for file in files:
        for name, array in np.load(file).items():
            predictor.get_input_handle(name).copy_from_cpu(array)
        predictor.run()
        names = predictor.get_output_names()
        np.savez(file, **{name: predictor.get_output_handle(name).copy_to_cpu() for name in names})


if __name__ == "__main__":
    replace_with_outputs(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
