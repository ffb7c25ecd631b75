"""Going on from a checkpoint gives the uninterrupted result."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from held_job import METRIC, ranks_in, wait_until_held
from packing import widened_folder, write_text
from quantized import normal
from resuming import AT_EVERY_CHANCE, KEEP_A_COPY, Caught, result_in, reused_in
from wording import lacks

TRAINING = {"iterations": 12, "tune_every": 4, "log_every": 5, "learning_rate": 0.001}


@pytest.fixture
def recipe(tmp_path, resnet):
    model, inputs = resnet
    np.savez(tmp_path / "data.npz", **inputs, labels=np.arange(32) % 10)
    split = {"path": "data.npz", "batch_size": 2}
    data = {"calibration": split, "tune": split, "eval": split}
    data["train"] = {"path": "data.npz", "batch_size": 6, "augment": ["flip"]}
    return {"model": model, "output": "out", "threads": 1, "data": data, "default_gate": False}


@pytest.fixture
def catch(tmp_path, wring, write_recipe):
    """catch(recipe, ranks, status) runs it, and leaves the plain recipe in recipe.yaml."""

    def run(recipe, ranks=None, status=0):
        recipe = {"metrics": [{"metric": "top1"}]} | recipe
        catching = {"metrics": [*recipe["metrics"], KEEP_A_COPY], "checkpoint": AT_EVERY_CHANCE}
        wring("run", write_recipe(recipe | catching), ranks=ranks, status=status)
        write_recipe(recipe)
        return Caught.after_run(tmp_path), result_in(tmp_path / "out")

    return run


@pytest.mark.parametrize(
    "step",
    [
        {"quantize": {"calibrator": "avg"}},
        {"quantize": {"weight_bits": 4, "rounding": "adaround"}},
        {"quantize": {"weight_bits": 3, "max_drop": 0}},
        {"quantize_weights": {"rounding": "gptq", "block": 16}},
        {"prune": {"keep_macs": 0.5, "criterion": "taylor", "allocation": "sensitivity"}},
        {"search": {"keep_macs": 0.5, "trials": 8, "round": 4}},
    ],
    ids=["calibration", "adaround", "max_drop", "gptq", "prune", "search"],
)
def test_a_step_goes_on_at_another_rank_count(tmp_path, wring, recipe, catch, step):
    caught, expected = catch(recipe | {"steps": [step]}, ranks=2)
    for place, ranks in zip(caught.spread(4, step=1), [None, 3, None, None], strict=False):
        caught.put_back(place, tmp_path / "out")
        messages = wring("run", "recipe.yaml", "--set", "threads=2", ranks=ranks).stderr
        assert f"resuming from {tmp_path}/out/checkpoints/{caught.names[place]}" in messages
        assert result_in(tmp_path / "out") == expected


def test_finished_batches_and_passes_are_not_read_again(tmp_path, wring, recipe, catch):
    steps = [{"search": {"keep_macs": 0.5, "trials": 8, "round": 4}}, {"quantize": {}}]
    caught, expected = catch(recipe | {"steps": steps}, ranks=2)
    caught.put_back(caught.names.index("step-1.checkpoint") - 1, tmp_path / "out")
    assert lacks(wring("run", "recipe.yaml").stderr, "searching")
    caught.put_back(caught.last_before("choosing ranges"), tmp_path / "out")
    assert "16 batches, going on after" in wring("run", "recipe.yaml").stderr
    assert (result_in(tmp_path / "out"), reused_in(tmp_path / "out")) == (expected, [True, False])
    assert "searching:" in (tmp_path / "out/wring.log").read_text()


@pytest.mark.parametrize(
    "steps",
    [
        [{"train": TRAINING | {"batch_norm": "sync", "optimizer": "sgd", "accumulate": 2}}],
        [{"sparsify": TRAINING | {"ratio": 0.6, "rounds": 3}}],
        *(
            [{"quantize": {}}, {"train": TRAINING | ranges}]
            for ranges in (
                {"activation_ranges": "moving_average_abs_max", "weight_ranges": "abs_max"},
                {"activation_ranges": "range_abs_max", "window_size": 3},
            )
        ),
    ],
    ids=["batch_norm", "masks", "moving_average", "window"],
)
@pytest.mark.parametrize("tunes", [False, True])
def test_training_goes_on_with_all_its_state(tmp_path, wring, recipe, catch, steps, tunes):
    if not tunes:
        del recipe["data"]["tune"]
        steps = json.loads(json.dumps(steps).replace('"tune_every": 4, ', ""))
    caught, expected = catch(recipe | {"steps": steps})
    for place in caught.spread(5, step=len(steps)):
        caught.put_back(place, tmp_path / "out")
        assert "training: going on after step" in wring("run", "recipe.yaml").stderr
        assert result_in(tmp_path / "out") == expected


def test_trials_of_the_rate_go_on(tmp_path, wring, recipe, catch):
    del recipe["data"]["tune"]
    distill = {"iterations": 4, "activation_ranges": "moving_average_abs_max"}
    caught, expected = catch(recipe | {"steps": [{"quantize": {}}, {"distill": distill}]})
    messages = []
    for place in [*caught.spread(4, step=2), caught.last_before("a trial of")]:
        caught.put_back(place, tmp_path / "out")
        messages.append(wring("run", "recipe.yaml").stderr)
        assert result_in(tmp_path / "out") == expected
    assert any("trying a rate: going on after step" in each for each in messages)
    assert messages[-1].count("a trial of") == 1


def test_tables_go_on_with_their_rows(tmp_path, wring, write_model, catch):
    model = write_model(
        "g (int64[N] id) => (float[N, 1] y) { row = Gather(table, id) y = MatMul(row, w) }",
        {"table": (50, 4), "w": (4, 1)},
    )
    np.savez(tmp_path / "data.npz", id=np.arange(40) % 17, labels=normal(40, 1))
    data = {"train": {"path": "data.npz", "batch_size": 4}, "eval": "data.npz"}
    recipe = {"model": model, "output": "out", "data": data, "metrics": [{"metric": "rmse"}]}
    caught, expected = catch(
        recipe | {"steps": [{"train": {"loss": "mse", "learning_rate": 0.001}}]}
    )
    caught.put_back(*caught.spread(1, step=1), tmp_path / "out")
    assert "going on after step 5" in wring("run", "recipe.yaml").stderr
    assert result_in(tmp_path / "out") == expected


def test_a_step_that_went_wrong_is_taken_back_after_resuming(tmp_path, wring, recipe, catch):
    arrays = dict(np.load(tmp_path / "data.npz"))
    arrays["x"][20] = np.nan
    np.savez(tmp_path / "spoilt.npz", **arrays)
    recipe["data"] = {
        "train": {"path": "spoilt.npz", "batch_size": 6, "shuffle": False},
        "eval": "data.npz",
    }
    caught, expected = catch(recipe | {"steps": [{"train": {"learning_rate": 0.001}}]}, status=1)
    caught.put_back(caught.names.index("step-1.checkpoint") - 1, tmp_path / "out")
    assert "going on after step 3" in wring("run", "recipe.yaml", status=1).stderr
    assert result_in(tmp_path / "out") == expected


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_training_goes_on_at_another_rank_count(tmp_path, wring, recipe, catch, precision):
    del recipe["data"]["tune"]
    train = {"iterations": 8, "learning_rate": 0.001, "batch_norm": "sync", "micro_batch": 1}
    caught, expected = catch(
        recipe | {"steps": [{"train": train}], "precision": precision}, ranks=2
    )
    for place, ranks in zip(caught.spread(2, step=1), (5, None), strict=True):
        caught.put_back(place, tmp_path / "out")
        assert "going on after step" in wring("run", "recipe.yaml", ranks=ranks).stderr
        assert result_in(tmp_path / "out") == expected


def wait_for_checkpoint(process, output, known=()):
    while not set(output.glob("checkpoints/*.checkpoint")) - set(known):
        assert process.poll() is None, process.communicate()
        time.sleep(0.002)


def kill_all(process):
    """SIGKILL to mpirun and its ranks, which are in its session and in groups of their own."""
    subprocess.run(["pkill", "-KILL", "-s", str(process.pid)], check=False)
    process.communicate()
    while subprocess.run(["pkill", "-0", "-r", "RSD", "-s", str(process.pid)]).returncode == 0:
        time.sleep(0.01)


@pytest.fixture
def chain(recipe):
    steps = [{"prune": {"keep_macs": 0.6}}, {"distill": {"iterations": 60}}, {"quantize": {}}]
    return recipe | {"steps": [*steps, {"train": {"iterations": 60}}], "checkpoint": "10ms"}


def test_a_chain_survives_sigkill(tmp_path, wring, start_wring, write_recipe, chain):
    wring("run", write_recipe(chain), "--output", "whole", ranks=2)
    moments, output = random.Random(0), tmp_path / "out"
    for ranks in (3, None, 2, 3):
        known = list(output.glob("checkpoints/*"))
        process = start_wring("run", "recipe.yaml", ranks=ranks)
        wait_for_checkpoint(process, output, known)
        time.sleep(moments.uniform(0, 0.03))
        kill_all(process)
    assert not (output / "report.json").exists()
    assert lacks(wring("run", "recipe.yaml", ranks=2).stderr, "warning")
    assert result_in(output) == result_in(tmp_path / "whole")
    assert {path.stem for path in output.glob("checkpoints/*")} == {f"step-{n}" for n in "1234"}


@pytest.fixture(params=["llama", "mixtral"])
def packing(request, tmp_path):
    text = {"path": write_text(tmp_path / "corpus.txt", 0), "sequence_length": 64}
    return {
        "model": widened_folder(tmp_path / "tiny", request.param, 2),
        "format": "gguf",
        "output": "out",
        "data": {"calibration": text, "eval": text},
        "steps": [{"quantize_weights": {"bits": 4}}],
        "metrics": [{"metric": "perplexity"}],
        "default_gate": False,
    }


def test_packing_goes_on_at_another_rank_count(tmp_path, wring, packing, catch):
    caught, expected = catch(packing, ranks=2)
    for place, ranks in zip(caught.spread(4, step=1), [None, 5, None, None], strict=True):
        caught.put_back(place, tmp_path / "out")
        assert "resuming from" in wring("run", "recipe.yaml", ranks=ranks).stderr
        assert result_in(tmp_path / "out") == expected


@pytest.mark.parametrize("packing", ["llama"], indirect=True)
def test_a_choice_of_types_goes_on(tmp_path, wring, packing, catch):
    steps = [{"quantize_weights": {"average_bits": 7, "own_text": 512}}]
    caught, expected = catch(packing | {"steps": steps, "threads": 1})
    measuring, solving = (caught.last_before(words) for words in ("trying types:", "solving:"))
    for place, ranks in ((measuring // 2, None), (measuring, 2), (solving, None)):
        caught.put_back(place, tmp_path / "out")
        messages = wring("run", "recipe.yaml", ranks=ranks).stderr
        assert "resuming from" in messages
        assert result_in(tmp_path / "out") == expected
    assert lacks(messages, "measuring sensitivity")


def test_packing_survives_sigkill_and_sigusr1(tmp_path, wring, start_wring, write_recipe, packing):
    wring("run", write_recipe(packing), "--output", "whole")
    write_recipe(packing | {"checkpoint": AT_EVERY_CHANCE})
    output = tmp_path / "out"
    process = start_wring("run", "recipe.yaml", ranks=2)
    wait_for_checkpoint(process, output)
    kill_all(process)
    known = list(output.glob("checkpoints/*"))
    process = start_wring("run", "recipe.yaml")
    wait_for_checkpoint(process, output, known)
    process.send_signal(signal.SIGUSR1)
    process.communicate(timeout=60)
    assert process.returncode == 75
    assert "resuming from" in wring("run", write_recipe(packing)).stderr
    assert result_in(output) == result_in(tmp_path / "whole")


@pytest.mark.parametrize("ranks", [None, 2])
def test_sigusr1_checkpoints_and_exits_75(tmp_path, wring, start_wring, write_recipe, chain, ranks):
    chain["steps"][1:] = [{"distill": {"iterations": 300}}]
    del chain["checkpoint"]
    wring("run", write_recipe(chain), "--output", "whole", ranks=ranks)
    process = start_wring("run", "recipe.yaml", ranks=ranks)
    next(line for line in process.stderr if line.startswith("training: 300 steps"))
    process.send_signal(signal.SIGUSR1)
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout) == (75, "")
    assert stderr.endswith("run the same command again to go on\n")
    assert list((tmp_path / "out").iterdir()) == [tmp_path / "out/checkpoints"]
    assert "training: going on after step" in wring("run", "recipe.yaml", ranks=ranks).stderr
    assert result_in(tmp_path / "out") == result_in(tmp_path / "whole")


@pytest.fixture
def start_held(tmp_path, start_wring, write_recipe, classifier):
    """start_held(command, ranks, **keys) gives a job that is in its `command` metric."""

    def start(command, ranks, **keys):
        recipe = classifier.recipe | {"evaluate": {"command": command}} | keys
        process = start_wring("run", write_recipe(recipe), ranks=ranks)
        wait_until_held(tmp_path, process)
        return process

    return start


# A shell clears the signal mask that it inherits, and Python keeps it.
@pytest.mark.parametrize(
    "command",
    [
        ["sh", "-c", METRIC],
        [sys.executable, "-Sc", "import time; open('held', 'w'); time.sleep(90)"],
    ],
    ids=["shell", "python"],
)
def test_sigusr1_through_mpirun_waits_for_no_command(tmp_path, start_held, command):
    process = start_held(command, ranks=2)
    process.send_signal(signal.SIGUSR1)
    assert lacks(process.communicate(timeout=60)[1], "error")
    assert process.returncode == 75
    assert list((tmp_path / "out").iterdir()) == [tmp_path / "out/checkpoints"]


def test_sigusr1_to_one_rank_counts_after_a_command(tmp_path, wring, start_held):
    process = start_held(["sh", "-c", METRIC], ranks=2)
    os.kill(ranks_in(tmp_path)[1], signal.SIGUSR1)
    (tmp_path / "released").touch()
    assert process.wait(timeout=60) == 75
    assert lacks(wring("run", "recipe.yaml").stderr, "evaluating")


def test_sigusr1_spares_a_command_if_checkpoints_are_off(tmp_path, start_held):
    process = start_held(["sh", "-c", METRIC], ranks=None, checkpoint=False)
    os.killpg(process.pid, signal.SIGUSR1)
    (tmp_path / "released").touch()
    assert process.wait(timeout=60) == 0


def test_sigusr1_stops_a_matrix_too(tmp_path, wring, start_wring, write_recipe, recipe):
    steps = [{"quantize": {}}, {"train": {"iterations": 400}}]
    matrix = {
        "output": "out",
        "timing": False,
        "models": [{"name": "m", "model": recipe["model"], "data": recipe["data"], "threads": 1}],
        "recipes": [{"name": "int8", "steps": steps[:1]}, {"name": "qat", "steps": steps}],
    }
    matrix["models"][0]["default_gate"] = False
    process = start_wring("bench", write_recipe(matrix))
    next(line for line in process.stderr if line.startswith("training: 400 steps"))
    process.send_signal(signal.SIGUSR1)
    assert process.wait(timeout=60) == 75
    messages = wring("bench", "recipe.yaml").stderr
    assert "training: going on after step" in messages
    assert lacks(messages, "calibrating")
    assert not list(tmp_path.glob("out/**/*.checkpoint"))
