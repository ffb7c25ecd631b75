"""Text that a language model writes itself, to be calibrated on."""

import json
import subprocess

import language_models as tiny
import numpy as np
import pytest
from checkout import BUILD
from packing import divergence, log_softmax, widened_folder, write_text
from quantized import sqnr
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught
from wording import lacks

WRITING = "writing the model's own text"


@pytest.fixture
def narrow(tmp_path):
    """Its widest layer has 64 inputs."""
    return widened_folder(tmp_path / "narrow", "llama")


@pytest.fixture
def step_logits(tmp_path):
    def run(model, ids, command="logits"):
        ids.T.tofile(tmp_path / "ids")
        words = [command, model, *map(str, ids.shape), tmp_path / "logits", tmp_path / "ids"]
        subprocess.run([BUILD / "tests/step_tokens", *words], check=True)
        logits = np.fromfile(tmp_path / "logits", np.float32)
        return logits.reshape(*ids.T.shape, -1).swapaxes(0, 1)

    return run


@pytest.fixture
def sample(tmp_path):
    def run(model, count, length):
        words = ["sample", model, str(count), str(length), tmp_path / "drawn"]
        subprocess.run([BUILD / "tests/step_tokens", *words], check=True)
        return np.fromfile(tmp_path / "drawn", np.int64).reshape(count, length)

    return run


def summary_of(packed):
    return packed.report["steps"][-1]["summary"]


@pytest.mark.parametrize(
    "case",
    [*tiny.FAMILIES, "llama-biases", "rope-dynamic", "phi3-long", "qwen3_moe-mixed", "gpt2-scales"],
)
@pytest.mark.parametrize("command", ["logits", "gpu-logits"])
def test_cached_steps_give_the_logits_of_transformers(tmp_path, step_logits, case, command):
    folder = tiny.write_folder(tmp_path / "tiny", case, "BF16")
    logits = step_logits(folder, tiny.token_ids(), command)
    assert sqnr(tiny.reference(case)["logits"], tiny.kept_logits(logits)) > 70


@pytest.mark.parametrize("is_packed", [False, True])
def test_cached_steps_take_wide_matrices_in_pieces(wring, tmp_path, pack, step_logits, is_packed):
    model = widened_folder(tmp_path / "wide", "llama-biases", 20)
    if is_packed:
        model = pack(model, {"rounding": "nearest"}, data={}).file
    ids = tiny.token_ids()[:, :6]
    assert sqnr(tiny.predict(wring, tmp_path, model, ids), step_logits(model, ids)) > 70


def test_draws_follow_the_models_distribution(wring, tmp_path, sample):
    folder = tiny.write_folder(tmp_path / "tiny", "llama")
    ids = sample(folder, 4000, 3)
    even = np.full((len(ids), 1, tiny.VOCABULARY), 1 / tiny.VOCABULARY)
    logs = log_softmax(tiny.predict(wring, tmp_path, folder, ids)[:, :-1])
    expected = np.concatenate([even, np.exp(logs)], axis=1).sum(0)
    for tokens, wanted in zip(ids.T, expected, strict=True):
        counts = np.bincount(tokens, minlength=tiny.VOCABULARY)
        assert 0.7 < ((counts - wanted) ** 2 / wanted).mean() < 1.35
    # At another temperature, or from another row, the draws would be more or less of a surprise.
    drawn = np.take_along_axis(logs, ids[:, 1:, None], -1)[..., 0]
    excess = drawn - (np.exp(logs) * logs).sum(-1)
    assert abs(excess.mean()) < 4 * excess.std() / np.sqrt(excess.size)


@pytest.mark.parametrize("is_gguf", [False, True])
def test_sequences_open_as_the_tokenizer_says(wring, narrow, sample, is_gguf):
    def first_tokens():
        if is_gguf:
            wring("convert", narrow, narrow.with_suffix(".gguf"))
        ids = sample(narrow.with_suffix(".gguf") if is_gguf else narrow, 16, 2)
        narrow.with_suffix(".gguf").unlink(missing_ok=True)
        return [set(column) for column in ids.T]

    assert len(first_tokens()[0]) > 8
    tokenizer = json.loads((narrow / "tokenizer.json").read_text())
    single = [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single,
        "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
    }
    (narrow / "tokenizer.json").write_text(json.dumps(tokenizer))
    first, second = first_tokens()
    assert first == {256} and len(second) > 8


def test_own_text_alone_beats_nearest_rounding(wring, tmp_path, pack):
    folder = widened_folder(tmp_path / "tiny", "llama", 2)
    ids = np.random.RandomState(1).randint(0, tiny.VOCABULARY, (16, 64))
    original = tiny.predict(wring, tmp_path, folder, ids)
    own, nearest, narrowly, mixed = (
        divergence(original, tiny.predict(wring, tmp_path, packed.file, ids))
        for packed in (
            pack(folder, {"bits": 4}, data={}),
            pack(folder, {"bits": 4, "own_text": False}, data={}),
            pack(folder, {"bits": 4, "own_text": False}),
            pack(folder, {"bits": 4}),
        )
    )
    assert own < 0.8 * nearest and mixed < 0.8 * narrowly


