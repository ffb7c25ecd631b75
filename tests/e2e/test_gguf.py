"""A lossless GGUF file holds its folder's model, for wring and for llama.cpp."""

import json
import shutil
import struct
import subprocess

import language_models as tiny
import numpy as np
import pytest
import tiny_tokenizers
from language_models import CASES, kept_logits, reference, weights_of, write_folder
from quantized import sqnr

# What llama.cpp would compute differently.
REFUSED = {
    "llama-gelu": "activation function",
    "rope-yarn-ramp": "RoPE scaling",
    "qwen3-biases": "biases",
    "qwen3_moe-mixed": "layers with and without experts",
    "gemma2-plain": "soft caps",
    "gpt2-scales": "activation function",
}
# The context within which a file is its model, where that is shorter than the references.
SHORTENED = {"mistral-window": 40, "qwen2-window": 40, "phi3-window": 200, "rope-dynamic": 100}
WHOLE = [case for case in CASES if case not in REFUSED and case not in SHORTENED]

needs_llama_cpp = pytest.mark.skipif(
    shutil.which("llama-debug") is None, reason="llama.cpp's programs are not on the PATH"
)


def read_header(path):
    """Its keys, and each tensor's sizes and type, by the specification."""
    with path.open("rb") as file:

        def read(kind):
            if kind == 8:
                return file.read(read(10)).decode()
            if kind == 9:
                item = read(4)
                return [read(item) for _ in range(read(10))]
            code = "<" + "BbHhIif?  Qqd"[kind]
            return struct.unpack(code, file.read(struct.calcsize(code)))[0]

        assert file.read(4) == b"GGUF" and read(4) == 3
        tensor_count, key_count = read(10), read(10)
        keys = {read(8): read(read(4)) for _ in range(key_count)}
        tensors = {
            read(8): ([read(10) for _ in range(read(4))], read(4), read(10))[:2]
            for _ in range(tensor_count)
        }
    return keys, tensors


@pytest.fixture
def convert(wring, tmp_path):
    """convert(case, dtype, tokenizer, files) gives model.gguf; with a `status`, the message."""

    def run(case, dtype="F32", tokenizer=None, files=None, status=0, **changes):
        folder = write_folder(tmp_path / "tiny", case, dtype, **changes)
        files = {"tokenizer.json": tokenizer or tiny_tokenizers.plain_bytes()} | (files or {})
        for name, content in files.items():
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        done = wring("convert", folder, "model.gguf", status=status)
        assert (tmp_path / "model.gguf").exists() == (status == 0)
        return done.stderr if status else tmp_path / "model.gguf"

    return run


@pytest.mark.parametrize("case", WHOLE)
def test_wring_reads_back_the_model_of_transformers(wring, tmp_path, convert, case):
    logits = tiny.predict(wring, tmp_path, convert(case, "BF16"))
    assert sqnr(reference(case)["logits"], kept_logits(logits)) > 70


@needs_llama_cpp
@pytest.mark.parametrize("case", WHOLE)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, convert, case):
    prompt = bytes(tiny.token_ids()[0].tolist())
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", "512", "-t", "1", "--no-warmup"]
    command = ["llama-debug", "-m", convert(case), "-p", prompt, "--save-logits", *exact]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    logits = np.fromfile(tmp_path / "data" / "llamacpp-model.bin", np.float32)
    # Its GELU is a table in float16.
    least = 55 if case.startswith(("gemma", "gpt2")) else 70
    assert sqnr(reference(case)["logits"][: tiny.VOCABULARY], logits) > least


@pytest.mark.parametrize(("case", "context"), SHORTENED.items())
def test_a_file_claims_no_more_context_than_it_has(wring, tmp_path, convert, case, context):
    keys, _ = read_header(path := convert(case))
    assert keys[keys["general.architecture"] + ".context_length"] == context
    ids = tiny.token_ids()[:, :context]
    original = tiny.predict(wring, tmp_path, tmp_path / "tiny", ids)
    assert sqnr(original, tiny.predict(wring, tmp_path, path, ids)) > 100
    warnings = wring("convert", "tiny", path).stderr
    assert (f"context as {context} tokens" in warnings) == case.endswith("window")


