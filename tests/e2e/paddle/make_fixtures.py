"""Saves the models in this folder with Paddle, and what Paddle computes with them.

Run it once with Paddle 2.6, which fills v2/, and once with Paddle 3, which fills v3/. Naming some
models remakes only those. A model's cases.npz holds BATCH/in/INPUT and, in the order of the model's
outputs, BATCH/out/CASE.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import operator_cases
import paddle
from operator_cases import IS_PIR, F, data, weight
from paddle import nn, static

FOLDER = Path(__file__).parent / ("v3" if IS_PIR else "v2")
EXECUTOR = static.Executor(paddle.CPUPlace())


def classifier():
    x = data("image", (None, 3, 8, 8))
    x = F.conv2d(x, weight(8, 3, 3, 3, name="stem.w"), weight(8, name="stem.b"), padding=1)
    x = F.batch_norm(x, weight(8), weight(8, low=0.5), weight(8, low=0.5), weight(8))
    x = F.conv2d(F.relu(x), weight(8, 1, 3, 3, name="depthwise.w"), stride=2, groups=8)
    x = F.relu6(F.conv2d(F.hardswish(x), weight(12, 8, 1, 1, name="pointwise.w")))
    x = paddle.flatten(F.adaptive_avg_pool2d(x, 1), 1)
    return {"scores": F.linear(x, weight(12, 10, name="head.w"), weight(10, name="head.b"))}


def labelled():
    scores = classifier()["scores"]
    label = data("label", (None, 1), "int64", high=10)
    loss = F.cross_entropy(scores, label)
    return {"scores": scores, "loss": loss, "top5": paddle.metric.accuracy(scores, label, k=5)}


class Recognizer(nn.Layer):
    """PP-OCR's text recognizers in outline: a convolution, SVTR's attention, and CRNN's LSTM."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3, (2, 1), 1), nn.BatchNorm2D(8), nn.Swish())
        self.norm, self.qkv = nn.LayerNorm(8), nn.Linear(8, 24)
        self.lstm, self.head = nn.LSTM(8, 4, direction="bidirectional"), nn.Linear(8, 5)

    def forward(self, image):
        x = F.avg_pool2d(self.stem(image), [2, 2]).flatten(2).transpose([0, 2, 1])
        qkv = self.qkv(self.norm(x)).reshape([0, -1, 3, 2, 4]).transpose([2, 0, 3, 1, 4])
        mixed = F.softmax((qkv[0] * 0.5).matmul(qkv[1].transpose([0, 1, 3, 2]))).matmul(qkv[2])
        x = x + mixed.transpose([0, 2, 1, 3]).reshape([0, -1, 8])
        return F.softmax(self.head(self.lstm(x)[0]), 2)


def draw(spec, batch, random):
    """Dynamic sizes, and the sign of the mean, differ between the two batches."""
    shape = [
        size or (2 + batch if axis == 0 else 4 + axis + 3 * batch)
        for axis, size in enumerate(spec.shape)
    ]
    if spec.dtype == "int64":
        return random.integers(0, spec.high, shape)
    return (random.standard_normal(shape) + 0.5 - batch).astype("float32")


def strip_stack_traces(path):
    """They hold paths of the machine that saved the model."""
    if IS_PIR:
        return
    from paddle.base.proto import framework_pb2

    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for block in program.blocks:
        for op in block.ops:
            for attribute in op.attrs:
                if attribute.name == "op_callstack":
                    del attribute.strings[:]
    path.write_bytes(program.SerializeToString())


def record(folder, specs, cases):
    """Runs the saved files, not the program that they came from."""
    random = np.random.default_rng(1)
    arrays = {}
    strip_stack_traces(folder / "inference.pdmodel")
    with static.scope_guard(static.Scope()):
        program, names, fetched = static.load_inference_model(str(folder / "inference"), EXECUTOR)
        for batch in range(2):
            feed = {name: draw(specs[name], batch, random) for name in names}
            outputs = EXECUTOR.run(program, feed=feed, fetch_list=fetched)
            arrays |= {f"{batch}/in/{name}": array for name, array in feed.items()}
            arrays |= {f"{batch}/out/{c}": a for c, a in zip(cases, outputs, strict=True)}
            # Paddle 3.3 gives only saturated codes for this pair, so its equivalent stands in.
            if "recorded_linear" in cases:
                arrays[f"{batch}/out/recorded_linear"] = arrays[f"{batch}/out/recorded"]
    np.savez_compressed(folder / "cases.npz", **arrays)


