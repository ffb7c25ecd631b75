"""Hugging Face folders in compressed-tensors' form."""

import json

import language_models as tiny
import numpy as np
import pytest
from compressed_tensors_form import check_rules_of_vllm, float_weights, quantized_modules
from folders import Folder
from packing import divergence, held_out_tokens, widened_folder
from peers import needs, run_peer
from quantized import sqnr

# The least SQNR in dB of normal weights that are rounded to the nearest.
WEIGHTS = {
    "int4": 18,
    "int4_g32": 20.5,
    "int4_g128": 19,
    "uint4_g64": 20.5,
    "int8": 41,
    "int8_g64": 43,
    "fp8": 31,
    "fp8_tensor": 31,
    "fp8_block": 31,
    "nvfp4": 20.5,
    "mxfp4": 18.5,
}
# With the strategy and the `dynamic` of the activations that each gives.
ACTIVATIONS = {
    "int8": ({}, "token", True),
    "int8 static": ({"activations": "static"}, "tensor", False),
    "fp8": ({"type": "fp8"}, "token", True),
    "fp8 static": ({"type": "fp8_tensor", "activations": "static"}, "tensor", False),
    "fp8 block": ({"type": "fp8_block"}, "group", True),
    "nvfp4": ({"type": "nvfp4"}, "tensor_group", "local"),
    "mxfp4": ({"type": "mxfp4"}, "group", True),
}
# Those that transformers still reads whole when it stacks a block's experts.
STACKED = ["int4", "int4_g32", "int4_g128", "int8", "int8_g64", "fp8", "fp8_tensor"]
NEAREST = {"rounding": "nearest"}
GIVEN_TEXT = {"own_text": False}


@pytest.fixture
def serve(pack):
    """serve(folder, options, step="quantize_weights", then=[]) gives a Folder, or the message."""

    def run(folder, options, step="quantize_weights", then=(), **recipe):
        is_plain = options.get("rounding") == "nearest" and step == "quantize_weights"
        steps = [{step: options | ({} if is_plain else GIVEN_TEXT)}, *then]
        result = pack(folder, format="safetensors", steps=steps, **recipe)
        return result if isinstance(result, str) else Folder(result.output)

    return run


@pytest.fixture
def dense(tmp_path):
    return widened_folder(tmp_path / "dense", "llama", 4)


@pytest.fixture
def experts(tmp_path):
    return widened_folder(tmp_path / "experts", "qwen3_moe", 4)


@pytest.fixture
def ids(tmp_path):
    return held_out_tokens(tmp_path, 4, 64)


@pytest.fixture
def logits_of(wring, tmp_path, ids):
    return lambda model: tiny.predict(wring, tmp_path, model, ids)


@pytest.fixture
def loss_of(dense, logits_of):
    return lambda folder: divergence(logits_of(dense), logits_of(folder.path))


def as_floats(folder, path):
    config = {key: value for key, value in folder.config.items() if key != "quantization_config"}
    return tiny.write_folder(path, "llama", "F32", config, float_weights(folder))


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_type_decodes_by_the_formats_rules(serve, dense, experts, logits_of, tmp_path, name):
    for source in (dense, experts):
        folder = serve(source, {"type": name} | NEAREST)
        check_rules_of_vllm(folder)
        before, after = Folder(source).weights, float_weights(folder)
        modules = quantized_modules(folder)
        assert len(modules) == (14 if source == dense else 32)
        assert (
            min(sqnr(before[f"{m}.weight"], after[f"{m}.weight"]) for m in modules) > WEIGHTS[name]
        )
        assert sqnr(logits_of(as_floats(folder, tmp_path / "floats")), logits_of(folder.path)) > 80
        assert (folder.path / "tokenizer.json").exists()
        bits = folder.report["bits_per_weight"]["compressed"] * sum(w.size for w in before.values())
        assert bits / 8 == pytest.approx(sum(w.nbytes for w in folder.weights.values()), rel=0.02)


