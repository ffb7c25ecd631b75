"""`quantize_weights` with a budget in place of a type."""

import json
import re

import language_models as tiny
import numpy as np
import pytest
from packing import divergence, held_out_tokens, widened_folder, write_text
from wording import lacks

GIVEN_TEXT = {"own_text": 0}


@pytest.fixture
def narrow(tmp_path):
    return widened_folder(tmp_path / "narrow", "llama", 2)


@pytest.fixture
def measured_kl(wring, tmp_path):
    """measured_kl(folder, packed), on text like the calibration text."""
    ids = held_out_tokens(tmp_path, 32, 64)
    return lambda folder, packed: divergence(
        *(tiny.predict(wring, tmp_path, model, ids) for model in (folder, packed.file))
    )


def size_of(packed):
    return packed.file.stat().st_size


def table_of(packed, name="types"):
    return packed.report["steps"][-1]["tables"][name]


def estimate_of(packed):
    return sum(row["estimated_kl"] for row in table_of(packed))


def least_size(pack, folder, **options):
    message = pack(folder, options | {"max_size": 1}, status=2)
    return int(re.search(r"the file has (\d+) bytes", message)[1])


@pytest.mark.parametrize("case", ["llama-tied", "gpt2", "qwen3_moe"])
def test_the_file_fills_its_budget_and_no_more(tmp_path, pack, case):
    folder = widened_folder(tmp_path / "tiny", case, 2)
    least = least_size(pack, folder)
    assert f"has {least} bytes" in pack(folder, {"max_size": least - 1}, status=2)
    assert not list(tmp_path.glob("packed*"))
    assert size_of(pack(folder, GIVEN_TEXT | {"max_size": least})) == least
    budget = int(least * 1.15)
    assert 0.99 * budget <= size_of(pack(folder, GIVEN_TEXT | {"max_size": budget})) <= budget


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1001, 1001), ("1e3", 1000), ("1.001kB", 1001), ("0.0082 mb", 8200), ("1.5KiB", 1536)],
)
def test_sizes_are_read_as_people_write_them(pack, narrow, size, expected):
    assert f"allows {expected} bytes" in pack(narrow, {"max_size": size}, status=2)


@pytest.mark.parametrize("key", ["max_size", "average_bits"])
def test_the_remedy_for_too_small_a_budget_works(pack, narrow, key):
    amount = re.search(rf"write `{key}: (\S+)` or more", pack(narrow, {key: 1}, status=2))[1]
    pack(narrow, GIVEN_TEXT | {key: amount if key == "max_size" else float(amount)})


def test_average_bits_are_those_of_the_whole_file(pack, narrow):
    packed = pack(narrow, GIVEN_TEXT | {"average_bits": 7})
    parameters = sum(int(tensor.n_elements) for tensor in packed.tensors.values())
    assert 6.93 <= 8 * size_of(packed) / parameters <= 7.01


def test_chosen_types_beat_one_type_of_their_size(tmp_path, pack, measured_kl):
    folder = widened_folder(tmp_path / "wide", "llama", 8)
    uniform = pack(folder, GIVEN_TEXT | {"overrides": [{"match": "*", "type": "q4_k"}]})
    chosen = pack(folder, GIVEN_TEXT | {"max_size": size_of(uniform)})
    assert measured_kl(folder, chosen) < 0.8 * measured_kl(folder, uniform)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("llama", {"rounding": "nearest"}),
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {"rounding": "nearest"}),
        ("llama", {"exclude": ["*layers*", "lm_head"]}),
        ("llama-tied", {"exclude": "*layers*"}),
        (
            "mixtral",
            {"rounding": "nearest", "exclude": ["*attn*", "*embed*", "lm_head", "*layers.0.*"]},
        ),
    ],
    ids=["nearest", "feedback", "biases", "caps", "table", "tied table", "experts"],
)
def test_the_estimate_is_near_the_divergence(tmp_path, pack, measured_kl, case, options):
    folder = widened_folder(tmp_path / "tiny", case, 2)
    packed = pack(folder, GIVEN_TEXT | options | {"max_size": least_size(pack, folder, **options)})
    # On so few words, later layers make up for most of a solved layer's error, which the estimate
    # leaves out.
    least = 0.1 if (case, options) == ("llama", {}) else 0.6
    assert least < measured_kl(folder, packed) / estimate_of(packed) < 1.5


def test_overrides_and_exclusions_stay_as_given(pack, narrow):
    overrides = [
        {"match": "*0.mlp.up*", "type": "q4_1"},
        {"match": "*k_proj", "rounding": "nearest"},
    ]
    options = {"max_size": "1GB", "overrides": overrides, "exclude": "*0.mlp.down*"}
    packed = pack(narrow, GIVEN_TEXT | options)
    types = packed.types
    assert (types.pop("blk.0.ffn_up.weight"), types.pop("blk.0.ffn_down.weight")) == (
        "Q4_1",
        "BF16",
    )
    assert set(types.values()) == {"Q8_0", "F32"}
    assert packed.details["model.layers.0.self_attn.k_proj"] == "q8_0"
    assert packed.details["model.layers.0.self_attn.q_proj"] == "q8_0; GPTQ"


