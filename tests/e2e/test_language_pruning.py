"""`prune` on a language model, in shapes that its config.json can state."""

import json
import re
import shutil
import subprocess

import language_models as tiny
import numpy as np
import pytest
import tiny_tokenizers
from folders import Folder
from packing import divergence, widened_folder
from peers import needs, run_peer
from quantized import sqnr

HEADS = {"heads": 2, "key_heads": 1}
# Something of each kind that a case has.
CUTS = {
    "llama": HEADS,
    "llama-biases": {"heads": 2},
    "mistral": {"heads": 2, "key_heads": 2},
    "mixtral": HEADS | {"experts": 3},
    "qwen2": {},
    "qwen3": {"heads": 1},
    "qwen3_moe": HEADS | {"experts": 2},
    "gemma2": HEADS | {"layers": 2},
    "gemma3": HEADS | {"layers": 4},
    "phi3": {},
    "gpt2": {},
}
CUTS = {case: {"layers": 1, "feed_forward": 16} | sizes for case, sizes in CUTS.items()}
HELD_OUT = np.random.default_rng(1).integers(0, tiny.VOCABULARY, (4, 64))
WRITERS = r"\.(o_proj|down_proj|c_proj|w2)\."  # to the residual stream


def deeper(case, layers, **keys):
    """The config and weights of a case with more layers, each a new draw of its first."""
    shapes = {
        name.replace(".0.", f".{layer}.", 1): shape
        for name, shape in tiny.reference(case)["shapes"].items()
        for layer in range(layers)
        if not re.search(r"layers\.[1-9]", name)
    }
    return tiny.CASES[case] | {"num_hidden_layers": layers} | keys, tiny.seeded_weights(shapes)


def model_to_cut(case, config=None):
    """Its config and weights. Gemma gets a second period of windows, so that one can go."""
    config = config or tiny.CASES[case]
    if not case.startswith("gemma"):
        return config, tiny.weights_of(case)
    keys = {key: config[key] * 2 for key in ("num_hidden_layers", "layer_types") if key in config}
    return config | keys, deeper(case, keys["num_hidden_layers"])[1]


def masked_original(folder, case, pruned):
    """The case with zeros in all that the result lacks. Only its experts are really taken out."""
    (config, weights), result = model_to_cut(case), pruned.weights
    kept = {row["layer"]: (place, row) for place, row in enumerate(pruned.table("kept"))}
    experts = pruned.sizes.get("experts")
    masked = {}
    for name, values in weights.items():
        found = re.search(r"\.(\d+)\.(?:.*experts\.(\d+)\.)?", name)
        if not found:
            masked[name] = values
            continue
        place, row = kept.get(int(found[1]), (None, {"experts": list(range(experts or 0))}))
        if found[2]:
            if int(found[2]) not in row["experts"]:
                continue
            name = name.replace(f"ts.{found[2]}.", f"ts.{row['experts'].index(int(found[2]))}.")
        if name.endswith(".gate.weight"):
            values = values[row["experts"]]
        if re.search(WRITERS, name) and place is None:
            values = values * 0
        elif re.search(WRITERS + "weight", name):
            own = result[name.replace(f".{found[1]}.", f".{place}.", 1)]
            turn = (lambda matrix: matrix.T) if case != "gpt2" else (lambda matrix: matrix)
            stays = (turn(values)[:, None] == turn(own)).all(-1).any(-1)
            assert stays.sum() == len(turn(own))
            values = turn(turn(values) * stays[:, None])
        masked[name] = values
    counts = {key: experts for key in ("num_experts", "num_local_experts") if key in config}
    return tiny.write_folder(folder, case, keys=config | counts, weights=masked)


@pytest.fixture
def logits_of(wring, tmp_path):
    return lambda model, ids=HELD_OUT: tiny.predict(wring, tmp_path, model, ids)


@pytest.mark.parametrize("case", CUTS)
def test_a_cut_computes_what_the_masked_original_does(tmp_path, shrink, logits_of, case):
    source = tiny.write_folder(tmp_path / "source", case, "F32", *model_to_cut(case))
    pruned = shrink(source, {"sizes": CUTS[case], "repair": False}, samples=4)
    assert pruned.sizes.items() >= CUTS[case].items()
    masked = masked_original(tmp_path / "masked", case, pruned)
    assert sqnr(logits_of(masked), logits_of(pruned.path)) > 90


def test_with_no_data_the_models_own_text_beats_magnitude(tmp_path, shrink, logits_of):
    source = widened_folder(tmp_path / "source", "llama")
    options = {"sizes": {"feed_forward": 32}}
    results = (
        shrink(source, options | {"criterion": "auto"}, samples=0),
        shrink(source, options, samples=0),
    )
    measured, plain = (divergence(logits_of(source), logits_of(each.path)) for each in results)
    assert measured < plain


