"""Runs Paddle's PostTrainingQuantization, as a script for a Python that has Paddle 2.

paddle_quantizer.py MODEL_FOLDER ALGORITHM OUTPUT_FOLDER BATCH.npz... also writes seconds.txt: the
CPU time from loading the model to saving it, without the imports.
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.static.quantization import PostTrainingQuantization

FILES = {"model_filename": "inference.pdmodel", "params_filename": "inference.pdiparams"}


def loader(files: list[str]) -> Any:
    batches = [np.load(file)["x"] for file in files]
    samples = [[sample] for batch in batches for sample in batch]
    feed = paddle.static.data("x", [None, *batches[0].shape[1:]])
    return paddle.io.DataLoader(
        samples, [feed], paddle.CPUPlace(), return_list=False, batch_size=len(batches[0])
    )


def main() -> None:
    model, algorithm, output, *files = sys.argv[1:]
    paddle.enable_static()
    # avg fails on a scalar, such as a size that is sliced from a shape.
    paddle.set_flags({"FLAGS_set_to_1d": algorithm == "avg"})
    batches = loader(files)
    start = time.process_time()
    quantizer = PostTrainingQuantization(
        paddle.static.Executor(paddle.CPUPlace()),
        model,
        data_loader=batches,
        algo=algorithm,
        onnx_format=True,
        optimize_model=True,
        **FILES,
    )
    quantizer.quantize()
    quantizer.save_quantized_model(output, **FILES)
    (Path(output) / "seconds.txt").write_text(str(time.process_time() - start))


if __name__ == "__main__":
    main()
