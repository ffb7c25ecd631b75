"""GPTQ, AdaRound and pruning's repair, which go through a model once, segment by segment."""

import os

import numpy as np
import pytest
from quantized import normal
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught, result_in

GPTQ = {"quantize_weights": {"rounding": "gptq", "layers_per_round": 2}}
ADAROUND = {"quantize": {"rounding": "adaround", "layers_per_round": 2, "adaround_iterations": 2}}
PRUNE = {"prune": {"ratio": 0.25}}


@pytest.fixture
def blocks(tmp_path, write_model):
    """blocks(width) gives a recipe with no steps, for three residual blocks."""

    def write(width):
        nodes = " ".join(
            f"u{at} = MatMul(x{at}, up{at}) r{at} = Relu(u{at}) d{at} = Gemm(r{at}, down{at}) "
            f"x{at + 1} = Add(d{at}, x{at})"
            for at in range(3)
        )
        model = write_model(
            f"g (float[N, {width}] x0) => (float[N, {width}] x3) {{ {nodes} }}",
            {f"{name}{at}": (width, width) for name in ("up", "down") for at in range(3)},
        )
        np.save(tmp_path / "data.npy", normal(96, width))
        split = {"path": "data.npy", "batch_size": 16}
        return {
            "model": model,
            "output": "out",
            "threads": 1,
            "data": {"calibration": split, "eval": split},
            "default_gate": False,
        }

    return write


@pytest.mark.parametrize(
    ("step", "width", "bar"),
    [(GPTQ, 256, "solving: 6"), (ADAROUND, 16, "solving: 6"), (PRUNE, 16, "repairing: 3")],
    ids=["gptq", "adaround", "prune"],
)
def test_it_shows_one_bar_and_goes_on_at_any_rank_count(
    tmp_path, wring, write_recipe, blocks, step, width, bar
):
    recipe = blocks(width) | {"steps": [step], "metrics": [{"metric": "cosine"}]}
    catching = {"metrics": [*recipe["metrics"], KEEP_A_COPY], "checkpoint": AT_EVERY_CHANCE}
    lines = wring("run", write_recipe(recipe | catching), ranks=2).stderr.splitlines()
    start = lines.index(f"{bar} layers on 6 batches")
    assert lines[start + 1].startswith(("measuring rounding errors:", "checking:", "evaluating:"))

    caught, expected = Caught.after_run(tmp_path), result_in(tmp_path / "out")
    write_recipe(recipe)
    for place, ranks in zip(caught.spread(4, step=1), [None, None, 3, None], strict=True):
        caught.put_back(place, tmp_path / "out")
        messages = wring("run", "recipe.yaml", "--set", "threads=2", ranks=ranks).stderr
        assert "resuming from" in messages
        assert result_in(tmp_path / "out") == expected


def test_without_a_temporary_folder_weights_stay_in_memory(tmp_path, wring, write_recipe, blocks):
    recipe = write_recipe(blocks(256) | {"steps": [GPTQ]})
    wring("run", recipe)
    expected = (tmp_path / "out/model.onnx").read_bytes()
    result = wring("run", recipe, "--fresh", env=os.environ | {"TMPDIR": str(tmp_path / "gone")})
    assert result.stderr.count("stay in memory") == 1 and "set TMPDIR" in result.stderr
    assert (tmp_path / "out/model.onnx").read_bytes() == expected


def test_solved_layers_are_written_once_for_all_checkpoints(tmp_path, wring, write_recipe, blocks):
    recipe = blocks(640) | {"steps": [GPTQ], "metrics": [{"metric": "cosine"}]}
    catching = {"metrics": [*recipe["metrics"], KEEP_A_COPY], "checkpoint": AT_EVERY_CHANCE}
    wring("run", write_recipe(recipe | catching))
    caught, expected = Caught.after_run(tmp_path), result_in(tmp_path / "out")
    results = [name for name in caught.names if name.startswith("result")]
    assert len(results) == len(set(results)) >= 1
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-1.checkpoint"]

    place = caught.names.index(results[0]) + 1
    sizes = [(caught.kept / caught.names[at]).stat().st_size for at in (place - 1, place)]
    assert sizes[0] > 4 * 640 * 640 > 10 * sizes[1]
    for is_lost in (False, True):
        caught.put_back(place, tmp_path / "out")
        if is_lost:
            (tmp_path / "out/checkpoints" / results[0]).unlink()
        log = wring("run", write_recipe(recipe), ranks=2).stderr
        assert (caught.names[place] in log) != is_lost
        assert result_in(tmp_path / "out") == expected