@pytest.mark.parametrize("name", ["int4_g32", "uint4_g32", "int4", "nvfp4", "fp8"])
def test_solving_beats_the_nearest(serve, dense, loss_of, name):
    solved = serve(dense, {"type": name})
    check_rules_of_vllm(solved)
    assert loss_of(solved) < 0.7 * loss_of(serve(dense, {"type": name} | NEAREST))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_rounded_as_the_config_says(serve, experts, logits_of, tmp_path, name):
    options, strategy, dynamic = ACTIVATIONS[name]
    folder = serve(experts, options, "quantize")
    check_rules_of_vllm(folder)
    (group,) = folder.config["quantization_config"]["config_groups"].values()
    inputs = group["input_activations"]
    assert (inputs["strategy"], inputs["dynamic"]) == (strategy, dynamic)
    assert any("input_" in key and "scale" in key for key in folder.weights) == (
        dynamic is not True
    )
    unrounded = logits_of(as_floats(folder, tmp_path / "floats"))
    assert (3 if "4" in name else 10) < sqnr(unrounded, logits_of(folder.path)) < 50


def test_the_cache_gets_scales(serve, dense, loss_of):
    folder = serve(dense, {"type": "int8", "kv_cache": "fp8"})
    scheme = folder.config["quantization_config"]["kv_cache_scheme"]
    assert (scheme["type"], scheme["num_bits"], scheme["strategy"]) == ("float", 8, "tensor")
    scales = [folder.weights[f"model.layers.{n}.self_attn.{x}_scale"] for n in (0, 1) for x in "kv"]
    assert all(1 < 448 * scale.item() < 100 for scale in scales)
    assert loss_of(serve(dense, {"type": "int8"})) < loss_of(folder) < 0.1


@needs("compressed_tensors")
@pytest.mark.parametrize("case", ["llama", "qwen3_moe"])
def test_transformers_gives_the_logits_that_wring_evaluated(serve, wring, ids, tmp_path, case):
    source = widened_folder(tmp_path / case, case, 4)
    folders = {name: serve(source, {"type": name}) for name in WEIGHTS}
    folders["budget"] = serve(source, {"average_bits": 8})
    folders |= {
        f"{name} A": serve(source, ACTIVATIONS[name][0], "quantize") for name in ACTIVATIONS
    }
    folders["cache A"] = serve(source, {"type": "int8", "kv_cache": "fp8"})

    short = ids.reshape(-1, 8)

    # A last bit can tip an activation to the next code, and so change the rest of its sequence.
    # In int8 by token that is usual, since a token's extreme is 127.5 steps: a tie. A fault would
    # spoil every sequence, so some share of them must be exact.
    def agreement(script, names, usual=0):
        run_peer(script, tmp_path, short, [folders[name].path for name in names])
        found = {}
        for name in names:
            path = folders[name].path
            pairs = np.load(path / "logits.npy"), tiny.predict(wring, tmp_path, path, short)
            tipped = 75 if name == "int8 A" else 25 if name.endswith(" A") else usual
            found[name] = np.percentile(list(map(sqnr, *pairs)), tipped)
        return found

    found = agreement("run_compressed.py", folders)
    assert not {name: each for name, each in found.items() if not each > 70}
    if case == "qwen3_moe":  # stacked integers become bfloat16, which can tip a router
        assert min(agreement("run_transformers.py", STACKED, 25).values()) > 45
    else:
        assert (
            min(agreement("run_transformers.py", [n for n in folders if "fp4" not in n]).values())
            > 70
        )


@pytest.mark.parametrize(
    ("step", "options"),
    [("quantize_weights", {"type": "nvfp4"}), ("quantize", {"activations": "static"})],
)
def test_the_bytes_are_the_same_on_any_ranks(serve, experts, step, options):
    alone, together = (serve(experts, options, step, ranks=n).path for n in (None, 3))
    assert (alone / "model.safetensors").read_bytes() == (
        together / "model.safetensors"
    ).read_bytes()


