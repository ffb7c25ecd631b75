"""`format: safetensors`, and `convert` to a Hugging Face folder."""

import json

import language_models as tiny
import numpy as np
import pytest
from folders import Folder
from packing import widened_folder, write_text

NARROWER = {"sizes": {"feed_forward": 32}}
COMPANIONS = {
    "tokenizer_config.json": "{}",
    "generation_config.json": '{"eos_token_id": 257}',
    "chat_template.jinja": "{{ messages }}",
}


@pytest.fixture
def source(tmp_path):
    folder = widened_folder(tmp_path / "source", "llama")
    for name, text in COMPANIONS.items():
        (folder / name).write_text(text)
    (folder / "notes.txt").write_text("not the model's")
    return folder


@pytest.mark.parametrize(
    ("case", "dtype"), [("gemma3", "BF16"), ("gpt2", "F16"), ("mixtral", "F32")]
)
def test_a_conversion_changes_nothing(wring, tmp_path, case, dtype):
    wring("convert", tiny.write_folder(tmp_path / "source", case, dtype, shards=2), "copy")
    copy = Folder(tmp_path / "copy")
    written = copy.weights
    assert copy.config == tiny.CASES[case] and written.keys() == tiny.weights_of(case).keys()
    for name, values in tiny.weights_of(case).items():
        assert written[name].dtype == tiny.TYPES[dtype] and np.array_equal(written[name], values)


def test_gemma_without_its_part_for_images_says_so(wring, tmp_path):
    keys = {"model_type": "gemma3", "text_config": tiny.CASES["gemma3"], "eos_token_id": [1, 2]}
    weights = {f"language_model.{name}": w for name, w in tiny.weights_of("gemma3").items()}
    weights["vision_tower.weight"] = np.ones(2)
    tiny.write_folder(tmp_path / "source", "gemma3", keys=keys, weights=weights)
    wring("convert", "source", "copy/model.safetensors")
    own = {"architectures": ["Gemma3ForCausalLM"], "eos_token_id": [1, 2]}
    assert Folder(tmp_path / "copy").config == tiny.CASES["gemma3"] | own


def test_convert_replaces_only_its_own_folder(wring, tmp_path, source):
    wring("convert", source, "copy")
    (source / "chat_template.jinja").unlink()
    wring("convert", source, "copy")
    assert not (tmp_path / "copy/chat_template.jinja").exists()
    (tmp_path / "copy/tokenizer_config.json").write_text("edited")
    assert "it has changed since" in wring("convert", source, "copy", status=2).stderr
    assert "would overwrite this input" in wring("convert", source, source, status=2).stderr
    assert "name a folder" in wring("convert", source, "one.safetensors", status=2).stderr


def test_the_result_is_a_whole_folder_and_the_next_model(tmp_path, shrink, source):
    first = shrink(source, NARROWER)
    copied = [*COMPANIONS, "tokenizer.json"]
    assert all((first.path / name).read_bytes() == (source / name).read_bytes() for name in copied)
    reports = ["recipe.yaml", "report.html", "report.json", "wring.log"]
    assert set(first.report["files"]) == {*copied, *reports, "config.json", "model.safetensors"}
    assert first.config == tiny.CASES["llama"] | {"intermediate_size": 32}

    text = {"path": write_text(tmp_path / "text.txt", 0), "sequence_length": 64}
    second = shrink(first.path, {"sizes": {"layers": 1}}, data={"calibration": text, "eval": text})
    assert second.config == first.config | {"num_hidden_layers": 1}
    assert second.report["size_bytes"]["baseline"] == first.report["size_bytes"]["compressed"]
    assert set(second.report["files"]) == set(first.report["files"])


def test_a_run_replaces_only_its_own_folder(tmp_path, shrink, source):
    output = shrink(source, NARROWER, samples=0).path
    shrink(source, NARROWER, samples=0, output=output, format="gguf")
    assert not (output / "config.json").exists()
    for name in ("config.json", "model.safetensors.index.json", "tokenizer.model"):
        (output / name).write_text("mine")
        message = shrink(source, NARROWER, samples=0, output=output, status=2)
        assert f"{name}: wring did not write this file" in message
        (output / name).unlink()
    assert "this is the input" in shrink(source, NARROWER, samples=0, output=source, status=2)


def test_trained_weights_go_back_to_their_type(shrink, source):
    cut = shrink(source, NARROWER).weights
    trained = shrink(source, NARROWER, [{"distill": {"epochs": 1, "learning_rate": 0.001}}]).weights
    assert {values.dtype.name for values in trained.values()} == {"bfloat16"}
    assert any(not np.array_equal(trained[name], cut[name]) for name in cut)


def test_what_a_folder_cannot_hold_is_refused(wring, tmp_path, shrink, source):
    def refusal(model, options=NARROWER, **recipe):
        return shrink(model, options, samples=0, status=2, **recipe)

    assert "keeps the table in floats" in refusal(source, then=[{"quantize_embeddings": {}}])
    assert "have fixed names" in refusal(source, output_files="other.safetensors")
    uneven = {"ratio": 0.5, "exclude": "model.layers.0.mlp.*"}
    assert "gives all layers the same sizes" in refusal(source, uneven)
    wring("convert", source, "model.gguf")
    assert "the model's own folder" in refusal(tmp_path / "model.gguf", format="safetensors")

    (tmp_path / "private.json").write_text(json.dumps({}))
    (source / "added_tokens.json").symlink_to(tmp_path / "private.json")
    assert "leads out of the model's folder" in refusal(source)
