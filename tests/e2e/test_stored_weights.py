"""`quantize` stores in eight bits what no integer kernel takes, and stores shared weights once."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from quantized import normal, run_model, sqnr


def share(result):
    return result.path.stat().st_size / result.original.stat().st_size


def large_constants(result, dtype):
    return [x for x in result.constants.values() if x.dtype == dtype and x.size >= 1024]


@pytest.fixture
def predict(tmp_path, wring):
    """predict(model, inputs) gives the output `y`, as wring computes it."""

    def run(model, inputs):
        np.savez(tmp_path / "in.npz", **inputs)
        wring("predict", model, "in.npz", "predicted.npz")
        with np.load(tmp_path / "predicted.npz") as outputs:
            values = outputs["y"]
        (tmp_path / "predicted.npz").unlink()
        return values

    return run


def recurrent(write_model, op, size, direction="forward"):
    gates, directions = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], 1 + (direction == "bidirectional")
    rows = gates * size
    model = write_model(
        f"""m (float[N, 6, 64] x) => (float[N, 8] y) {{
            t = Transpose<perm = [1, 0, 2]>(x)
            [cell] h = {op}<hidden_size = {size}, direction = "{direction}">(t, w, r, b)
            m = ReduceMean<axes = [0, 1], keepdims = 0>(h)
            [head] y = MatMul(m, v)
        }}""",
        {
            "w": normal(directions, rows, 64, seed=1) / 10,
            "r": normal(directions, rows, size, seed=2) / 10,
            "b": (directions, 2 * rows),
            "v": (size, 8),
        },
    )
    return model, {"x": normal(16, 6, 64)}


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_recurrent_weights_take_a_byte_each(quantize, write_model, predict, op):
    result = quantize(*recurrent(write_model, op, 48, "bidirectional"))
    assert share(result) < 0.4
    assert result.sqnr({"x": normal(8, 6, 64, seed=5)}) > 30
    assert result.layers["cell"]["detail"].startswith("float activations; weights within ±127")
    assert result.count(op) == 1
    assert result.count("Cast", "Mul", "DequantizeLinear") == 0  # all is folded at load
    assert sqnr(run_model(result.path, result.inputs)[0], predict(result.path, result.inputs)) > 60


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_a_wide_lstm_runs_in_integers_as_simulated(quantize, write_model, predict, direction):
    result = quantize(*recurrent(write_model, "LSTM", 64, direction), {"exclude": ["head"]})
    assert result.count("DynamicQuantizeLSTM") == 1
    assert share(result) < 0.35
    assert max(np.abs(x).max() for x in large_constants(result, np.int8)) == 64  # no saturation
    assert 30 < result.sqnr() < 50
    assert sqnr(run_model(result.path, result.inputs)[0], predict(result.path, result.inputs)) > 65


def test_only_targets_with_an_integer_lstm_get_one(quantize, write_model):
    result = quantize(*recurrent(write_model, "LSTM", 64), target="openvino")
    assert [node.op_type for node in result.nodes.values() if node.domain] == []
    assert share(result) < 0.35


@pytest.mark.parametrize("target", ["tensorrt", "paddle"])
def test_a_target_that_cannot_hold_them_says_so(quantize, write_model, target):
    result = quantize(*recurrent(write_model, "LSTM", 64), target=target)
    assert not result.layers["cell"]["compressed"]
    assert f"{target} takes 8-bit weights only for" in result.layers["cell"]["detail"]
    assert len(large_constants(result, np.float32)) == 2


@pytest.mark.parametrize("options", [{"exclude": ["cell"]}, {"ops": ["MatMul"]}])
def test_exclude_and_ops_keep_weights_float(quantize, write_model, options):
    result = quantize(*recurrent(write_model, "LSTM", 64), options)
    assert not result.layers["cell"]["compressed"]
    assert len(large_constants(result, np.float32)) == 2


@pytest.mark.parametrize("groups", [1, 2])
def test_a_float_layer_between_integer_ones_is_as_simulated(quantize, write_model, predict, groups):
    model = write_model(
        f"""m (float[N, 4, 6, 6] x) => (float[N, 4, 8, 8] y) {{
            a = Conv(x, w1)
            [up] b = ConvTranspose<group = {groups}>(a, w2)
            y = Conv(b, w3)
        }}""",
        {"w1": (16, 4, 1, 1), "w2": (16, 16 // groups, 3, 3), "w3": (4, 16, 1, 1)},
    )
    result = quantize(model, {"x": normal(8, 4, 6, 6)})
    assert "weights within ±127, per channel; onnxruntime has no" in result.layers["up"]["detail"]
    assert large_constants(result, np.float32) == []
    assert (result.count("QLinearConv"), result.count("Cast", "Mul")) == (2, 0)
    assert sqnr(run_model(result.path, result.inputs)[0], predict(result.path, result.inputs)) > 50


@pytest.mark.parametrize(("equation", "axis"), [("ni,io->no", 1), ("...i, oi -> ...o", 0)])
def test_an_einsum_has_a_scale_for_each_output(quantize, write_model, equation, axis):
    gains = np.logspace(-3, 0, 64, dtype=np.float32)
    model = write_model(
        f'm (float[N, 64] x) => (float[N, 64] y) {{ y = Einsum<equation = "{equation}">(x, w) }}',
        {"w": normal(64, 64) * np.expand_dims(gains, 1 - axis)},
    )
    result = quantize(model, {"x": normal(16, 64, seed=1)})
    (expected,), (got,) = (run_model(path, result.inputs) for path in (model, result.path))
    assert sqnr(expected / gains, got / gains) > 40
    assert share(result) < 0.35


def test_a_branch_that_calibration_never_took_shrinks(quantize, write_model):
    model = write_model(
        """m (float[N, 64] x, bool[1] c) => (float[N, 64] y) {
            y = If(c) <
                then_branch = a () => (float[N, 64] p) { [seen] p = MatMul(x, w) },
                else_branch = b () => (float[N, 64] q) { [unseen] q = MatMul(x, v) }
            >
        }""",
        {"w": (64, 64), "v": (64, 64)},
    )
    x = normal(16, 64)
    result = quantize(model, [{"x": x, "c": np.array([True])}])
    assert result.layers["unseen"]["detail"].startswith("float activations")
    assert share(result) < 0.35
    assert result.count("MatMulNBits") == 0  # which would round its input
    assert result.sqnr({"x": x * 100, "c": np.array([False])}) > 40


@pytest.mark.parametrize(("shape", "axis"), [((64, 32), 0), ((32, 64), -1), ((64, 4, 8), 0)])
def test_a_table_is_looked_up_as_codes(quantize, write_model, shape, axis):
    table = np.moveaxis(normal(*shape), axis, 0)
    table = np.moveaxis((table.T * np.logspace(-3, 0, 64, dtype=np.float32)).T, 0, axis)
    rank = ", ".join("?" * (len(shape) + 1))
    model = write_model(
        f"""m (int64[N, 8] ids) => (float[{rank}] y) {{
            [lookup] y = Gather<axis = {axis}>(t, ids)
        }}""",
        {"t": np.ascontiguousarray(table)},
    )
    ids = {"ids": np.arange(-32, 32).reshape(8, 8)}
    result = quantize(model, ids, data={"calibration": calibration(model, ids)})
    assert result.constants[result.nodes["lookup"].input[0]].dtype == np.int8
    rest = tuple(a for a in range(len(shape)) if a != axis % len(shape))
    step = np.abs(table).max(rest, keepdims=True) / np.float32(127)
    expected = np.take(np.round(table / step) * step, ids["ids"], axis)
    np.testing.assert_array_equal(run_model(result.path, ids)[0], expected)


def calibration(model, inputs):
    np.savez(model.with_name("calibration.npz"), **inputs)
    return model.with_name("calibration.npz")


def test_a_weight_that_something_else_reads_stays_float(quantize, write_model):
    model = write_model(
        """m (int64[N] ids) => (float[N, 8] y) {
            [lookup] e = Gather(t, ids)
            [other] near = Mul(e, e)
            u = Unsqueeze(near, one)
            [compare] d = Sub(u, t)
            s = ReduceMean<axes = [1], keepdims = 0>(d)
            y = MatMul(s, w)
        }""",
        {"t": (64, 32), "w": (32, 8), "one": np.array([1])},
    )
    result = quantize(model, {"ids": np.arange(16)})
    assert "'compare' (Sub) also reads its weights" in result.layers["lookup"]["detail"]
    assert large_constants(result, np.int8) == []


@pytest.fixture
def merged_decoder(write_model):
    """A step with a cache and one without, in two branches, whose heads are tied to the table."""

    def branch(side, memory):
        return f"""{side} () => (float[N, T, 256] {side}y, float[N, S, 64] {side}m) {{
            [{side}_lookup] {side}e = Gather(table, ids)
            {side}q = MatMul({side}e, wq)
            {side}k = MatMul({side}e, wk)
            {side}m = {memory}
            {side}t = Transpose<perm = [0, 2, 1]>({side}m)
            {side}s = MatMul({side}q, {side}t)
            {side}p = Softmax({side}s)
            {side}c = MatMul({side}p, {side}m)
            {side}o = MatMul({side}c, wo)
            {side}h = Add({side}e, {side}o)
            {side}w = Transpose(table)
            [{side}_head] {side}y = MatMul({side}h, {side}w)
        }}"""

    model = write_model(
        f"""m (int64[N, T] ids, float[N, P, 64] past, bool[1] cached)
            => (float[N, T, 256] y, float[N, S, 64] present) {{
            y, present = If(cached) <
                then_branch = {branch("next", "Concat<axis = 1>(past, nextk)")},
                else_branch = {branch("first", "Identity(firstk)")}
            >
        }}""",
        # A loud column, which smoothing would otherwise move into the heads.
        {"table": normal(256, 64) * np.float32([1.5] + [0.3] * 63)}
        | dict.fromkeys(["wq", "wk", "wo"], (64, 64)),
    )

    def batch(number):
        cached = number % 2
        return {
            "ids": np.random.default_rng(number).integers(0, 256, (4, 1 if cached else 6)),
            "past": normal(4, 6 * cached, 64, seed=number) * 0.3,
            "cached": np.array([bool(cached)]),
        }

    return model, [batch(number) for number in range(18)]


@pytest.mark.parametrize("options", [{}, {"smooth": 0.5}, {"activations": "dynamic"}])
def test_a_merged_decoder_holds_each_weight_once(quantize, merged_decoder, options):
    model, batches = merged_decoder
    result = quantize(model, batches[:16], options)
    assert sorted(x.size for x in large_constants(result, np.int8)) == [4096] * 3 + [16384]
    assert share(result) <= 0.4
    assert result.integer_products + result.count("DynamicQuantizeMatMul") == 8
    assert result.count("Transpose") <= 2  # the keys'; the heads' are folded
    assert min(result.sqnr(batch) for batch in batches[16:]) > 25


def test_an_unseen_branch_reads_the_codes_of_the_other(quantize, merged_decoder):
    model, batches = merged_decoder
    result = quantize(model, batches[:16:2])
    assert len(large_constants(result, np.int8)) == 4
    assert large_constants(result, np.float32) == []
    assert result.sqnr(batches[17]) > 25


def test_a_table_whose_head_is_excluded_is_held_once_as_floats(quantize, merged_decoder):
    model, batches = merged_decoder
    result = quantize(model, batches[:16], {"exclude": ["*_head"]})
    assert "which stays float" in result.layers["next_lookup"]["detail"]
    assert [x.size for x in large_constants(result, np.float32)] == [16384]
    assert len(large_constants(result, np.int8)) == 3
    assert result.sqnr(batches[17]) > 25


@pytest.fixture
def tagger(write_model):
    model = write_model(
        """m (int64[N, 6] ids) => (float[N, 8] y) {
            [lookup] e = Gather(table, ids)
            t = Transpose<perm = [1, 0, 2]>(e)
            [cell] h = LSTM<hidden_size = 64>(t, w, r)
            m = ReduceMean<axes = [0, 1], keepdims = 0>(h)
            [hidden] a = Gemm(m, u)
            b = Relu(a)
            [head] y = Gemm(b, v)
        }""",
        {"table": normal(256, 32), "u": (64, 32), "v": (32, 8)}
        | {"w": normal(1, 256, 32, seed=1) / 6, "r": normal(1, 256, 64, seed=2) / 10},
    )
    return model, {"ids": np.random.default_rng(0).integers(0, 256, (16, 6))}


def test_quantize_embeddings_takes_over_a_stored_table(quantize, tagger):
    result = quantize(*tagger, steps=[{"quantize": {}}, {"quantize_embeddings": {"bits": 4}}])
    codes = result.constants[result.nodes["lookup"].input[0]]
    assert (codes.dtype, codes.shape) == (np.uint8, (256, 16))
    assert result.sqnr() > 12


def test_pruning_may_follow(quantize, tagger):
    result = quantize(*tagger, steps=[{"quantize": {}}, {"prune": {"ratio": 0.25}}])
    assert result.codes("hidden").shape == (64, 24)
    assert run_model(result.path, result.inputs)[0].shape == (16, 8)


def test_training_reaches_stored_weights(quantize, train, tagger):
    model, inputs = tagger
    labels = np.arange(16) % 8
    options = {"epochs": 30, "optimizer": "adam", "learning_rate": 0.01}
    trained = train(model, inputs | {"labels": labels}, options, before=[{"quantize": {}}])
    assert (run_model(trained.model, inputs)[0].argmax(1) == labels).mean() > 0.9

    def codes(path):
        graph = onnx.load(path).graph
        names = [n.input[n.name == "cell"] for n in graph.node if n.name in ("lookup", "cell")]
        return [t for name in names for t in graph.initializer if t.name == name]

    learned = codes(trained.model)
    assert len(learned) == 2
    for before, after in zip(codes(quantize(*tagger).path), learned, strict=True):
        assert after.data_type == TensorProto.INT8
        assert before.raw_data != after.raw_data


def test_the_bytes_do_not_depend_on_the_ranks(quantize, tagger):
    assert quantize(*tagger).path.read_bytes() == quantize(*tagger, ranks=2).path.read_bytes()
