"""Padding counts in nothing, with no key in the recipe, and whatever sizes coincide."""

import json

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from quantized import normal
from scipy.special import log_softmax


def mask_of(lengths, length):
    return (np.arange(length) < np.array(lengths)[:, None]).astype(np.int64)


def perplexity(logits, tokens, mask):
    likelihoods = np.take_along_axis(log_softmax(logits[:, :-1], -1), tokens[:, 1:, None], -1)
    return np.exp(-likelihoods[..., 0][(mask[:, :-1] & mask[:, 1:]) == 1].mean())


@pytest.fixture
def measure(tmp_path, wring, write_recipe):
    """measure(model, arrays, metric, **split) gives the model's score, and its output in ORT."""

    def run(model, arrays, metric, **split):
        np.savez(tmp_path / "data.npz", **arrays)
        data = {"eval": {"path": "data.npz", "batch_size": 3, **split}}
        recipe = {"model": model, "output": "out", "data": data, "evaluate": metric}
        wring("run", write_recipe(recipe), "--fresh")
        entry = json.loads((tmp_path / "out/report.json").read_text())["metrics"][0]
        session = onnxruntime.InferenceSession(model)
        inputs = {each.name: arrays[each.name] for each in session.get_inputs()}
        return entry["baseline"], session.run(None, inputs)[0]

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        "int64[B, T] input_ids, int64[B, T] attention_mask",
        "int64[B, T] attention_mask, int64[B, T] input_ids",
        "int64[B, T] input_ids",
    ],
)
def test_perplexity_leaves_padding_out_unless_told_not_to(measure, write_model, inputs):
    table = normal(6, 6)
    table[0, 0] = 20  # padding foretells padding
    model = write_model(
        f"g ({inputs}) => (float[B, T, 6] logits) {{ logits = Gather(table, input_ids) }}",
        {"table": table},
    )
    mask = mask_of([6, 2, 3, 4, 2], 6)
    tokens = np.random.default_rng(0).integers(1, 6, mask.shape) * mask
    arrays = {"input_ids": tokens, "attention_mask": mask}
    score, logits = measure(model, arrays, "perplexity")
    assert_allclose(score, perplexity(logits, tokens, mask), rtol=1e-5)
    score, _ = measure(model, arrays, "perplexity", mask=False)
    assert_allclose(score, perplexity(logits, tokens, np.ones_like(mask)), rtol=1e-5)


def test_a_mask_that_begins_with_the_cache(measure, write_model):
    model = write_model(
        """g (int64[B, T] input_ids, int64[B, L] attention_mask, float[B, P, 6] past_key)
                => (float[B, T, 6] logits) {
            new = Gather(table, input_ids)
            keys = Concat<axis = 1>(past_key, new)
            turned = Transpose<perm = [0, 2, 1]>(keys)
            scores = MatMul(new, turned)
            logits = MatMul(scores, keys)
        }""",
        {"table": (6, 6)},
    )
    mask = mask_of([4, 2, 3], 4)
    tokens = np.random.default_rng(0).integers(1, 6, mask.shape) * mask
    whole = np.concatenate([mask_of([1, 2, 4], 4)[:, ::-1], mask], 1)
    arrays = {"input_ids": tokens, "attention_mask": whole, "past_key": normal(3, 4, 6)}
    score, logits = measure(model, arrays, "perplexity")
    assert_allclose(score, perplexity(logits, tokens, mask), rtol=1e-5)


@pytest.mark.parametrize("has_second_mask", [False, True])
def test_a_decoders_labels_go_by_its_own_mask(measure, write_model, has_second_mask):
    second = ", int64[B, S] decoder_attention_mask" * has_second_mask
    model = write_model(
        f"""g (int64[B, T] input_ids, int64[B, T] attention_mask, int64[B, S] decoder_input_ids
                {second}) => (float[B, S, 6] logits) {{
            memory = Gather(table, input_ids)
            queries = Gather(table, decoder_input_ids)
            keys = Transpose<perm = [0, 2, 1]>(memory)
            scores = MatMul(queries, keys)
            logits = MatMul(scores, memory)
        }}""",
        {"table": (6, 6)},
    )
    source, target, labels = np.random.default_rng(0).integers(0, 6, (3, 7, 6))
    counted = mask_of([6, 5, 4, 3, 2, 6, 6] if has_second_mask else [6] * 7, 6)
    arrays = {"input_ids": source, "attention_mask": mask_of([1, 2, 3, 4, 5, 6, 1], 6)}
    arrays |= {"decoder_input_ids": target, "decoder_attention_mask": counted, "labels": labels}
    score, logits = measure(model, arrays, "top1")
    assert_allclose(score, (logits.argmax(-1) == labels)[counted == 1].mean())


