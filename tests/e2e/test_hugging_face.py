"""Hugging Face folders compute what transformers does, or are refused with the remedy."""

import json
import os
import shutil

import language_models as tiny
import numpy as np
import onnx
import onnxruntime
import pytest
import yaml
from checkout import SANITIZER
from language_models import CASES, FAMILIES, kept_logits, reference, weights_of, write_folder
from quantized import run_model, sqnr

LEAST_DB = 70
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "tiny"


@pytest.fixture
def agreement(wring, tmp_path):
    """agreement(model, case): decibels between wring's logits and those of transformers."""

    def measure(model, case, **options):
        logits = tiny.predict(wring, tmp_path, model, **options)
        return sqnr(reference(case)["logits"], kept_logits(logits))

    return measure


@pytest.mark.parametrize("case", CASES)
def test_both_spellings_of_a_config_give_the_logits_of_transformers(agreement, folder, case):
    assert agreement(write_folder(folder, case), case) > LEAST_DB
    newer = reference(case)["config"]
    assert "rope_scaling" not in newer
    assert agreement(write_folder(folder, case, "BF16", newer), case) > LEAST_DB


def test_every_scaling_changes_the_reference():
    for case in CASES:
        if case.startswith("rope-") and case != "rope-dynamic-short":
            assert sqnr(reference("llama")["logits"], reference(case)["logits"]) < 20


@pytest.mark.parametrize("dtype", ["F64", "F16"])
def test_shards_of_other_types(agreement, folder, dtype):
    assert agreement(write_folder(folder, "mixtral", dtype, shards=3), "mixtral") > LEAST_DB


@pytest.mark.parametrize("dtype", [name for name in tiny.TYPES if name.startswith("F8")])
def test_every_finite_eight_bit_float_has_its_value(wring, tmp_path, folder, dtype):
    codes = np.arange(256, dtype=np.uint8).view(tiny.TYPES[dtype]).astype(np.float32)
    table = np.resize(codes, (tiny.VOCABULARY, 32))
    write_folder(folder, "llama", dtype, weights=weights_of("llama") | {TABLE: table})
    wring("convert", folder, "model.onnx")
    constants = onnx.load(tmp_path / "model.onnx").graph.initializer
    (stored,) = (onnx.numpy_helper.to_array(each) for each in constants if each.name == TABLE)
    np.testing.assert_array_equal(stored.astype(np.float32), table)


def without_wrapper(weights):
    buffers = {"h.0.attn.bias": np.ones((1, 1, 4, 4)), "h.0.attn.masked_bias": np.array(-1e4)}
    return {name.removeprefix("transformer."): w for name, w in weights.items()} | buffers


def with_stacked_experts(weights):
    result = {
        n.replace("block_sparse_moe", "mlp"): w for n, w in weights.items() if "experts" not in n
    }
    for layer in range(2):
        old = f"model.layers.{layer}.block_sparse_moe.experts"
        w1, w2, w3 = (
            np.stack([weights[f"{old}.{expert}.w{part}.weight"] for expert in range(4)])
            for part in (1, 2, 3)
        )
        result[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = np.concatenate([w1, w3], 1)
        result[f"model.layers.{layer}.mlp.experts.down_proj"] = w2
    return result


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("gpt2", without_wrapper),
        ("mixtral", with_stacked_experts),
        ("llama-tied", lambda w: w | {"lm_head.weight": w[TABLE]}),
        ("llama-tied", lambda w: {"lm_head.weight": w.pop(TABLE)} | w),
        ("llama", lambda w: w | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}),
    ],
)
def test_other_ways_to_save_the_same_weights(agreement, folder, case, change):
    assert agreement(write_folder(folder, case, weights=change(weights_of(case))), case) > LEAST_DB


def test_a_head_that_differs_from_its_table_is_not_tied(agreement, folder):
    write_folder(folder, "llama", keys=CASES["llama"] | {"tie_word_embeddings": True})
    assert agreement(folder, "llama") > LEAST_DB


