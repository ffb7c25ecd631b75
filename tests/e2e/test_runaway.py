"""A small model or a command takes bounded memory and time, and names cannot drive a terminal."""

import os
import re
import resource
import signal
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

GIBIBYTE = 1 << 30
# Each makes `big`, of at least 2 GB, from a few bytes.
EXPANDING = {
    "ConstantOfShape": "big = ConstantOfShape(square)",
    "ConstantOfShape vector": "v = ConstantOfShape(line) big = Add(v, v)",
    "Expand": "big = Expand(x, square)",
    "Tile": "big = Tile(x, square)",
    "Range": "r = Range(zero, count, one) big = Cast<to = 1>(r)",
    "Pad": "big = Pad(x, pads)",
    "Resize": 'big = Resize<mode = "linear">(x, "", scales)',
    "OneHot": "big = OneHot(zero, count, scales)",
    "channels": "c = ConstantOfShape(wide) m = MatMul(x, c) t = Transpose(c) big = MatMul(m, t)",
    "RandomUniform": "big = RandomUniform<shape = [30000, 30000]>()",
    "broadcast": "c = Expand(x, column) r = Transpose(c) big = Add(c, r)",
    "DFT": "u = Unsqueeze(x, last) big = DFT(u, samples)",
    "doubling": "d0 = Identity(scales) "
    + " ".join(f"d{n + 1} = Concat<axis = 0>(d{n}, d{n})" for n in range(30))
    + " big = Identity(d30)",
}
SIZES = {
    "square": [30000, 30000],
    "line": [900_000_000],
    "wide": [1, 900_000_000],
    "column": [30000, 1],
    "pads": [0, 0, 30000, 30000],
    "last": [2],
    "zero": 0,
    "one": 1,
    "count": 900_000_000,
    "samples": 1 << 28,
}


@pytest.fixture
def job(tmp_path, write_model, write_recipe):
    """job(nodes, **recipe) saves a model that makes y from x [1, 1], with data and a recipe."""

    def save(nodes, **recipe):
        weights = {name: np.array(value) for name, value in SIZES.items()}
        weights |= {"scales": np.float32([1, 9e8]), "w": np.float32([[2]]), "yes": np.array(True)}
        used = {name: value for name, value in weights.items() if re.search(rf"\b{name}\b", nodes)}
        write_model(f"g (float[1, 1] x) => (float[1, 1] y) {{ {nodes} }}", used)
        np.savez(tmp_path / "data.npz", x=np.float32([[1]]))
        data = {"calibration": "data.npz", "eval": "data.npz"}
        write_recipe({"model": "model.onnx", "output": "out", "data": data} | recipe)

    return save


@pytest.fixture
def frugal(start_wring):
    """frugal(*arguments, status) gives the messages, and fails if wring took 1 GiB."""

    def cap():  # so that a failure spares the machine
        if "ASAN_OPTIONS" not in os.environ and "TSAN_OPTIONS" not in os.environ:
            resource.setrlimit(resource.RLIMIT_DATA, (3 * GIBIBYTE, 3 * GIBIBYTE))

    def run(*arguments, status):
        process = start_wring(*arguments, preexec_fn=cap)
        messages = process.stderr.read()
        _, ending, usage = os.wait4(process.pid, 0)
        assert os.waitstatus_to_exitcode(ending) == status, messages
        assert usage.ru_maxrss * 1024 < GIBIBYTE
        return messages

    return run


@pytest.mark.parametrize("kind", EXPANDING)
def test_a_small_model_that_expands(job, frugal, kind):
    nodes = f"{EXPANDING[kind]} s = ReduceSum<keepdims = 0>(big) a = Add(x, s) y = MatMul(a, w)"
    job(nodes, steps=[{"quantize": {}}])
    refusal = r"node '.+' \(\w+\).*: it needs \d+ MiB, over the limit of (256|1024) MiB"
    assert re.search(refusal, frugal("check", "recipe.yaml", status=2))
    assert re.search(refusal, frugal("predict", "model.onnx", "data.npz", "o.npz", status=2))
    frugal("inspect", "model.onnx", status=0)
    frugal("convert", "model.onnx", "copy.onnx", status=0)


def test_a_branch_that_is_not_taken_may_be_of_any_size(job, frugal):
    job("""c = Less(x, x) y = If(c) <
        then_branch = t () => (float[1, 1] a) { big = ConstantOfShape(square) a = ReduceSum(big) },
        else_branch = e () => (float[1, 1] b) { b = Neg(x) }>""")
    frugal("run", "recipe.yaml", status=0)