@pytest.mark.parametrize(
    ("options", "recipe", "text"),
    [
        ({}, {}, "by GPTQ, on the calibration data and 2048 tokens of the model's own text"),
        ({"own_text": 640}, {"data": {}}, "by GPTQ, on 640 tokens of the model's own text"),
        ({"own_text": False}, {}, "by GPTQ, on the calibration data"),
        ({"own_text": False}, {"data": {}}, "rounded to the nearest"),
        ({"rounding": "nearest"}, {}, "rounded to the nearest"),
    ],
)
def test_the_plan_and_the_summary_name_the_text(wring, pack, narrow, options, recipe, text):
    assert summary_of(pack(narrow, options, **recipe)).endswith("; " + text)
    assert f"; {text}\n" in wring("check", "recipe.yaml", "--set", "output=other").stdout


def test_the_default_amount_follows_the_data(tmp_path, wring, write_recipe):
    folder = widened_folder(tmp_path / "wide", "llama", 10)
    recipe = {"model": folder, "format": "gguf", "output": "out", "steps": ["quantize_weights"]}
    assert "on 16384 tokens of" in wring("check", write_recipe(recipe)).stdout
    recipe["data"] = {"calibration": write_text(tmp_path / "corpus.txt", 0)}
    assert "as many tokens (8192 to 20480) of" in wring("check", write_recipe(recipe)).stdout


def test_sequences_fit_a_short_context(tmp_path, pack):
    folder = widened_folder(tmp_path / "tiny", "llama", max_position_embeddings=50)
    assert "on 150 tokens of" in summary_of(pack(folder, {"own_text": 101}, data={}))


def test_own_text_needs_a_solver(pack, narrow):
    assert "serves only" in pack(narrow, {"own_text": 9, "rounding": "nearest"}, status=2)
    assert "own_text" in pack(
        narrow, {"own_text": 9}, format="onnx", target="onnxruntime", status=2
    )


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_bytes_depend_on_the_seed_and_not_on_ranks(tmp_path, pack, family):
    folder = widened_folder(tmp_path / "tiny", family, max_position_embeddings=16)

    def packed(**options):  # in three tasks, the last one short
        return pack(folder, {"bits": 4, "own_text": 1200}, data={}, **options).file.read_bytes()

    first = packed(threads=2)
    assert packed(ranks=2) == first and packed(ranks=5) == first and packed(seed=1) != first


def test_a_checkpoint_keeps_the_text(tmp_path, wring, write_recipe):
    folder = widened_folder(tmp_path / "tiny", "llama", max_position_embeddings=16)
    recipe = {"model": folder, "format": "gguf", "output": "out", "threads": 1}
    recipe |= {"steps": [{"quantize_weights": {"bits": 4, "own_text": 8192}}]}
    recipe |= {"default_gate": False}
    wring("run", write_recipe(recipe | {"metrics": [KEEP_A_COPY], "checkpoint": AT_EVERY_CHANCE}))
    caught, expected = Caught.after_run(tmp_path), (tmp_path / "out/model.gguf").read_bytes()

    def go_on(place, ranks=None):
        caught.put_back(place, tmp_path / "out")
        messages = wring("run", write_recipe(recipe), ranks=ranks).stderr
        assert (tmp_path / "out/model.gguf").read_bytes() == expected
        return messages

    last_while_writing = Caught(caught.kept, caught.log.partition("rounding: ")[0]).names[-1]
    place = caught.names.index(last_while_writing)
    assert f"{WRITING}: 16 tasks, going on after" in go_on(place, ranks=2)
    of_the_step, _ = go_on(place + 20).split("solving: ", 1)
    assert lacks(of_the_step, WRITING)


def test_a_gpu_writes_text_too(monkeypatch, tmp_path, wring, pack):
    folder = widened_folder(tmp_path / "tiny", "gemma2", max_position_embeddings=48)
    options = {"bits": 4, "own_text": 384}
    on_cpu = pack(folder, options, data={})
    with monkeypatch.context() as patch:
        patch.setenv("WRING_PROGRAM", str(BUILD / "tests/emulated_wring"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        on_gpu = pack(folder, options, data={}, device="cuda")
    ids = tiny.token_ids()[:, :48]
    original, cpu, gpu = (
        tiny.predict(wring, tmp_path, model, ids) for model in (folder, on_cpu.file, on_gpu.file)
    )
    assert "384 tokens" in summary_of(on_gpu)
    assert divergence(original, gpu) == pytest.approx(divergence(original, cpu), rel=0.2)


def test_calibration_text_is_limited_by_default(tmp_path, wring, write_recipe, narrow):
    def planned(**keys):
        data = {"calibration": keys, "eval": keys}
        recipe = {"model": narrow, "format": "gguf", "output": "out", "data": data}
        plan = wring("check", write_recipe(recipe | {"steps": ["quantize_weights"]})).stdout
        return [line for line in plan.splitlines() if line.startswith("data.")]

    (tmp_path / "corpus.txt").write_text("abcdefgh" * 200)
    calibration, evaluation = planned(path="corpus.txt", sequence_length=8)
    assert "128 samples" in calibration and "the text's `limit`" in calibration
    assert "200 samples" in evaluation
    assert "150 samples" in planned(path="corpus.txt", sequence_length=8, limit=150)[0]
    np.savez(tmp_path / "ids.npz", input_ids=np.arange(1600).reshape(200, 8) % 251)
    assert "200 samples" in planned(path="ids.npz")[0]