def test_tensors_that_are_not_aligned(agreement, folder):
    write_folder(folder, "llama")
    tiny.write_safetensors(folder / "model.safetensors", weights_of("llama"), misalignment=1)
    assert agreement(folder, "llama") > LEAST_DB


def test_the_text_part_of_gemma_with_images(wring, agreement, folder):
    weights = {f"language_model.{name}": w for name, w in weights_of("gemma3").items()}
    weights["vision_tower.vision_model.post_layernorm.bias"] = np.ones(4)
    keys = {"model_type": "gemma3", "text_config": CASES["gemma3"], "vision_config": {}}
    write_folder(folder, "gemma3", keys=keys, weights=weights)
    assert agreement(folder, "gemma3") > LEAST_DB
    assert "reads images is left out" in wring("inspect", folder).stderr


@pytest.mark.parametrize("length", [1, 2, 128, 129])
def test_logits_do_not_depend_on_later_tokens(wring, tmp_path, folder, length):
    write_folder(folder, "qwen3_moe-mixed")
    whole = tiny.predict(wring, tmp_path, folder)
    start = tiny.predict(wring, tmp_path, folder, tiny.token_ids()[:1, :length])
    assert sqnr(whole[:1, :length], start) > 100


@pytest.mark.skipif(bool(SANITIZER), reason="a sanitizer holds memory of its own")
def test_attention_takes_no_square_of_the_length(start_wring, tmp_path, folder):
    length = 8192  # the four heads' scores would take 1 GiB
    write_folder(folder, "qwen2-window")
    np.savez(tmp_path / "ids.npz", input_ids=np.zeros((1, length), np.int64))
    process = start_wring("predict", folder, "ids.npz", "out.npz", "--device", "cpu")
    _, ending, usage = os.wait4(process.pid, 0)
    assert ending == 0 and usage.ru_maxrss < 400 * 1024


def test_an_expert_runs_only_for_its_own_tokens(wring, folder):
    def multiply_adds(used):
        write_folder(folder, "mixtral", keys=CASES["mixtral"] | {"num_experts_per_tok": used})
        return int(wring("inspect", folder).stdout.split("multiply-adds")[1].split()[0])

    assert multiply_adds(3) - multiply_adds(2) == 2 * 3 * 32 * 64


def test_inspect_takes_the_folder_or_one_of_its_files(wring, folder):
    write_folder(folder, "llama", "BF16")
    text = wring("inspect", folder).stdout
    assert "[batch, sequence, 288]" in text and "model.layers.1.mlp.gate_proj" in text
    for name in ["config.json", "model.safetensors"]:
        assert wring("inspect", folder / name).stdout == text


def test_an_export_beside_the_weights_is_the_folders_model(wring, folder):
    wring("convert", write_folder(folder, "llama"), folder / "model.onnx")
    assert "model.onnx" in wring("inspect", folder).stdout