def test_the_limits_grow_with_the_weights(tmp_path, wring, write_model):
    write_model(
        """g (float[1] x) => (float[1, 1] y) {
            big = Expand(w, shape)
            y = Slice(big, start, end)
        }""",
        {"w": np.ones((1, 1 << 22), np.float32), "shape": np.array([64, 1])}
        | {"start": np.array([0, 0]), "end": np.array([1, 1])},
    )
    np.savez(tmp_path / "in.npz", x=np.float32([1]))
    wring("predict", "model.onnx", "in.npz", "out.npz")
    assert np.load(tmp_path / "out.npz")["y"] == 1


def test_functions_that_each_call_the_next_twice(tmp_path, frugal):
    opsets = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    text = '<ir_version: 8, opset_import: ["" : 17, "local" : 1]>'
    text += "g (float[1] x) => (float[1] y) { y = local.f40(x) }"
    text += f"{opsets} f0 (a) => (b) {{ b = Neg(a) }}"
    for n in range(40):
        text += f"{opsets} f{n + 1} (a) => (b) {{ t = local.f{n}(a) b = local.f{n}(t) }}"
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    assert "over the limit of 64 MiB" in frugal("inspect", "model.onnx", status=2)


def loop(trips, condition):
    return f"""y = Loop({trips}, yes, x) <body = b (int64 i, bool go, float[1, 1] before)
        => (bool more, float[1, 1] after) {{ more = {condition} after = Identity(before) }}>"""


@pytest.mark.parametrize(
    "nodes",
    [loop('""', "Identity(go)"), loop("count", "Identity(go)"), loop('""', "Equal(i, i)")],
    ids=["while true", "counted", "computed"],
)
def test_a_loop_that_does_not_end(wring, job, nodes):
    job(nodes)
    message = wring("check", "recipe.yaml", status=2).stderr
    assert "(Loop)" in message and "within the limit of 1000001 iterations" in message


def test_a_loop_may_stop_long_before_its_trip_count(wring, job):
    job(loop("count", "Less(i, one)"))
    wring("check", "recipe.yaml")


def test_a_model_over_two_gibibytes(tmp_path, wring, job):
    job("y = Neg(x)")
    os.truncate(tmp_path / "model.onnx", 2 * GIBIBYTE)
    message = wring("inspect", "model.onnx", status=2).stderr
    assert "over the limit of 2 GiB" in message and "external data" in message


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid_file):
    try:
        stat = Path(f"/proc/{int(pid_file.read_text())}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True
    return stat.rpartition(")")[2].split()[0] == "Z"


# The sleeper's parent ends at once, so only its group ties it to the command.
HANGS = ["sh", "-c", "(sleep 100 & echo $! > pid.new); mv pid.new pid; sleep 100"]


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_command_that_hangs(tmp_path, wring, job, ranks):
    job("y = Neg(x)", evaluate={"command": HANGS, "timeout": 1})
    message = wring("run", "recipe.yaml", status=1, ranks=ranks, timeout=60).stderr
    assert "time limit of 1 s;" in message and "`timeout`" in message
    wait_for(lambda: has_ended(tmp_path / "pid"))


def test_a_command_ends_with_wring(tmp_path, start_wring, job):
    job("y = Neg(x)", evaluate={"command": HANGS})
    process = start_wring("run", "recipe.yaml")
    wait_for((tmp_path / "pid").exists)
    process.send_signal(signal.SIGKILL)
    wait_for(lambda: has_ended(tmp_path / "pid"))


def test_names_reach_no_terminal_as_escape_codes(tmp_path, wring, write_recipe, classifier):
    name, shown = "é\x1b[2J\x9b1m\x07\r", r"é\x1b[2J\x9b1m\x07\r"
    model = onnx.load(tmp_path / "model.onnx")
    model.graph.node[0].name = name
    model.graph.node.append(helper.make_node("Identity", ["scores"], [name + "out"]))
    model.graph.output[0].name = name + "out"
    onnx.save(model, tmp_path / f"{name}.onnx")
    command = ["sh", "-c", r"printf '\033[31m\233\n' >&2; echo 1"]
    recipe = classifier.recipe | {"model": f"{name}.onnx", "evaluate": {"command": command}}
    write_recipe(recipe | {"steps": [{"quantize": {"name": name}}]})

    run = wring("run", "recipe.yaml")
    assert r"\x1b[31m\x9b" in run.stderr
    for text in (
        run.stdout + run.stderr,
        (tmp_path / "out/wring.log").read_text(),
        wring("check", "recipe.yaml").stdout,
        wring("inspect", f"{name}.onnx").stdout,
        wring("convert", "model.onnx", f"{name}2.onnx").stdout,
        wring("inspect", f"{name}3.onnx", status=2).stderr,
    ):
        assert shown in text
        assert text.replace("\n", "").isprintable()