@pytest.fixture
def speech(write_model):
    """speech(length, batch) gives a model of [batch, 16, length] and arrays(filler) for it.

    No real frame depends on padding, which the filler therefore changes alone.
    """

    def make(length, batch="B"):
        model = write_model(
            f"""g (float[{batch}, 16, {length}] x, int64[{batch}, {length}] attention_mask)
                    => (float[{batch}, {length // 2}, 8] y) {{
                [first] a = Conv(x, w1)
                b = Relu(a)
                [halve] c = Conv<strides = [2]>(b, w2)
                d = Relu(c)
                e = Transpose<perm = [2, 0, 1]>(d)
                s = Shape(e)
                f = Flatten<axis = 2>(e)
                [mix] h = Gemm(f, w3)
                i = Reshape(h, s)
                y = Transpose<perm = [1, 0, 2]>(i)
            }}""",
            {"w1": (16, 16, 1), "w2": (8, 16, 2), "w3": (8, 8)},
        )
        mask = mask_of(np.arange(30) % 13 + 2, length)
        x = normal(30, 16, length)
        return model, lambda filler: {
            "x": np.where(mask[:, None] == 1, x, np.float32(filler)),
            "attention_mask": mask,
        }

    return make


@pytest.mark.parametrize(("length", "batch"), [(16, "B"), (17, "B"), (16, 8)])
def test_a_length_equal_to_the_channels(tmp_path, wring, write_recipe, speech, length, batch):
    model, arrays = speech(length, batch)
    np.savez(tmp_path / "data.npz", **arrays(100))
    data = {"calibration": "data.npz", "eval": "data.npz", "mask": "attention_mask"}
    recipe = {"model": model, "output": "out", "data": data, "steps": [{"quantize": {}}]}
    wring("run", write_recipe(recipe | {"evaluate": "sqnr"}))

    inputs = {name: values[:24] for name, values in arrays(100).items()}
    parts = [{name: values[at : at + 8] for name, values in inputs.items()} for at in (0, 8, 16)]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    sessions = [
        onnxruntime.InferenceSession(p, options) for p in (model, tmp_path / "out/model.onnx")
    ]
    frames = inputs["attention_mask"][:, 1::2] == 1
    old, new = (np.concatenate([s.run(None, part)[0] for part in parts])[frames] for s in sessions)
    sqnr = 10 * np.log10(np.sum(old**2) / np.sum((new - old) ** 2))
    assert sqnr > 30
    entry = json.loads((tmp_path / "out/report.json").read_text())["metrics"][0]
    assert_allclose(entry["compressed"], sqnr, atol=1)


BRIEFLY = {"iterations": 3, "learning_rate": 0.0001}


@pytest.mark.parametrize(
    "steps",
    [
        [{"quantize": {}}],
        [{"quantize_weights": {"rounding": "gptq", "bits": 4}}],
        [{"prune": {"ratio": 0.25, "criterion": "taylor"}}],
        [{"quantize": {}}, {"distill": BRIEFLY | {"activation_ranges": "moving_average_abs_max"}}],
        [{"train": BRIEFLY | {"loss": "mse"}}],
    ],
    ids=lambda steps: next(iter(steps[-1])),
)
def test_what_the_padding_holds_changes_no_step(tmp_path, wring, write_recipe, speech, steps):
    model, arrays = speech(16)

    def written(filler, ranks=None, **keys):
        np.savez(tmp_path / "data.npz", **arrays(filler), labels=normal(30, 8, 8))
        split = {"path": "data.npz", "batch_size": 8}
        data = {"calibration": split, "train": split, **keys}
        recipe = {"model": model, "output": "out", "threads": 1, "data": data, "steps": steps}
        assert wring(
            "run", write_recipe(recipe), "--fresh", status=None, ranks=ranks
        ).returncode in (0, 3)
        return (tmp_path / "out/model.onnx").read_bytes()

    trains = not {"train", "distill"}.isdisjoint(steps[-1])  # and so depends on the ranks
    assert written(0, ranks=None if trains else 2) == written(5) != written(5, mask=False)


def test_a_mask_whose_name_does_not_say_which_way_it_points(
    tmp_path, wring, write_recipe, write_model
):
    write_model("g (float[B, T] x, bool[B, T] padding_mask) => (float[B, T] y) { y = Neg(x) }")
    np.savez(tmp_path / "data.npz", x=normal(2, 3), padding_mask=mask_of([3, 1], 3) == 1)
    recipe = write_recipe({"model": "model.onnx", "data": {"eval": "data.npz"}})
    assert "write `mask: padding_mask` if it is zero" in wring("check", recipe, status=2).stderr
    wring("check", recipe, "--set", "data.mask=padding_mask")
    wring("check", recipe, "--set", "data.mask=false")
