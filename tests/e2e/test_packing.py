"""`quantize_weights` on a language model, written as GGUF."""

import json
import shutil
import subprocess

import gguf
import language_models as tiny
import numpy as np
import onnx
import pytest
from packing import divergence, widened_folder, write_text
from quantized import sqnr

# The least SQNR in dB of normal weights that are rounded to the nearest.
TYPES = {
    "Q8_0": 45.5,
    "Q6_K": 35,
    "Q5_1": 28.5,
    "Q5_K": 28.5,
    "Q5_0": 27.5,
    "Q4_1": 22.5,
    "Q4_K": 22.5,
    "IQ4_NL": 22.3,
    "IQ4_XS": 22.2,
    "Q4_0": 21.5,
    "MXFP4": 18.5,
    "IQ3_S": 17,
    "Q3_K": 16.4,
    "IQ3_XXS": 14,
    "IQ2_S": 11.5,
    "Q2_K": 10.8,
    "IQ2_XS": 10,
    "IQ2_XXS": 8.5,
}
EVERYWHERE = {"match": "*"}
DOWN = "blk.0.ffn_down.weight"

needs_llama_cpp = pytest.mark.skipif(
    shutil.which("llama-debug") is None, reason="llama.cpp's programs are not on the PATH"
)


@pytest.fixture
def pack(pack):
    """With no text of the model's own, which takes seconds, and has its own tests."""

    def run(folder, options=None, **recipe):
        options = options or {}
        is_solved = options.get("rounding") != "nearest" and "format" not in recipe
        return pack(folder, options | ({"own_text": False} if is_solved else {}), **recipe)

    return run


@pytest.fixture
def wide(tmp_path):
    return widened_folder(tmp_path / "wide", "llama", 8)


@pytest.fixture
def narrow(tmp_path):
    return widened_folder(tmp_path / "narrow", "llama", 2)


@pytest.fixture
def loss_of(wring, tmp_path):
    """loss_of(folder, packed) is the mean KL on like words, with a new token between them."""
    letters = write_text(tmp_path / "held_out.txt", 1).read_bytes()[: 16 * 64]
    ids = np.frombuffer(letters, np.uint8).astype(np.int64).reshape(16, 64)

    def measure(folder, packed):
        models = (folder, packed.file)
        return divergence(*(tiny.predict(wring, tmp_path, model, ids) for model in models))

    return measure