def test_a_blocks_experts_share_a_type(tmp_path, pack):
    folder = widened_folder(tmp_path / "tiny", "qwen3_moe", 2)
    given = [{"match": "*layers.0.mlp.experts.2.up_proj", "type": "q5_1"}]
    packed = pack(folder, GIVEN_TEXT | {"average_bits": 7, "overrides": given})
    assert packed.types["blk.0.ffn_up_exps.weight"] == "Q5_1"
    row = next(row for row in table_of(packed) if row["tensor"].endswith("1.mlp.experts.*.up_proj"))
    stack = packed.tensors["blk.1.ffn_up_exps.weight"]
    assert (row["type"].upper(), row["bytes"]) == (stack.tensor_type.name, stack.n_bytes)


@pytest.mark.parametrize("case", ["llama-tied", "mixtral"])
def test_any_rank_count_and_the_plain_recipe_give_one_file(tmp_path, wring, pack, case):
    folder = widened_folder(tmp_path / "tiny", case, 2)
    options = {"average_bits": 7, "own_text": 512}
    alone, shared = pack(folder, options), pack(folder, options, ranks=3)
    assert table_of(alone) == table_of(shared)
    assert alone.file.read_bytes() == shared.file.read_bytes()
    plain = wring("run", alone.output / "plain.yaml", "--output", "plain")
    assert lacks(plain.stderr, "measuring sensitivity")
    assert (tmp_path / "plain/model.gguf").read_bytes() == alone.file.read_bytes()


def test_max_drop_finds_a_small_file_that_keeps_it(tmp_path, pack, narrow):
    held_out = {"path": write_text(tmp_path / "tune.txt", 2), "sequence_length": 64}
    data = {"calibration": held_out | {"path": "corpus.txt"}, "tune": held_out, "eval": held_out}
    sizes = []
    for budget in (2e-3, 5e-4):
        packed = pack(narrow, GIVEN_TEXT | {"max_drop": budget}, data=data)
        kl = next(each for each in packed.report["metrics"] if each["name"] == "kl")["compressed"]
        assert 0.6 * budget < kl <= budget
        kept = [row["bytes"] for row in table_of(packed, "trials") if row["within_budget"]]
        assert size_of(packed) == min(kept)
        sizes.append(size_of(packed))
    assert sizes[0] < sizes[1]
    pack(narrow, GIVEN_TEXT | {"max_drop": 0}, status=3, output="missed")
    assert "even in the largest types" in (tmp_path / "missed/report.json").read_text()


def test_a_bench_sweeps_sizes_from_one_measurement(tmp_path, wring, write_recipe, pack, narrow):
    text = {"path": "corpus.txt", "sequence_length": 64}
    model = {"name": "tiny", "model": narrow, "format": "gguf", "default_gate": False}
    sizes = {
        "name": "sizes",
        "steps": [{"quantize_weights": {"own_text": 512}}],
        "sweep": {"steps.quantize_weights.average_bits": [7, 6, 8]},
    }
    matrix = {"models": [model | {"data": {"calibration": text, "eval": text}}], "recipes": [sizes]}
    done = wring("bench", write_recipe(matrix | {"output": "all", "timing": False}, "matrix.yaml"))
    assert done.stderr.count("measuring sensitivity:") == 1
    assert done.stderr.count("writing the model's own text:") == 1
    middle, small, large = json.loads((tmp_path / "all/report.json").read_text())["cases"]
    assert small["kl"] > middle["kl"] > large["kl"]
    alone = pack(narrow, {"average_bits": 8, "own_text": 512})
    assert (
        tmp_path / "all" / large["folder"] / "model.gguf"
    ).read_bytes() == alone.file.read_bytes()
    curve = re.search(r'<polyline points="([^"]+)"', (tmp_path / "all/report.html").read_text())[1]
    xs, ys = np.array(re.findall(r"[\d.]+", curve), float).reshape(3, 2).T
    assert (np.diff(xs) > 0).all() and (np.diff(ys) > 0).all()  # a page's y runs downwards


@pytest.mark.parametrize(
    ("options", "recipe", "message"),
    [
        ({"max_size": "85M"}, {}, "'85M' is not a size"),
        ({"max_size": "3,8GB"}, {}, "as in 85MB or 3.8GiB"),
        ({"max_size": "-1MB"}, {}, "is not a size"),
        ({"max_size": "1MB", "average_bits": 4}, {}, "the budget"),
        ({"max_size": "1MB"}, {"format": "onnx", "target": "tensorrt"}, "set `format: gguf`"),
        ({"max_size": "1MB", "type": "q4_0"}, {}, "`max_size` chooses the types"),
        ({"max_size": "1kB", "exclude": "lm_head"}, {}, "leave more layers to the step"),
        ({"max_size": "1MB", "own_text": 0}, {"data": {}}, "add `calibration: PATH`"),
    ],
)
def test_mistakes_name_their_remedy(pack, narrow, options, recipe, message):
    assert message in pack(narrow, options, status=2, **recipe)
