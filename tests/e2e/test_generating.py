"""ONNX decoders with a cache, as onnxruntime-genai runs them."""

import json
import shutil
from collections import Counter

import language_models as tiny
import numpy as np
import onnx
import onnxruntime
import pytest
from packing import divergence, held_out_tokens, widened_folder
from peers import needs, run_peer
from quantized import sqnr

CASES = [*tiny.FAMILIES, "llama-tied", "llama-biases", "mistral-window", "rope-yarn"]
NEAREST = {"bits": 4, "rounding": "nearest"}
SOLVED = {"bits": 4, "own_text": False}


@pytest.fixture
def ids(tmp_path):
    return held_out_tokens(tmp_path, 1, 64)


@pytest.fixture
def logits_of(wring, tmp_path, ids):
    return lambda model: tiny.predict(wring, tmp_path, model, ids)


@pytest.fixture
def tied(tmp_path):
    return widened_folder(tmp_path / "tied", "llama-tied", 4)


@pytest.fixture
def decoder(pack):
    """decoder(model, options, **recipe) gives the written file, or the message."""

    def run(model, options=None, **recipe):
        result = pack(model, options, format="onnx", **recipe)
        return result if isinstance(result, str) else result.output / "model.onnx"

    return run


@pytest.fixture
def float_decoder(decoder):
    """A step that removes nothing leaves the weights as they are."""
    return lambda model: decoder(
        model, steps=[{"prune": {"sizes": {"layers": 2}, "criterion": "l2"}}]
    )


def operators(path):
    return Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


def with_exact_inputs(path):
    """MatMulNBits rounds its input to 8 bits at the level of accuracy that wring sets."""
    model = onnx.load(path)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1
    return model.SerializeToString()