def put_in_cache(cache, name, case):
    """Lays a model out as huggingface_hub does, and gives its snapshot."""
    repository = cache / f"models--{name.replace('/', '--')}"
    files = write_folder(repository / "blobs", case, shards=2)
    (repository / "snapshots" / "older").mkdir(parents=True)
    (snapshot := repository / "snapshots" / "c0ffee").mkdir()
    for number, file in enumerate(sorted(files.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{file.rename(files / str(number)).name}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c0ffee")
    return snapshot


def test_a_name_in_the_cache(wring, agreement, write_recipe, tmp_path, monkeypatch):
    for variable in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    snapshot = put_in_cache(tmp_path / "home" / "hub", "some/Tiny-0.1B", "llama")
    for name in [snapshot, "some/Tiny-0.1B", "Tiny-0.1B"]:
        assert agreement(name, "llama") > LEAST_DB
    wring("run", write_recipe({"model": "Tiny-0.1B", "output": "out"}))
    assert yaml.safe_load((tmp_path / "out" / "recipe.yaml").read_text())["model"] == str(snapshot)

    assert "hf download" in wring("inspect", "other/Tiny-0.1B", status=2).stderr
    wring("inspect", tmp_path / "some" / "Tiny-0.1B", status=2)
    put_in_cache(tmp_path / "home" / "hub", "other/Tiny-0.1B", "qwen2")
    assert "other/Tiny-0.1B, some/Tiny-0.1B" in wring("inspect", "Tiny-0.1B", status=2).stderr
    assert agreement(write_folder(tmp_path / "Tiny-0.1B", "gpt2").name, "gpt2") > LEAST_DB


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"model_type": "bert"}, "only these language models: gemma2"),
        ({"hidden_act": "mish"}, '`hidden_act` is "mish"'),
        ({"rope_scaling": {"type": "mrope"}}, '`rope_scaling.type` is "mrope"'),
        ({"rope_parameters": tiny.YARN | {"spin": 2}}, "`rope_parameters.spin` is 2"),
        ({"rope_scaling": {"type": "linear"}}, "`rope_scaling.factor` is missing"),
        ({"partial_rotary_factor": 0.5}, "turns whole heads"),
        ({"rope_interleaved": True}, "`rope_interleaved` is true"),
        ({"is_causal": False}, "`is_causal` is false"),
        ({"quantization_config": {"quant_method": "gptq"}}, "before it was quantized"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Other"}}, "own code"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "`per_layer_config`"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "`layer_types`"),
        ({"hidden_size": "32"}, "whole number"),
        ({"num_hidden_layers": 10**12}, "from 1 to 1024"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"head_dim": 15}, "in pairs"),
        ({"intermediate_size": 48}, "[64, 32], but config.json makes it [48, 32]"),
        ({"num_hidden_layers": 1}, "no place for model.layers.1.input_layernorm.weight"),
        ({"mlp_bias": True}, "'model.layers.0.mlp.gate_proj.bias': it is missing"),
    ],
)
def test_a_config_that_would_not_be_honoured(wring, folder, keys, expected):
    write_folder(folder, "llama", keys=CASES["llama"] | keys)
    assert expected in wring("inspect", folder, status=2).stderr


SHARD = "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({SHARD: None}, f"{SHARD}: this shard is missing"),
        ({SHARD: POINTER}, "git lfs pull"),
        ({SHARD: lambda whole: whole[:-1]}, "cut short"),
        ({SHARD: b"<html>Not found</html>"}, "not a safetensors file"),
        ({INDEX: None, "pytorch_model.bin": b"PK"}, "save_pretrained"),
        ({INDEX: None}, "download the model's weights"),
        ({INDEX: b'{"weight_map": {"a": "../other.safetensors"}}'}, "of the same folder"),
        ({"config.json": None}, "has no config.json"),
        ({"config.json": lambda whole: whole[:-1] + b",}"}, "line 1"),
        ({"config.json": b'{"a":' * 100_000}, "64 levels"),
        ({"adapter_config.json": b"{}"}, "merge_and_unload"),
    ],
)
def test_a_folder_that_is_not_whole(wring, write_recipe, folder, files, expected):
    write_folder(folder, "llama", shards=2)
    for name, content in files.items():
        path = folder / name
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content(path.read_bytes()) if callable(content) else content)
    assert expected in wring("inspect", folder, status=2).stderr
    assert expected in wring("check", write_recipe({"model": folder}), status=2).stderr


def test_weights_that_cannot_be_read_alone(wring, folder):
    write_folder(folder, "llama", "I8")
    assert "before it was quantized" in wring("inspect", folder, status=2).stderr
    alone = shutil.copy(folder / "model.safetensors", folder / "other.safetensors")
    assert "give the model's folder" in wring("inspect", alone, status=2).stderr