@pytest.mark.parametrize(("case", "cause"), REFUSED.items())
def test_what_llama_cpp_would_compute_differently_is_refused(convert, case, cause):
    assert cause in convert(case, status=2)


def test_other_differences_are_refused_too(convert):
    def message(case, **keys):
        return convert(case, keys=CASES[case] | keys, status=2)

    assert "scale of attention scores" in message("gemma3", query_pre_attn_scalar=7)
    assert "`norm_topk_prob`" in message("qwen3_moe", norm_topk_prob=False)
    assert "RoPE" in message("qwen3", rope_scaling=CASES["rope-llama3"]["rope_scaling"])
    assert "order of" in message("gemma2", layer_types=["full_attention", "sliding_attention"])


@pytest.mark.parametrize(("dtype", "code", "file_type"), [("F16", 1, 1), ("BF16", 30, 32)])
def test_matrices_keep_their_type_and_bytes(convert, dtype, code, file_type):
    keys, tensors = read_header(path := convert("mixtral", dtype))
    assert keys["general.file_type"] == file_type
    assert tensors["blk.1.ffn_down_exps.weight"] == ([64, 32, 4], code)
    assert tensors["blk.1.ffn_gate_inp.weight"] == ([32, 4], 0)
    assert tensors["output_norm.weight"] == ([32], 0)
    assert weights_of("mixtral")["lm_head.weight"].astype(tiny.TYPES[dtype]).tobytes() in (
        path.read_bytes()
    )


TEXTS = [
    "The theory that there's nothing in the thin air",
    "I'LL say 1234567 in 2 lines\n\n  and\tTheCamelCase/x\r\n",
    "naïve 東京 🙂 the   end ",
    "<|end|>the<think> then",
]


@pytest.mark.parametrize("kind", tiny_tokenizers.KINDS)
def test_the_rules_for_splitting_text_are_named(convert, kind):
    keys, _ = read_header(convert_with_trained(convert, kind)[0])
    is_byte_level = not kind.startswith("pieces")
    assert keys["tokenizer.ggml.pre"] == (kind if is_byte_level else "default")
    assert keys["tokenizer.ggml.model"] == ("gpt2" if is_byte_level else "llama")
    types = dict(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    assert [types[token] for token in ["th", "<|end|>", "<think>", "[PAD599]"]] == [1, 3, 4, 5]
    assert is_byte_level or [types["<unk>"], types["<0x0A>"]] == [2, 6]


def convert_with_trained(convert, kind):
    tokenizer = tiny_tokenizers.trained(kind, TEXTS)
    shapes = reference("llama-tied")["shapes"] | {"model.embed_tokens.weight": (600, 32)}
    changes = {"keys": CASES["llama-tied"] | {"vocab_size": 600}}
    changes["weights"] = tiny.seeded_weights(shapes)
    return convert("llama-tied", tokenizer=tokenizer.to_str(), **changes), tokenizer


@needs_llama_cpp
@pytest.mark.parametrize("kind", tiny_tokenizers.KINDS)
def test_llama_cpp_gives_the_ids_of_tokenizers(convert, kind):
    path, tokenizer = convert_with_trained(convert, kind)
    text = " ".join(TEXTS[:3] if kind.startswith("pieces") else TEXTS)
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--log-disable", "--no-escape"]
    ids = subprocess.run(command, input=text.encode(), check=True, capture_output=True).stdout
    assert json.loads(ids) == tokenizer.encode(text).ids


@pytest.mark.parametrize("kind", tiny_tokenizers.KINDS)
def test_text_is_read_with_the_files_own_tokenizer(wring, write_recipe, tmp_path, convert, kind):
    path, _ = convert_with_trained(convert, kind)
    (tmp_path / "text.txt").write_text(" ".join(TEXTS[:3] if kind.startswith("pieces") else TEXTS))

    def perplexity(model):
        data = {"eval": {"path": "text.txt", "sequence_length": 8}}
        recipe = {"model": model, "output": "out", "data": data, "evaluate": "perplexity"}
        wring("run", write_recipe(recipe | {"default_gate": False}))
        return json.loads((tmp_path / "out/report.json").read_text())["metric"]["baseline"]

    assert perplexity(path) == pytest.approx(perplexity("tiny"), rel=1e-5)


def test_special_tokens_and_chat_templates(convert, tmp_path):
    templates = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "tools"},
    ]
    settings = {"eos_token": {"content": "<|end|>"}, "pad_token": "a", "chat_template": templates}
    files = {
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": [9, 258]},
    }
    keys, _ = read_header(convert("llama", files=files))
    ids = [keys[f"tokenizer.ggml.{role}_token_id"] for role in ["bos", "eos", "eot", "padding"]]
    assert ids == [256, 258, 9, ord("a")] and keys["tokenizer.ggml.add_bos_token"] is False
    assert keys["tokenizer.chat_template"] == "plain"
    assert keys["tokenizer.chat_template.tool_use"] == "tools"

    keys, _ = read_header(convert("llama", files={"chat_template.jinja": "{{ é }}\n"}))
    assert keys["tokenizer.chat_template"] == "{{ é }}\n"


