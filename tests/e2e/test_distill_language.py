"""`distill` and `train` on a language model, packed or float."""

import json
import os

import gguf
import language_models as tiny
import numpy as np
import onnx
import pytest
import tiny_tokenizers
from packing import divergence, held_out_tokens, log_softmax, widened_folder
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught

COARSELY = {"quantize_weights": {"bits": 4, "rounding": "nearest"}}
DOWN = "blk.0.ffn_down.weight"
LENGTH = 32
TEXT = {"path": "corpus.txt", "sequence_length": LENGTH, "batch_size": 4}


@pytest.fixture
def tune(pack):
    """tune(folder, options, first=COARSELY, **recipe) is as `pack`, with a short `distill`."""

    def run(folder, options=None, first=COARSELY, **recipe):
        distill = {"iterations": 8, "own_text": False} | (options or {})
        steps = [*([first] if first else []), {"distill": distill}]
        return pack(folder, **{"steps": steps, "data": {"calibration": TEXT}} | recipe)

    return run


@pytest.fixture
def ids(tmp_path):
    return held_out_tokens(tmp_path, 64, LENGTH)


@pytest.fixture
def losses_of(wring, tmp_path, ids):
    """losses_of(teacher, *results) gives each one's mean KL on text that no step has read."""

    def measure(teacher, *results):
        wanted = tiny.predict(wring, tmp_path, teacher, ids)
        return [divergence(wanted, tiny.predict(wring, tmp_path, r.file, ids)) for r in results]

    return measure


@pytest.fixture
def narrow(tmp_path):
    return widened_folder(tmp_path / "narrow", "llama", 2)


def training_of(result):
    return result.report["steps"][-1]["training"]


def changed_tensors(before, after):
    old, new = before.tensors, after.tensors
    assert before.types == after.types
    assert before.file.stat().st_size == after.file.stat().st_size
    return {name for name in old if not np.array_equal(old[name].data, new[name].data)}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_gains_at_the_same_size(tmp_path, pack, tune, losses_of, family):
    folder = widened_folder(tmp_path / "tiny", family, 2)
    packed, tuned = pack(folder, steps=[COARSELY]), tune(folder, {"learning_rate": 0.005})
    trained = {
        name
        for name, tensor in packed.tensors.items()
        if tensor.tensor_type.name in ("IQ4_NL", "Q4_K") or len(tensor.shape) == 1
    }
    assert changed_tensors(packed, tuned) == trained
    before, after = losses_of(folder, packed, tuned)
    assert after < 0.95 * before


# The bytes of a block that hold its factors.
FACTORS = {"q4_1": range(4), "q2_k": range(80, 84), "q6_k": range(208, 210), "mxfp4": ()}


@pytest.mark.parametrize("name", FACTORS)
def test_only_the_factors_of_a_block_change(tmp_path, pack, tune, name):
    folder = widened_folder(tmp_path / "tiny", "llama-tied", 8)
    overrides = [{"match": "*", "type": name}]
    first = {"quantize_weights": {"rounding": "nearest", "overrides": overrides}}
    packed, tuned = (
        pack(folder, steps=[first]),
        tune(folder, {"iterations": 3, "learning_rate": 0.005}, first),
    )
    for tensor in (DOWN, "token_embd.weight"):
        before, after = packed.tensors[tensor], tuned.tensors[tensor]
        size = gguf.GGML_QUANT_SIZES[before.tensor_type][1]
        differs = (before.data != after.data).reshape(-1, size).any(0)
        assert list(np.flatnonzero(differs)) == list(FACTORS[name])
    curve = training_of(tuned)["curve"]
    assert curve[-1]["metric"] < curve[0]["metric"]


def test_it_needs_no_options_and_no_data(tmp_path, pack, losses_of):
    folder = widened_folder(tmp_path / "tiny", "llama-tied")
    steps = [{"quantize_weights": {"bits": 4}}, "distill"]
    packed, tuned = (pack(folder, steps=steps[:count], data={}) for count in (1, 2))
    assert "the model wrote" in tuned.stdout and training_of(tuned)["kept_iteration"] > 0
    before, after = losses_of(folder, packed, tuned)
    assert after < before


def test_a_run_that_harms_leaves_the_file_as_it_was(pack, tune, narrow):
    tuned = tune(narrow, {"learning_rate": 1})
    assert "kept the model as it started" in tuned.stdout
    assert tuned.file.read_bytes() == pack(narrow, steps=[COARSELY]).file.read_bytes()