def save(name, build, separate=False):
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    main, startup = static.Program(), static.Program()
    operator_cases.reset()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        cases = build()
        EXECUTOR.run(startup)
        feeds = [spec.variable for spec in operator_cases.INPUTS.values()]
        outputs = list(cases.values())
        arguments = str(folder / "inference"), feeds, outputs, EXECUTOR
        static.save_inference_model(*arguments, program=main, clip_extra=False)
        if separate:
            static.save_inference_model(*arguments, program=main, separate_parameters=True)
    record(folder, operator_cases.INPUTS, cases)
    for file in folder.glob("inference.*") if separate else ():
        file.unlink()


def save_recognizer():
    """From a layer, as models are published. Paddle then leaves the LSTM's dropout state out."""
    folder, spec = (
        FOLDER / "recognizer",
        operator_cases.Input(None, (None, 3, 4, None), "float32", 0),
    )
    shutil.rmtree(folder, ignore_errors=True)
    paddle.disable_static()
    paddle.seed(0)
    model = Recognizer()
    model.eval()
    paddle.jit.save(
        model, str(folder / "inference"), [static.InputSpec([*spec.shape], name="image")]
    )
    (folder / "inference.pdiparams.info").unlink(missing_ok=True)
    paddle.enable_static()
    record(folder, {"image": spec}, ["scores"])


def save_older_layouts():
    """The labelled model as Paddle 1 saved it: with __params__, and with a file a variable."""
    source = FOLDER / "labelled"
    program, _, _ = static.load_inference_model(str(source / "inference"), EXECUTOR)
    for name, params in (("combined", "__params__"), ("separate", None)):
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        paddle.distributed.io.save_persistables(EXECUTOR, str(FOLDER / name), program, params)
        shutil.copy(source / "inference.pdmodel", FOLDER / name / "__model__")
        shutil.copy(source / "cases.npz", FOLDER / name)


def quantize(name, **options):
    from paddle.static.quantization import PostTrainingQuantization

    spec = operator_cases.Input(None, (None, 3, 8, 8), "float32", 0)
    random = np.random.default_rng(2)
    images = np.concatenate([draw(spec, batch % 2, random) for batch in range(4)])
    batches = paddle.io.DataLoader(
        list(zip(images)), [data("image", spec.shape)], return_list=False, batch_size=5
    )
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    names = {"model_filename": "inference.pdmodel", "params_filename": "inference.pdiparams"}
    quantizer = PostTrainingQuantization(
        EXECUTOR,
        str(FOLDER / "classifier"),
        data_loader=batches,
        algo="abs_max",
        **names,
        **options,
    )
    quantizer.quantize()
    quantizer.save_quantized_model(str(FOLDER / name), **names)
    record(FOLDER / name, {"image": spec}, ["scores"])


def main():
    paddle.enable_static()
    models = operator_cases.FAMILIES | {"classifier": classifier, "labelled": labelled}
    jobs = {name: lambda n=name, b=build: save(n, b) for name, build in models.items()}
    jobs["recognizer"] = save_recognizer
    if IS_PIR:
        jobs["separate"] = lambda: save("separate", classifier, separate=True)
    else:
        jobs["older_layouts"] = save_older_layouts
        for name, options in {
            "quantized": {"onnx_format": True},
            "quantized_4_bits": {"onnx_format": True, "weight_bits": 4, "activation_bits": 4},
            "quantized_older": {"onnx_format": False},
            "quantized_older_by_tensor": {
                "onnx_format": False,
                "weight_quantize_type": "abs_max",
                "activation_quantize_type": "moving_average_abs_max",
            },
        }.items():
            jobs[name] = lambda n=name, o=options: quantize(n, **o)
    for name in sys.argv[1:] or jobs:
        jobs[name]()


if __name__ == "__main__":
    main()