@pytest.mark.parametrize("case", [*FAMILIES, "rope-dynamic", "phi3-long"])
def test_onnx_runtime_runs_a_converted_folder(wring, tmp_path, folder, case):
    wring("convert", write_folder(folder, case, "BF16"), "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx", full_check=True)
    (logits,) = run_model(tmp_path / "model.onnx", {"input_ids": tiny.token_ids()})
    assert sqnr(reference(case)["logits"], kept_logits(logits)) > LEAST_DB
    # With one token, some experts get none.
    (first,) = run_model(tmp_path / "model.onnx", {"input_ids": tiny.token_ids()[:1, :1]})
    assert case in ("rope-dynamic", "phi3-long") or sqnr(logits[:1, :1], first) > LEAST_DB


@pytest.fixture
def compress(wring, write_recipe, tmp_path, folder):
    """compress(case, steps) gives the report, which ONNX Runtime has confirmed."""
    ids = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (8, 24))
    np.savez(tmp_path / "tokens.npz", input_ids=ids)
    split = {"path": "tokens.npz", "batch_size": 2}

    def run(case, steps, output="out", tolerance_db=0.5, **options):
        recipe = {
            "model": write_folder(folder, case, "BF16"),
            "format": "onnx",
            "target": "onnxruntime",
            "output": output,
            "threads": 1,
            "data": {"calibration": split, "eval": split},
            "steps": steps,
            "default_gate": False,
        }
        wring("run", write_recipe(recipe), **options)
        report = json.loads((tmp_path / output / "report.json").read_text())
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        if "quantize" in steps[0]:
            settings.add_session_config_entry("session.x64quantprecision", "1")
        session = onnxruntime.InferenceSession(tmp_path / output / "model.onnx", settings)
        (logits,) = session.run(None, {"input_ids": ids})
        measured = sqnr(tiny.predict(wring, tmp_path, folder, ids), logits)
        assert measured == pytest.approx(report["sqnr_db"], abs=tolerance_db)
        return report

    return run


@pytest.mark.parametrize("case", FAMILIES)
def test_quantized_weights_run_in_onnx_runtime(compress, case):
    report = compress(case, [{"quantize_weights": {"bits": 8}}])
    done = {layer["name"] for layer in report["steps"][0]["layers"] if layer["compressed"]}
    shapes = reference(case)["shapes"]
    matrices = {name.removesuffix(".weight") for name in shapes if len(shapes[name]) == 2}
    matrices -= {name for name in matrices if name.endswith(".gate")}  # routers
    assert done == matrices - {"model.embed_tokens", "transformer.wte", "transformer.wpe"}
    assert report["sqnr_db"] > 15


@pytest.mark.parametrize("case", ["gemma3", "mixtral"])
def test_gptq_writes_the_same_bytes_on_more_ranks(compress, tmp_path, case):
    steps = [{"quantize_weights": {"bits": 4, "rounding": "gptq"}}]
    layers = compress(case, steps, "one")["steps"][0]["layers"]
    assert all(layer["detail"].endswith("; GPTQ") for layer in layers if layer["compressed"])
    compress(case, steps, "two", ranks=2)
    one, two = ((tmp_path / name / "model.onnx").read_bytes() for name in ["one", "two"])
    assert one == two


@pytest.mark.parametrize("case", ["llama-tied", "mixtral", "gpt2"])
@pytest.mark.parametrize(
    "steps",
    [
        [{"quantize_embeddings": {}}, {"quantize_weights": {"smooth": True}}],
        [{"quantize": {}}],
        [{"sparsify": {"ratio": 0.2}}],
        [{"prune": {"ratio": 0.25}}, {"distill": {"epochs": 1}}],
    ],
    ids=lambda steps: next(iter(steps[0])),
)
def test_the_other_steps_take_a_folder(compress, case, steps):
    assert compress(case, steps, tolerance_db=2)["sqnr_db"] > 3
