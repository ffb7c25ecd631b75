"""What `check` foretells of a language model's job, and the refusal of one that cannot fit."""

import json
import re
import resource
import subprocess

import pytest
from checkout import BUILD, SANITIZER
from wording import lacks

UNITS = {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9}


@pytest.fixture
def recipe(tmp_path):
    """Four copies of its logits take 537 MB for each thread."""
    sizes = ["1", "256", "512", "4", "2", "32768"]
    subprocess.run([BUILD / "tests/seeded_llama", tmp_path / "llama", *sizes], check=True)
    text = {"path": "llama/text.txt", "sequence_length": 1024, "limit": 8, "batch_size": 1}
    return {
        "model": "llama",
        "format": "gguf",
        "output": "out",
        "threads": 1,
        "data": {"calibration": text | {"limit": 2}, "eval": text},
        "steps": [{"quantize_weights": {"type": "q4_0", "own_text": False}}],
    }


def amounts(plan, row):
    line = re.search(rf"^{row} +about .*", plan, re.MULTILINE)[0]
    return [float(number) * UNITS[unit] for number, unit in re.findall(r"([\d.]+) (.?B)", line)]


def limit_of(megabytes):
    return lambda: resource.setrlimit(resource.RLIMIT_DATA, (megabytes * 10**6,) * 2)


def test_memory_follows_the_threads_and_disk_the_result(tmp_path, wring, write_recipe, recipe):
    one, four = (wring("check", write_recipe(recipe | {"threads": n})).stdout for n in (1, 4))
    assert amounts(four, "memory")[0] - amounts(one, "memory")[0] == pytest.approx(1.6e9, rel=0.1)
    assert re.search(r"^time +about \d+ s$", one, re.MULTILINE)

    del recipe["data"]["eval"]
    recipe["data"]["calibration"]["sequence_length"] = 64
    path = write_recipe(recipe | {"checkpoint": False, "default_gate": False})
    foretold = amounts(wring("check", path).stdout, "disk")[0]
    wring("run", path)
    assert foretold == pytest.approx((tmp_path / "out/model.gguf").stat().st_size, rel=0.1)


def test_smoothed_weights_count_as_temporary_files(tmp_path, wring, write_recipe, recipe):
    """Every matrix of a block is changed once, and those that make values or gated inputs twice."""
    config = json.loads((tmp_path / "llama/config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    of_keys = width * config["num_key_value_heads"] // config["num_attention_heads"]
    copied = 2 * config["num_hidden_layers"] * width * (2 * width + 3 * of_keys + 4 * inner)
    recipe["data"]["calibration"]["sequence_length"] = 64

    def temporary(smooth):
        keys = {
            "format": "safetensors",
            "steps": [{"quantize": {"smooth": smooth, "own_text": False}}],
        }
        return amounts(wring("check", write_recipe(recipe | keys)).stdout, "disk")[1]

    assert temporary(True) - temporary(False) == pytest.approx(copied, rel=0.05)


@pytest.mark.skipif(bool(SANITIZER), reason="a sanitizer reserves terabytes")
@pytest.mark.parametrize("command", ["check", "run"])
def test_too_little_memory_is_refused_before_any_work(
    tmp_path, wring, write_recipe, recipe, command
):
    path = write_recipe(recipe | {"threads": 8})
    message = wring(command, path, status=2, preexec_fn=limit_of(1500)).stderr
    assert re.search(
        r"cannot fit: it needs about [\d.]+ GB of memory .*has 1.5 GB.*`threads`", message
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(bool(SANITIZER), reason="a sanitizer reserves terabytes")
def test_a_narrow_miss_is_only_warned_of(wring, write_recipe, recipe):
    path = write_recipe(recipe | {"threads": 4})
    needed = round(amounts(wring("check", path).stdout, "memory")[0] / 1e6)
    assert "may not fit" in wring("check", path, preexec_fn=limit_of(needed - 100)).stderr
    assert lacks(wring("check", path, preexec_fn=limit_of(needed + 100)).stderr, "may not fit")


@pytest.mark.parametrize(
    ("small", "sequences", "verdict"),
    [("output", 2, "cannot"), ("TMPDIR", 2, "may not"), ("TMPDIR", 128, "cannot")],
)
def test_a_small_disk_is_told_of(tmp_path, write_recipe, recipe, small, sequences, verdict):
    """Packed weights can stay in memory, but many tokens' activations cannot."""
    (tmp_path / "llama/text.txt").write_text((tmp_path / "llama/text.txt").read_text() * 4)
    recipe["data"]["calibration"]["limit"] = sequences
    (tmp_path / "small").mkdir()
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mounting += ['mount -t tmpfs -o size=1m small small && exec "$@"', "sh"]
    if subprocess.run([*mounting, "true"], cwd=tmp_path, check=False).returncode != 0:
        pytest.skip("this machine does not let a process mount a file system of its own")
    path = write_recipe(recipe | ({"output": "small/new/out"} if small == "output" else {}))
    temporary = tmp_path / ("small" if small == "TMPDIR" else "")
    command = [*mounting, "env", f"TMPDIR={temporary}", BUILD / "wring", "check", path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == (2 if verdict == "cannot" else 0)
    assert re.search(rf"{verdict} fit: .*/small.*, and has [\d.]+ [kM]B; .*{small}", done.stderr)


def test_a_job_with_a_step_that_cannot_tell_gets_no_forecast(wring, write_recipe, recipe):
    recipe["steps"] = [{"quantize_weights": {"average_bits": 6}}]
    assert not re.search(r"^(memory|disk|time) ", wring("check", write_recipe(recipe)).stdout, re.M)