@pytest.mark.parametrize("case", ["mixtral", "gemma2", "gpt2"])
def test_repair_lowers_the_divergence(tmp_path, shrink, logits_of, case):
    source = widened_folder(tmp_path / "source", case)
    original = logits_of(source)
    options = {"sizes": {"feed_forward": 32}, "criterion": "l2"}
    plain = shrink(source, options, samples=0)
    repaired = shrink(source, options, samples=16)
    for row in repaired.table("repair"):
        assert row["substituted"] == (".experts." in row["layer"])
    losses = [divergence(original, logits_of(each.path)) for each in (plain, repaired)]
    assert losses[1] < losses[0]


def test_channels_that_others_repeat_go_first(tmp_path, shrink, logits_of):
    """Their weights are as large as any, so only a measurement finds them."""
    weights = tiny.weights_of("llama")
    for name, values in weights.items():
        if "gate_proj" in name or "up_proj" in name:
            values[1:32:2] = values[0:32:2]
    source = tiny.write_folder(tmp_path / "source", "llama", weights=weights)
    original = logits_of(source)
    measured, by_norm = (
        divergence(original, logits_of(shrink(source, {"ratio": 0.25} | keys, samples=32).path))
        for keys in ({}, {"criterion": "l2"})
    )
    assert measured < by_norm / 20


@pytest.mark.parametrize("idle", ["layers", "heads", "feed_forward", "experts"])
def test_a_budget_is_met_where_the_model_has_most_to_spare(tmp_path, shrink, logits_of, idle):
    case = "mixtral" if idle == "experts" else "llama"
    keys, weights = deeper(case, 3)
    spare = 0
    for name, values in weights.items():
        if idle == "layers" and ".layers.1." in name:
            spare += values.size
            values *= 1e-3 if re.search(WRITERS, name) else 1
        elif idle == "heads" and "o_proj" in name:
            spare += 3 * values[:, :32].size
            values[:, :32] *= 1e-3
        elif idle == "feed_forward" and "down_proj" in name:
            spare += 3 * values[:, ::4].size
            values[:, ::4] *= 1e-3
        elif idle == "experts" and name.endswith("gate.weight"):
            spare += 32 + 3 * 32 * 64
            values[1, 0] = -30  # of a value that is always large
        elif idle == "experts" and "embed_tokens" in name:
            values[:, 0] = 100
    source = tiny.write_folder(tmp_path / "source", case, keys=keys, weights=weights)
    whole = sum(values.size for values in weights.values())
    pruned = shrink(source, {"keep_params": (whole - spare + 1) / whole})
    assert sum(values.size for values in pruned.weights.values()) == whole - spare
    changed = {row["size"] for row in pruned.table("sizes") if row["kept"] < row["original"]}
    assert changed - {"key_heads"} == {idle}
    assert sqnr(logits_of(source), logits_of(pruned.path)) > 35


def test_windows_keep_their_order(tmp_path, shrink, logits_of):
    """Layers 1 and 2 go together. Layer 5 is idler still, but 4 cannot go with it."""
    types = ["sliding_attention", "full_attention"]
    keys, weights = deeper("gemma2", 6, layer_types=types * 3)
    for layer, gain in ((1, 1e-3), (2, 1e-3), (5, 0)):
        for norm in ("attention", "feedforward"):
            weights[f"model.layers.{layer}.post_{norm}_layernorm.weight"][:] = gain - 1
    source = tiny.write_folder(tmp_path / "source", "gemma2", keys=keys, weights=weights)
    pruned = shrink(source, {"sizes": {"layers": 4}})
    assert [row["layer"] for row in pruned.table("kept")] == [0, 3, 4, 5]
    assert pruned.config == keys | {"num_hidden_layers": 4, "layer_types": types * 2}
    assert sqnr(logits_of(source), logits_of(pruned.path)) > 35


def test_dense_layers_among_experts_narrow_in_step(tmp_path, shrink):
    case = "qwen3_moe-mixed"
    sizes = {"layers": 3, "experts": 3, "feed_forward": 16}
    pruned = shrink(tiny.write_folder(tmp_path / "source", case), {"sizes": sizes})
    changed = {"num_hidden_layers": 3, "num_experts": 3, "mlp_only_layers": []}
    changed |= {"moe_intermediate_size": 16, "intermediate_size": 32}
    assert pruned.config == tiny.CASES[case] | changed


@pytest.mark.parametrize("criterion", ["l2", "taylor"])
def test_other_criteria_meet_a_budget_by_width(tmp_path, shrink, criterion):
    weights = tiny.weights_of("gpt2")
    weights["transformer.h.1.mlp.c_fc.weight"][:, :32] *= 1e-3
    weights["transformer.h.1.mlp.c_fc.bias"][:32] = 0
    source = tiny.write_folder(tmp_path / "source", "gpt2", weights=weights)
    pruned = shrink(source, {"keep_macs": 0.88, "criterion": criterion, "repair": False})
    assert pruned.config == tiny.CASES["gpt2"] | {"n_inner": 96}
    name = "transformer.h.1.mlp.c_fc.weight"
    assert np.array_equal(pruned.weights[name], weights[name][:, 32:])