def run_in_pieces(model, ids, ends, width=None):
    """The logits of calls that end at these tokens, each given the cache of the last."""
    session = onnxruntime.InferenceSession(model)
    inputs = {each.name: each.shape for each in session.get_inputs()}
    cache = {
        name: np.zeros((1, shape[1], 0, width or shape[3]), np.float32)
        for name, shape in inputs.items()
        if name.startswith("past")
    }
    logits = []
    for start, end in zip([0, *ends], ends, strict=False):
        given = {"input_ids": ids[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        given["position_ids"] = np.arange(start, end)[None]
        names = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
        first, *rest = session.run(names, {n: given[n] for n in given if n in inputs} | cache)
        logits.append(first)
        cache = dict(zip(cache, rest, strict=True))
    return np.concatenate(logits, 1)


@pytest.mark.parametrize("case", CASES)
def test_onnx_runtime_continues_from_the_cache(decoder, logits_of, ids, tmp_path, case):
    source = widened_folder(tmp_path / case, case, 2)
    file = decoder(source, {"bits": 8, "rounding": "nearest"})
    logits = run_in_pieces(with_exact_inputs(file), ids, [50, *range(51, 65)])
    assert sqnr(logits, logits_of(file)) > 70
    assert sqnr(logits_of(source), logits) > 12
    assert operators(file)["GroupQueryAttention"] == (3 if case == "gemma3" else 2)


def test_the_report_counts_the_rounding_of_inputs(decoder, tied, logits_of, ids, tmp_path):
    np.savez(tmp_path / "eval.npz", input_ids=ids)
    file = decoder(tied, {"bits": 8, "rounding": "nearest"}, data={"eval": "eval.npz"})
    report = json.loads(file.with_name("report.json").read_text())
    original = logits_of(tied)
    measured = divergence(original, run_in_pieces(file, ids, [64]))
    assert measured > 1.2 * divergence(original, logits_of(file))
    assert report["metric"]["compressed"] == pytest.approx(measured, rel=0.1)
    runtime = report["runtime"]
    assert runtime["latency_ms"]["baseline"] is None and runtime["latency_ms"]["compressed"] > 0
    assert sum(layer["integer"] for layer in runtime["layers"]) == operators(file)["MatMulNBits"]


def test_a_tied_table_is_stored_once_and_every_product_is_fused(decoder, tied, logits_of, ids):
    file = decoder(tied, SOLVED)
    counts = operators(file)
    assert (counts["MatMulNBits"], counts["GatherBlockQuantized"], counts["MatMul"]) == (11, 1, 0)
    assert file.stat().st_size < 0.31 * (tied / "model.safetensors").stat().st_size
    original = logits_of(tied)
    loss = divergence(original, run_in_pieces(file, ids, [64]))
    assert loss < 0.7 * divergence(original, run_in_pieces(decoder(tied, NEAREST), ids, [64]))

    config = json.loads(file.with_name("genai_config.json").read_text())["model"]
    assert config["decoder"]["filename"] == "model.onnx"
    assert (config["eos_token_id"], config["context_length"]) == (257, 512)
    assert file.with_name("tokenizer.json").read_bytes() == (tied / "tokenizer.json").read_bytes()


def test_a_fused_decoder_is_quantized_from_text_and_stays_fused(
    decoder, float_decoder, logits_of, ids, tmp_path
):
    source = widened_folder(tmp_path / "source", "qwen3", 4, num_hidden_layers=2)
    floats = float_decoder(source)
    assert sqnr(logits_of(source), run_in_pieces(floats, ids, [60, 61, 64])) > 70
    losses = []
    for options in ({"rounding": "nearest"}, {}):
        file = decoder(floats, {"type": "int4_g32"} | options, output_files="small.onnx").with_name(
            "small.onnx"
        )
        assert operators(file)["GroupQueryAttention"] == 2
        assert "small.onnx" in file.with_name("genai_config.json").read_text()
        losses.append(divergence(logits_of(source), run_in_pieces(file, ids, [64])))
    assert losses[1] < 0.7 * losses[0]


@pytest.mark.parametrize("target", ["onnxruntime-genai", "onnxruntime", "openvino"])
def test_a_budget_is_met_in_onnx(decoder, tied, target):
    budget = 240_000
    file = decoder(tied, {"max_size": budget, "own_text": False}, target=target)
    assert 0.97 * budget < file.stat().st_size <= budget
    onnxruntime.InferenceSession(file)
    assert "in the smallest types" in decoder(tied, {"max_size": 50_000}, target=target, status=2)


def test_a_budget_serves_an_exported_model(decoder, tied, wring, logits_of, tmp_path):
    wring("convert", tied, "exported.onnx")
    shutil.copy(tied / "tokenizer.json", tmp_path)
    files = [decoder(tmp_path / "exported.onnx", {"max_size": size}) for size in (230_000, 320_000)]
    assert files[0].stat().st_size <= 230_000 < files[1].stat().st_size <= 320_000
    small, large = (divergence(logits_of(tied), logits_of(file)) for file in files)
    assert large < small / 2


def test_a_table_that_an_earlier_step_rounded_stays_so(pack, tmp_path):
    steps = [
        {"quantize_embeddings": {"bits": 4}},
        {"quantize_weights": {"type": "int4_g32", "rounding": "nearest"}},
    ]
    source = widened_folder(tmp_path / "source", "llama", 2)
    details = pack(source, steps=steps, format="onnx", target="onnxruntime").details
    assert details["model.embed_tokens"] == "an earlier step quantized it"


def test_text_keeps_to_the_context_of_the_decoder(decoder, tmp_path):
    scaling = tiny.LONG | {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    source = widened_folder(
        tmp_path / "source", "phi3", 2, rope_scaling=scaling, **{tiny.TRAINED: 64}
    )
    text = {"path": tmp_path / "corpus.txt"}
    decoder(source, NEAREST, data={"eval": text})
    assert "takes up to 64" in decoder(
        source, NEAREST, data={"eval": text | {"sequence_length": 128}}, status=2
    )


def test_heads_that_the_operator_cannot_take_are_refused(decoder, tmp_path):
    source = widened_folder(tmp_path / "source", "mistral")
    assert "set `target: onnxruntime`" in decoder(source, NEAREST, status=2)


@needs("onnxruntime_genai")
def test_genai_generates_what_wring_evaluated(decoder, wring, ids, tmp_path):
    files = [decoder(widened_folder(tmp_path / case, case, 2), NEAREST) for case in CASES]
    run_peer("run_genai.py", tmp_path, ids[:, :16], [file.parent for file in files])
    for case, file in zip(CASES, files, strict=True):
        tokens = np.load(file.with_name("tokens.npy")).astype(np.int64)
        logits = tiny.predict(wring, tmp_path, file, tokens[None])[0, 15:-1]
        shortfalls = logits.max(-1) - logits[np.arange(len(logits)), tokens[16:]]
        assert len(tokens) > 16 and shortfalls.max() < 0.2 * logits.std(), case


@needs("onnxruntime_genai")
def test_the_builders_files_are_read(decoder, logits_of, ids, tmp_path):
    source = widened_folder(
        tmp_path / "source", "llama-tied", 4, architectures=["LlamaForCausalLM"]
    )
    run_peer("run_builder.py", tmp_path, ids, [source])
    for precision in ("fp32", "int4"):
        file = source / precision / "model.onnx"
        assert sqnr(run_in_pieces(with_exact_inputs(file), ids, [64], 32), logits_of(file)) > 70
    own = decoder(source / "fp32" / "model.onnx", {"type": "int4_g32"})
    run_peer("run_genai.py", tmp_path, ids[:, :16], [own.parent])
    original = logits_of(source)
    assert divergence(original, logits_of(own)) < divergence(original, logits_of(file))