def test_a_budget_mixes_types_as_vllm_allows(serve, dense):
    least, most = (
        serve(dense, {"type": t} | NEAREST).report["size_bytes"]["compressed"]
        for t in ("int4_g128", "int8_g32")
    )
    folder = serve(dense, {"max_size": (least + most) // 2})
    check_rules_of_vllm(folder)
    assert least < folder.report["size_bytes"]["compressed"] <= (least + most) // 2
    assert len(folder.config["quantization_config"]["config_groups"]) > 1


@pytest.mark.parametrize("name", ["int4_g32", "nvfp4"])
def test_distilling_keeps_the_form(serve, dense, loss_of, tmp_path, name):
    text = {"path": tmp_path / "corpus.txt", "sequence_length": 64}
    options, data = {"type": name} | NEAREST, {"calibration": text, "train": text}
    before = serve(dense, options)
    after = serve(
        dense,
        options,
        then=[{"distill": {"iterations": 16, "learning_rate": 0.005} | GIVEN_TEXT}],
        data=data,
    )
    check_rules_of_vllm(after)
    assert after.config == before.config
    assert after.report["size_bytes"] == before.report["size_bytes"]
    assert loss_of(after) < 0.95 * loss_of(before)


@pytest.mark.parametrize("name", ["int8 static", "nvfp4"])
def test_a_folder_is_read_back_whole(serve, dense, wring, logits_of, tmp_path, name):
    folder = serve(dense, ACTIVATIONS[name][0] | {"kv_cache": "fp8"}, "quantize")
    wring("convert", folder.path, tmp_path / "again")
    again = Folder(tmp_path / "again")
    assert again.config == folder.config
    assert np.array_equal(logits_of(again.path), logits_of(folder.path))

    floats = logits_of(as_floats(folder, tmp_path / "floats"))
    for file in ("plain.onnx", "plain.gguf"):
        assert "rounds activations" in wring("convert", folder.path, file).stderr
        assert sqnr(floats, logits_of(tmp_path / file)) > 60


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        ("quantize_weights", {"type": "q4_0"}, "vllm has no packed type 'q4_0'"),
        ("quantize_weights", {"exclude": "*k_proj"}, "as one layer"),
        ("quantize", {"type": "int4_g32"}, "for weights alone, use `quantize_weights`"),
        ("quantize", {"type": "fp8_block", "activations": "static"}, "has no static form"),
        ("quantize", {"calibrator": "kl"}, "`type` and `activations` say how"),
    ],
)
def test_what_a_server_cannot_load_is_refused(serve, dense, step, options, message):
    assert message in serve(dense, options, step, status=2)


def test_a_folder_that_disagrees_with_its_config_is_refused(serve, dense, wring):
    folder = serve(dense, {"type": "int4_g32"} | NEAREST)
    config = folder.config
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 64
    (folder.path / "config.json").write_text(json.dumps(config))
    assert "`weight_scale` is [" in wring("inspect", folder.path, status=2).stderr


@pytest.mark.parametrize("form", ["gguf", "onnx"])
def test_types_that_the_result_lacks_are_quantized_again(serve, pack, dense, form):
    folder = serve(dense, {}, "quantize")
    again = pack(folder.path, {"bits": 4} | NEAREST, format=form).report
    assert all(layer["compressed"] for layer in again["steps"][0]["layers"])
    assert again["size_bytes"]["compressed"] < again["size_bytes"]["baseline"]
    assert any("int8 weights become float32" in warning for warning in again["warnings"])


def test_a_scheme_that_wring_cannot_write_leaves_no_trace(serve, dense, wring, tmp_path):
    folder = serve(dense, {}, "quantize")
    config, weights = folder.config, folder.weights
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["strategy"] = "tensor"
    weights |= {name: weights[name][0] for name in weights if name.endswith("weight_scale")}
    (folder.path / "config.json").write_text(json.dumps(config))
    tiny.write_safetensors(folder.path / "model.safetensors", weights)

    assert "cannot write the scheme" in wring("convert", folder.path, "floats").stderr
    assert "quantization_config" not in Folder(tmp_path / "floats").config
    again = serve(folder.path, {"bits": 4} | NEAREST).config["quantization_config"]
    assert again["config_groups"]["group_0"]["input_activations"] is None


def test_blocks_of_rows_do_not_lie_across_fused_layers(serve, tmp_path):
    folder = serve(
        widened_folder(tmp_path / "tied", "llama-tied", 4), {"type": "fp8_block"}, "quantize"
    )
    check_rules_of_vllm(folder)
    assert folder.weights["model.layers.0.self_attn.q_proj.weight_scale"].shape == (128, 1)
    assert folder.weights["model.layers.0.mlp.up_proj.weight_scale"].shape == (2, 1)


def test_smoothing_calibrates_an_earlier_cache_again(serve, dense):
    first = {"kv_cache": "fp8", "exclude": "*self_attn*"}
    results = [
        serve(dense, first, then=[{"quantize": GIVEN_TEXT | keys}])
        for keys in ({}, {"kv_cache": "fp8"})
    ]
    assert "an fp8 cache" in results[0].report["steps"][1]["summary"]
    assert len({(each.path / "model.safetensors").read_bytes() for each in results}) == 1