def test_a_budget_that_no_shape_meets_is_missed(tmp_path, shrink):
    pruned = shrink(tiny.write_folder(tmp_path / "source", "llama"), {"keep_params": 0.1}, status=3)
    assert "nearest to `keep_params: 0.1`" in pruned.report["steps"][0]["missed"]


def test_the_filled_in_recipe_gives_the_same_bytes_on_more_ranks(wring, tmp_path, shrink):
    source = widened_folder(tmp_path / "source", "qwen3_moe-mixed")
    one = shrink(source, {"keep_params": 0.8, "sizes": {"heads": 2}}, samples=16).path
    wring("run", one / "recipe.yaml", "--output", "two", ranks=2)
    for name in ("model.safetensors", "config.json"):
        assert (one / name).read_bytes() == (tmp_path / "two" / name).read_bytes()


def test_the_pruned_model_is_packed_or_written_as_onnx(tmp_path, shrink, logits_of):
    source = widened_folder(tmp_path / "source", "llama", 2)
    options = {"sizes": HEADS | {"layers": 1, "feed_forward": 96}}
    floats = logits_of(shrink(source, options).path)
    assert (
        sqnr(floats, logits_of(shrink(source, options, format="onnx", target="onnxruntime").path))
        > 90
    )
    packed = shrink(source, options, [{"quantize_weights": {}}], format="gguf").path
    assert 30 < sqnr(floats, logits_of(packed)) < 60
    assert "already quantized" in shrink(packed / "model.gguf", options, status=2)


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("llama", {"sizes": {"layers": 3}}, "`layers` is 3, but the model has 2"),
        ("llama", {"sizes": {"experts": 1}}, "the model has 0; remove that key"),
        ("llama", {"sizes": {"heads": 3}}, "choose from 4/2, 2/2, 2/1, 1/1"),
        ("llama-gelu", {"sizes": {"heads": 3}}, "choose from 4/1, 2/1, 1/1"),
        ("qwen2", {"sizes": {"heads": 2}}, "heads must fill its width"),
        ("gemma3", {"sizes": {"layers": 2}}, "keep at least 3 `layers`"),
        ("mixtral", {"sizes": {"experts": 1}}, "each token uses 2 experts"),
        ("llama", {"sizes": {"feed_forward": 8}, "ratio": 0.5}, "remove one of them"),
        ("llama", {"sizes": {"layers": 1}, "mode": "mask"}, "gives all layers the same shape"),
        ("llama", {"ratio": 0.01}, "would prune nothing"),
    ],
)
def test_impossible_sizes_are_refused(tmp_path, shrink, case, options, message):
    assert message in shrink(tiny.write_folder(tmp_path / "source", case), options, status=2)


def test_sizes_are_for_language_models(shrink, classifier):
    options = {"sizes": {"layers": 1}}
    message = shrink(classifier.folder / "model.onnx", options, samples=0, status=2)
    assert "`sizes` is for a language model" in message


@pytest.mark.skipif(not shutil.which("llama-debug"), reason="llama.cpp is not on the PATH")
@pytest.mark.parametrize("case", CUTS)
def test_llama_cpp_runs_the_pruned_model(wring, tmp_path, shrink, logits_of, case):
    source = tiny.write_folder(tmp_path / "source", case, "F32", *model_to_cut(case))
    (source / "tokenizer.json").write_text(json.dumps(tiny_tokenizers.plain_bytes()))
    pruned = shrink(source, {"sizes": CUTS[case]}, samples=0).path
    wring("convert", pruned, "model.gguf")
    ids = tiny.token_ids()[:1, :60]
    command = ["llama-debug", "-m", "model.gguf", "-p", bytes(ids[0].tolist()), "--save-logits"]
    subprocess.run([*command, "-t", "1"], cwd=tmp_path, check=True, capture_output=True)
    logits = np.fromfile(tmp_path / "data" / "llamacpp-model.bin", np.float32)
    assert sqnr(logits_of(pruned, ids)[0, -1], logits) > 40


@needs("transformers")
def test_transformers_loads_each_pruned_folder(tmp_path, shrink, logits_of):
    cuts = CUTS | {"qwen2-window": {"layers": 1}, "qwen3_moe-mixed": {"layers": 3, "experts": 2}}
    folders = []
    for case, sizes in cuts.items():
        for spelling, keys in enumerate([tiny.CASES[case], tiny.reference(case)["config"]]):
            source = tmp_path / f"{case}{spelling}"
            tiny.write_folder(source, case, "BF16", *model_to_cut(case, keys))
            folders.append(shrink(source, {"sizes": sizes}, samples=0).path)
    assert run_peer("run_transformers.py", tmp_path, HELD_OUT, folders) == ""
    for folder in folders:
        assert sqnr(np.load(folder / "logits.npy"), logits_of(folder)) > 70, Folder(folder).config