def floats_of(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


def rewritten_in_float32(source, path):
    """By the `gguf` package, with its own decoders."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if name.startswith("llama."):
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, floats_of(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", TYPES)
def test_a_type_decodes_in_gguf_to_exactly_our_values(wring, tmp_path, pack, wide, name):
    packed = pack(wide, {"overrides": [EVERYWHERE | {"type": name}]})
    assert set(packed.types.values()) == {name, "F32"}
    decoded = rewritten_in_float32(packed.file, tmp_path / "decoded.gguf")
    for source, result in ((packed.file, "own.onnx"), (decoded, "theirs.onnx")):
        wring("convert", source, result)
    own, theirs = (
        {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
        for model in (onnx.load(tmp_path / f"{side}.onnx") for side in ("own", "theirs"))
    )
    matrices = [key for key, values in theirs.items() if key.endswith("weight") and values.ndim > 1]
    assert len(matrices) == 16
    assert all(np.array_equal(own[key], theirs[key]) for key in matrices)


@pytest.mark.parametrize(("name", "least"), TYPES.items())
def test_nearest_rounding_uses_a_type_well(wring, tmp_path, pack, wide, name, least):
    wring("convert", wide, "float.gguf")
    tensors = gguf.GGUFReader(tmp_path / "float.gguf").tensors
    original = floats_of(next(tensor for tensor in tensors if tensor.name == DOWN))
    packed = pack(wide, {"type": name, "rounding": "nearest"})
    assert sqnr(original, floats_of(packed.tensors[DOWN])) > least


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "iq4_nl", "mxfp4", "q2_k", "q3_k", "q4_k"])
def test_feedback_halves_the_divergence(pack, wide, loss_of, name):
    nearest = pack(wide, {"type": name, "rounding": "nearest"})
    assert loss_of(wide, pack(wide, {"type": name})) < loss_of(wide, nearest) / 2


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_is_packed_and_read_back(tmp_path, pack, loss_of, family):
    folder = widened_folder(tmp_path / "tiny", family, 2)
    results = [
        pack(folder, options)
        for options in ({"bits": 8}, {"bits": 4}, {"bits": 4, "rounding": "nearest"})
    ]
    assert results[0].report["metric"]["name"] == "kl"
    fine, coarse, nearest = (loss_of(folder, packed) for packed in results)
    assert 0 < fine < coarse / 10 and coarse < nearest * 0.7


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "times", "name"),
    [(family, 2, "iq4_nl") for family in tiny.FAMILIES] + [("llama", 8, name) for name in TYPES],
)
def test_llama_cpp_runs_the_packed_model(wring, tmp_path, pack, family, times, name):
    packed = pack(widened_folder(tmp_path / "tiny", family, times), {"type": name})
    ids = tiny.token_ids()[:1, :24]
    command = ["llama-debug", "-m", packed.file, "-p", bytes(ids[0].tolist()), "--save-logits"]
    subprocess.run([*command, "-t", "1"], cwd=tmp_path, check=True, capture_output=True)
    logits = np.fromfile(tmp_path / "data" / "llamacpp-model.bin", np.float32)
    # It rounds each layer's input to 8 bits, which may change a token's experts.
    assert sqnr(tiny.predict(wring, tmp_path, packed.file, ids)[0, -1], logits) > 20


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "Q8_0"),
        ({"bits": 6}, "Q6_K"),
        ({"bits": 5}, "Q5_K"),
        ({"bits": 4}, "Q4_K"),
        ({"bits": 3}, "IQ3_S"),
        ({"bits": 2}, "IQ2_S"),
        ({"bits": 2, "symmetric": False}, "Q2_K"),
        ({"bits": 4, "block": 32}, "IQ4_NL"),
        ({"bits": 4, "block": 32, "symmetric": False}, "Q4_1"),
        ({"type": "Iq4_Xs"}, "IQ4_XS"),
    ],
)
def test_keys_choose_the_type(pack, wide, options, name):
    assert pack(wide, options | {"rounding": "nearest"}).types[DOWN] == name


@pytest.mark.parametrize(
    ("asked", "given"), [("q3_k", "iq4_nl"), ("q4_k", "iq4_nl"), ("q5_k", "q5_0"), ("q6_k", "q8_0")]
)
def test_a_width_that_a_type_does_not_divide_gets_the_nearest(pack, narrow, asked, given):
    packed = pack(narrow, {"type": asked})
    assert packed.types[DOWN] == given.upper()
    reason = f"{given}, since {asked}'s blocks of 256 do not divide its 128 inputs"
    assert packed.details["model.layers.0.mlp.down_proj"].startswith(reason)


def test_a_width_that_no_type_divides_stays_float(tmp_path, pack):
    keys = {"activation_function": "gelu_new", "scale_attn_by_inverse_layer_idx": False}
    folder = widened_folder(tmp_path / "tiny", "gpt2-scales", **keys)
    packed = pack(folder, {"bits": 4})
    assert packed.types[DOWN] == "BF16" and packed.types["blk.0.ffn_up.weight"] == "IQ4_NL"
    assert "no type's blocks divide its 48 inputs" in packed.details.values()


def test_the_head_is_protected_unless_it_is_overridden(pack, wide):
    types = pack(wide, {"bits": 2, "rounding": "nearest"}).types
    assert (types["output.weight"], types["token_embd.weight"]) == ("Q6_K", "Q4_K")
    overridden = pack(wide, {"bits": 2, "overrides": [{"match": "lm_head", "bits": 3}]})
    assert overridden.types["output.weight"] == "IQ3_S"


@pytest.mark.parametrize("form", [{"format": "gguf"}, {"format": "onnx", "target": "onnxruntime"}])
def test_an_override_of_its_rounding_leaves_the_head_protected(pack, narrow, form):
    options = {"bits": 4, "rounding": "nearest"}
    packed = pack(narrow, options | {"overrides": [EVERYWHERE | {"rounding": "gptq"}]}, **form)
    assert "to protect the logits; GPTQ" in packed.details["lm_head"]


def test_a_tied_table_is_stored_once(tmp_path, pack):
    folder = widened_folder(tmp_path / "tiny", "llama-tied", 2)
    types = pack(folder, {"bits": 4}).types
    assert types["token_embd.weight"] == "Q8_0" and "output.weight" not in types
    for name in ("lm_head", "*embed_tokens"):
        overridden = pack(folder, {"overrides": [{"match": name, "type": "q5_1"}]})
        assert overridden.types["token_embd.weight"] == "Q5_1"
        assert pack(folder, {"exclude": name}).types["token_embd.weight"] == "BF16"


def test_quantize_embeddings_packs_the_table_alone(tmp_path, pack):
    folder = widened_folder(tmp_path / "tiny", "llama-tied", 2)
    steps = [{"quantize_embeddings": {"type": "q5_0"}}, {"quantize_weights": {"bits": 4}}]
    alone, both = (pack(folder, steps=steps[:count]).types for count in (1, 2))
    assert (alone["token_embd.weight"], alone[DOWN]) == ("Q5_0", "BF16")
    assert (both["token_embd.weight"], both[DOWN]) == ("Q5_0", "IQ4_NL")
    assert "put this step before" in pack(folder, steps=steps[::-1], status=2)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_in_onnx_the_head_and_routers_are_protected_too(tmp_path, pack, family):
    details = pack(
        widened_folder(tmp_path / "tiny", family), {"bits": 4}, format="onnx", target="onnxruntime"
    ).details
    assert details["lm_head"].startswith("8-bit") and "to protect" in details["lm_head"]
    assert details["model.layers.0.self_attn.o_proj"].startswith("4-bit")
    routers = [detail for name, detail in details.items() if name.endswith("moe.gate")]
    assert routers == ["it is small, and chooses the experts"] * 2 * (family == "mixtral")


def test_experts_that_few_tokens_reach_lose_nothing(tmp_path, pack, loss_of):
    folder = widened_folder(tmp_path / "tiny", "mixtral", 2)
    np.savez(tmp_path / "one.npz", input_ids=[[ord("a")]])
    scarce = pack(folder, {"bits": 4}, data={"calibration": "one.npz"})
    details = "\n".join(scarce.details.values())
    assert "gave it no input" in details and "only 1 token reached it" in details
    assert scarce.types["blk.0.ffn_gate_inp.weight"] == "F32"
    nearest = pack(folder, {"bits": 4, "rounding": "nearest"})
    assert loss_of(folder, scarce) < 1.3 * loss_of(folder, nearest)


def test_a_block_s_experts_are_solved_side_by_side(wring, tmp_path, write_recipe):
    folder = widened_folder(tmp_path / "tiny", "mixtral")
    data = {"calibration": write_text(tmp_path / "corpus.txt", 0)}
    recipe = {"model": folder, "format": "gguf", "data": data, "steps": ["quantize_weights"]}
    assert " 9 calibration passes" in wring("check", write_recipe(recipe)).stdout


@pytest.mark.parametrize(
    ("family", "times", "precision"),
    [("llama", 10, "bfloat16"), ("gpt2", 2, "float32"), ("qwen3_moe", 2, "bfloat16")],
)
def test_the_bytes_are_the_same_at_any_rank_count(tmp_path, pack, family, times, precision):
    """The widest has factors of several strips, which the ranks share."""
    folder = widened_folder(tmp_path / "tiny", family, times)
    files = {
        pack(
            folder, {"bits": 4}, ranks=ranks, threads=threads, precision=precision
        ).file.read_bytes()
        for ranks, threads in ((1, 1), (2, 3), (5, 1))
    }
    assert len(files) == 1


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bfloat16_loses_no_more_than_float32(tmp_path, pack, loss_of, family):
    folder = widened_folder(tmp_path / "tiny", family, 4)
    exact, narrow = (pack(folder, {"bits": 4}, precision=each) for each in ("float32", "bfloat16"))
    assert narrow.file.read_bytes() != exact.file.read_bytes()
    assert loss_of(folder, narrow) == pytest.approx(loss_of(folder, exact), rel=0.15)


def test_a_gguf_file_packs_as_its_folder_does(wring, tmp_path, pack, narrow):
    wring("convert", narrow, "float.gguf")
    direct, converted = (pack(model, {"bits": 4}) for model in (narrow, "float.gguf"))
    assert direct.file.read_bytes() == converted.file.read_bytes()
    too_long = {"calibration": {"path": "corpus.txt", "sequence_length": 600}}
    assert "takes up to 512" in pack("float.gguf", status=2, data=too_long)
    assert "it is already iq4_nl" in pack(direct.file, status=2, data={})


def test_progress_counts_the_layers_of_the_plan(wring, tmp_path, write_recipe, narrow):
    data = {"calibration": {"path": write_text(tmp_path / "text.txt", 0), "sequence_length": 16}}
    step = {"quantize_weights": {"own_text": False}}
    recipe = {"model": narrow, "format": "gguf", "output": "out", "data": data, "steps": [step]}
    messages = wring("run", write_recipe(recipe)).stderr
    layers = json.loads((tmp_path / "out/report.json").read_text())["steps"][0]["layers"]
    solved = sum(layer["compressed"] and layer["op"] != "Gather" for layer in layers)
    assert f"solving: {solved} layers" in messages


def test_the_file_keeps_the_tokenizer_and_names_its_type(tmp_path, pack, narrow):
    (narrow / "chat_template.jinja").write_text("{{ messages }}")
    fields = gguf.GGUFReader(pack(narrow, {"type": "q4_0"}).file).fields
    assert fields["tokenizer.chat_template"].contents() == "{{ messages }}"
    assert len(fields["tokenizer.ggml.tokens"].contents()) == tiny.VOCABULARY
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0


def test_a_case_of_bench_is_written_again_when_the_chat_template_changes(
    wring, tmp_path, write_recipe, narrow
):
    steps = [{"quantize_weights": {"rounding": "nearest"}}]
    models = [{"name": "tiny", "model": narrow, "format": "gguf", "data": {"eval": "corpus.txt"}}]
    write_text(tmp_path / "corpus.txt", 0)
    recipes = [{"name": "q8", "steps": steps}]
    matrix = write_recipe({"output": "out", "models": models, "recipes": recipes})
    for template in ("first", "second"):
        (narrow / "chat_template.jinja").write_text(template)
        wring("bench", matrix)
        (file,) = (tmp_path / "out").rglob("model.gguf")
        assert gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents() == template


def test_inspect_counts_weights_and_not_bytes(wring, pack, narrow):
    def parameters(model):
        lines = wring("inspect", model).stdout.splitlines()
        return next(line for line in lines if line.startswith("parameters")).split()[:2]

    assert parameters(pack(narrow, {"bits": 4}).file) == parameters(narrow)


@pytest.mark.parametrize(
    ("options", "recipe", "message"),
    [
        ({"type": "q4_k_m"}, {}, "is a mix of types, and not one; write q4_k"),
        ({"type": "iq4nl"}, {}, "did you mean 'iq4_nl'"),
        ({"type": "q4_0", "bits": 4}, {}, "remove one of them"),
        ({"bits": 7}, {}, "no such type of 7 bits"),
        ({"rounding": "adaround"}, {}, "write `gptq` or `nearest`"),
        ({"smooth": True}, {}, "does not apply"),
        ({"type": "q4_0"}, {"format": "onnx", "target": "onnxruntime"}, "set `format: gguf`"),
        ({}, {"steps": ["quantize"]}, "use `quantize_weights`"),
        ({}, {"target": "tensorrt"}, "does not load a model in the format gguf"),
        ({}, {"target": "llama.cpp", "format": "onnx"}, "set `format: gguf`"),
    ],
)
def test_mistakes_name_their_remedy(pack, narrow, options, recipe, message):
    assert message in pack(narrow, options, status=2, **recipe)


def test_what_the_file_cannot_hold_is_refused_before_any_work(tmp_path, pack, classifier):
    experts = widened_folder(tmp_path / "experts", "mixtral")
    assert "in one tensor" in pack(experts, {"exclude": "*.experts.1.*"}, status=2)
    (experts / "tokenizer.json").unlink()
    assert "tokenizer.json" in pack(experts, status=2, data={})
    assert "Hugging Face folder" in pack("model.onnx", status=2, data={})
    assert not list(tmp_path.glob("packed*"))


@pytest.mark.parametrize("ranks", [None, 2])
@pytest.mark.parametrize("name", ["blk.1.attn_norm.weight", "blk.1.ffn_up.weight"])
def test_a_nan_within_a_block_is_refused(tmp_path, pack, name, ranks):
    """The first trial leaves out the blocks only if their weights are known to be finite."""
    file = pack(widened_folder(tmp_path / "tiny", "llama", 2), {"type": "q8_0"}, data={}).file
    (tensor,) = (each for each in gguf.GGUFReader(file, "r+").tensors if each.name == name)
    tensor.data.reshape(-1).view(np.uint8)[:4] = 0xFF
    scoring = {"steps": [], "data": {"eval": {"path": "corpus.txt", "sequence_length": 64}}}
    assert "only NaN or infinity" in pack(file, ranks=ranks, status=2, **scoring)


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_nan_in_a_large_matrix_is_refused_whichever_rank_reads_it(tmp_path, pack, ranks):
    folder = widened_folder(tmp_path / "wide", "llama", 32)
    stored = bytearray((folder / "model.safetensors").read_bytes())
    start = 8 + int.from_bytes(stored[:8], "little")
    first, end = json.loads(stored[8:start])["model.layers.1.mlp.up_proj.weight"]["data_offsets"]
    assert end - first >= 2 << 20
    stored[start + end - 2 : start + end] = b"\xff\xff"
    (folder / "model.safetensors").write_bytes(stored)
    assert "only NaN or infinity" in pack(folder, ranks=ranks, status=2)