def test_a_template_is_not_taken_from_outside_the_folder(wring, convert, tmp_path):
    convert("llama")
    (tmp_path / "private.txt").write_text("private")
    (tmp_path / "tiny" / "chat_template.jinja").symlink_to("../private.txt")
    assert "leads out" in wring("convert", "tiny", "other.gguf", status=2).stderr


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "`pre_tokenizer`"),
        ({"normalizer": {"type": "Lowercase"}}, "`normalizer`"),
        ({"model": {"type": "Unigram", "vocab": []}}, "`model`"),
        ({"model": {"vocab": {"a": 9999}, "merges": []}}, "has no row"),
        ({"post_processor": {"type": "BertProcessing"}}, "`post_processor`"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(convert, change, expected):
    assert expected in convert("llama", tokenizer=tiny_tokenizers.plain_bytes() | change, status=2)


def test_only_wrings_own_file_is_replaced(wring, convert, tmp_path):
    first = (path := convert("llama")).read_bytes()
    wring("convert", "tiny", path, ranks=2)
    assert path.read_bytes() == first
    path.write_bytes(first + b"mine")
    assert "did not write this file" in wring("convert", "tiny", path, status=2).stderr
    assert path.read_bytes() == first + b"mine"


def test_commands_take_the_file(wring, write_recipe, convert, tmp_path):
    path = convert("llama")
    assert "model.layers.1.mlp.gate_proj" in wring("inspect", path).stdout
    recipe = {"model": path, "output": "out", "steps": [{"quantize_weights": {}}]}
    wring("run", write_recipe(recipe | {"format": "onnx"}))
    assert "Hugging Face folder" in wring("convert", "out", "other.gguf", status=2).stderr

    wring("convert", "tiny", "tiny/model.gguf")
    assert wring("inspect", "tiny").stdout.split()[:2] == ["model", "tiny"]
    (tmp_path / "tiny" / "tokenizer.json").unlink()
    assert "needs the model's tokenizer.json" in wring("convert", "tiny", path, status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (b"GGUF\3", b"GGUF\1", "its version is 1"),
        (b"llama.vocab_size", b"llama.alibi_bias", "would not honour"),
        (b"\5\0\0\0\0\0\0\0llama", b"\5\0\0\0\0\0\0\0mamba", "is 'mamba'"),
        (b"blk.1.ffn_up", b"blk.1.ffn_xx", "call for a tensor 'blk.1.ffn_up.weight'"),
        (b"\0output.weight", b"\0outpux.weight", "no place for tensor 'outpux.weight'"),
        (struct.pack("<QQI", 32, 288, 0), struct.pack("<QQI", 32, 288, 19), "was quantized"),
        (struct.pack("<QQI", 32, 288, 0), struct.pack("<QQI", 32, 288, 12), "Q4_K cannot hold"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(wring, convert, old, new, expected):
    path = convert("llama")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert expected in wring("inspect", path, status=2).stderr