def test_the_judged_loss_is_that_of_the_file_over_the_top_tokens(
    wring, tmp_path, tune, narrow, ids
):
    np.savez(tmp_path / "tune.npz", input_ids=ids)
    tuned = tune(narrow, data={"calibration": TEXT, "tune": "tune.npz"})
    p, q = (
        np.exp(log_softmax(tiny.predict(wring, tmp_path, m, ids))) for m in (narrow, tuned.file)
    )
    order = np.argsort(-p)
    p, q = (
        np.add.reduceat(np.take_along_axis(shares, order, -1), range(257), -1) for shares in (p, q)
    )
    training = training_of(tuned)
    kept = next(at for at in training["curve"] if at["iteration"] == training["kept_iteration"])
    assert training["kept_iteration"] > 0
    assert kept["metric"] == pytest.approx((p * np.log(p / q)).sum(-1).mean(), rel=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_recomputing_gives_the_gradients_of_the_whole_graph(wring, tmp_path, pack, ids, family):
    folder = widened_folder(tmp_path / "tiny", family, dtype="F32")
    wring("convert", folder, "plain.onnx")
    plain = onnx.load(tmp_path / "plain.onnx")
    # So that it is trained as any other graph is.
    next(node for node in plain.graph.node if node.name == "lm_head").name = "head"
    onnx.save(plain, tmp_path / "plain.onnx")
    np.savez(tmp_path / "train.npz", input_ids=ids)
    steps = [{"train": {"iterations": 2, "optimizer": "sgd", "learning_rate": 0.05}}]
    results = [
        pack(
            model, steps=steps, data={"train": "train.npz"}, format="onnx", target="onnxruntime"
        ).output
        / "model.onnx"
        for model in (folder, "plain.onnx")
    ]
    given, own, whole = (tiny.predict(wring, tmp_path, model, ids) for model in [folder, *results])
    assert np.abs(own - whole).max() < 1e-3 * np.abs(whole - given).max()


@pytest.mark.parametrize("losses", [[], ["soft_label", "l2"]], ids=["stored", "merged"])
def test_floats_learn_from_a_larger_model_and_keep_their_type(
    tmp_path, tune, narrow, losses_of, losses
):
    folder = widened_folder(tmp_path / "tiny", "gemma2")
    options = {"teacher": narrow, "losses": losses}
    given, taught = (tune(folder, options | {"learning_rate": r}, None) for r in (0, 0.003))
    assert changed_tensors(given, taught) == set(given.types) and taught.types[DOWN] == "BF16"
    before, after = losses_of(narrow, given, taught)
    assert after < 0.9 * before


def test_ranks_agree_on_given_and_own_text(wring, tmp_path, tune, narrow, ids):
    options = {"own_text": True, "iterations": 6}
    alone, three = (tune(narrow, options, ranks=ranks) for ranks in (None, 3))
    assert "the model wrote 640 tokens" in alone.stdout
    first, second = ([at["loss"] for at in training_of(r)["curve"][1:]] for r in (alone, three))
    assert first == pytest.approx(second, rel=1e-3)


def test_a_run_goes_on_from_a_checkpoint(wring, tmp_path, tune, narrow):
    recipe = {"output": "out", "checkpoint": AT_EVERY_CHANCE, "metrics": [KEEP_A_COPY]}
    tune(narrow, {"own_text": True, "iterations": 4}, threads=1, **recipe)
    whole = (tmp_path / "out/model.gguf").read_bytes()
    caught = Caught.after_run(tmp_path)
    caught.put_back(caught.last_before("step 3 of 4"), tmp_path / "out")
    assert "going on after step" in wring("run", "recipe.yaml").stderr
    assert (tmp_path / "out/model.gguf").read_bytes() == whole


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer keeps freed memory")
def test_memory_does_not_grow_with_depth(tmp_path, tune):
    def kilobytes(layers):
        folder = tmp_path / f"deep{layers}"
        weights = {}
        for name, values in tiny.weights_of("llama").items():
            if ".layers.1." not in name:
                weights |= {name.replace(".0.", f".{at}."): values for at in range(layers)}
        keys = tiny.CASES["llama"] | {"num_hidden_layers": layers}
        tiny.write_folder(folder, "llama", keys=keys, weights=weights)
        (folder / "tokenizer.json").write_text(json.dumps(tiny_tokenizers.plain_bytes()))
        # A command runs after the steps, as a child of wring.
        peak = {"command": ["sh", "-c", "awk '/VmHWM/ {print $2}' /proc/$PPID/status"]}
        text = {"path": "corpus.txt", "sequence_length": 512, "batch_size": 4}
        tuned = tune(
            folder, {"iterations": 1}, data={"calibration": text}, evaluate=peak, threads=1
        )
        return tuned.report["metric"]["compressed"]

    # Each block's shares of attention alone are 10 MB.
    deep, shallow = kilobytes(12), kilobytes(2)
    assert deep - shallow < 40_000


def test_mistakes_name_their_remedy(tmp_path, tune, narrow):
    teacher = widened_folder(tmp_path / "teacher", "llama")
    tokenizer = tiny_tokenizers.plain_bytes()
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["e"], vocabulary["t"] = vocabulary["t"], vocabulary["e"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    for options, recipe, message in [
        ({"teacher": teacher}, {}, "a teacher with the same tokenizer"),
        ({"initialize": "random"}, {}, "put this step before"),
        ({"own_text": 100, "losses": "l2"}, {}, "`own_text` serves only"),
        ({}, {"data": {}}, "add `train: PATH`"),
    ]:
        assert message in tune(narrow, options, status=2, **recipe)
