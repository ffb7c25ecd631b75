"""Default `quantize` on models that plain rounding ruins. ONNX Runtime judges, on new samples."""

import re

import numpy as np
import onnx
import pytest
import yaml
from quantized import normal, run_model, sqnr
from wording import lacks

UNCHECKED = {"repair": False}


def raised(result):
    rows = result.report["steps"][0]["tables"].get("raised", [])
    return {row["layer"]: row["weight_bits"] for row in rows}


def summary(result):
    return result.report["steps"][0]["summary"]


def effects(result):
    rows = result.report["steps"][0]["tables"]["effects"]
    return {row["of"]: 10 ** (-row["output_sqnr_db"] / 10) for row in rows}


def matrix(rows, columns, seed):
    return normal(rows, columns, seed=seed) / np.float32(np.sqrt(rows))


@pytest.fixture
def chain(write_model):
    return write_model(
        """chain (float[N, 48] x) => (float[N, 24] y) {
            [first] a = MatMul(x, w0)
            b = Relu(a)
            [second] c = MatMul(b, w1)
            d = Tanh(c)
            [head] y = MatMul(d, w2)
        }""",
        {"w0": matrix(48, 48, 1), "w1": 2 * matrix(48, 48, 2), "w2": matrix(48, 24, 3)},
    )


@pytest.fixture
def spectrogram(write_model):
    """It takes the logarithm of a power spectrum, whose faint bins a grid rounds to zero."""
    angles = 2 * np.pi * np.outer(np.arange(25), np.arange(48)) / 48
    waves = [(f(angles) * np.hanning(48))[:, None].astype(np.float32) for f in (np.cos, np.sin)]
    bands = np.maximum(0, 1 - np.abs(np.arange(25)[:, None] - 2 * np.arange(12) - 1) / 2)
    return write_model(
        """spectrogram (float[N, 1, 384] x) => (float[N, 15, 16] y) {
            [cosines] re = Conv<strides = [24]>(x, cosine)
            [sines] im = Conv<strides = [24]>(x, sine)
            re2 = Mul(re, re)
            im2 = Mul(im, im)
            power = Add(re2, im2)
            frames = Transpose<perm = [0, 2, 1]>(power)
            [bank] energy = MatMul(frames, bands)
            tiny = Constant<value_float = 1e-10>()
            positive = Add(energy, tiny)
            level = Log(positive)
            [hidden] a = MatMul(level, w0)
            b = Relu(a)
            [head] y = MatMul(b, w1)
        }""",
        {"cosine": waves[0], "sine": waves[1], "bands": bands.astype(np.float32)}
        | {"w0": matrix(12, 96, 1), "w1": matrix(96, 16, 2)},
    )


def tones(count, seed):
    random = np.random.default_rng(seed)
    sound = np.sin(random.uniform(0.1, 1.5, (count, 1, 1)) * np.arange(384))
    sound += 0.03 * normal(count, 1, 384, seed=seed)
    return {"x": (sound * 10 ** random.uniform(-1.5, 0, (count, 1, 1))).astype(np.float32)}


def test_a_signal_front_end_is_spared_and_the_rest_is_not(quantize, spectrogram):
    assert quantize(spectrogram, tones(128, 0), UNCHECKED).sqnr(tones(32, 1)) < 10
    result = quantize(spectrogram, tones(128, 0))
    assert result.sqnr(tones(32, 1)) > 20
    assert set(raised(result)) == {"cosines", "sines", "bank"}
    assert result.integer_products == 2
    share = (12 * 96 + 96 * 16) / (2 * 25 * 48 + 25 * 12 + 12 * 96 + 96 * 16)
    assert f"{int(100 * share)}% of the multiply-adds are integer" in summary(result)
    assert all(layer in summary(result) for layer in raised(result))


@pytest.mark.parametrize("target", ["tensorrt", "openvino", "arm"])
def test_every_target_is_repaired(quantize, spectrogram, target):
    result = quantize(spectrogram, tones(128, 0), target=target)
    assert result.sqnr(tones(32, 1), optimize=False) > 20
    assert result.quantizer("head", 0)


def test_a_repair_is_the_same_on_any_ranks_and_from_its_filled_in_recipe(
    quantize, spectrogram, wring
):
    result = quantize(spectrogram, tones(128, 0))
    written, step = result.path.read_bytes(), result.report["steps"][0]
    recipe = yaml.safe_load(result.path.with_name("recipe.yaml").read_text())
    other = quantize(spectrogram, tones(128, 0), recipe["steps"][0]["quantize"], ranks=3)
    assert other.path.read_bytes() == written
    assert other.report["steps"][0]["tables"] == step["tables"]


@pytest.mark.parametrize(
    "keys",
    [
        {"calibrator": "mse"},
        {"activations": "asymmetric"},
        {"activation_bits": 8},
        {"weight_bits": 6},
        {"per_channel": False},
    ],
)
def test_keys_that_the_user_gave_keep_a_layer_in_integers(quantize, spectrogram, keys):
    options = {"overrides": [{"match": "bank", **keys}]}
    result = quantize(spectrogram, tones(128, 0), options)
    assert "bank" not in raised(result)
    assert re.match(r"8-bit (dynamic )?activations", result.layers["bank"]["detail"])


def test_given_weight_bits_leave_only_the_activations_to_a_repair(quantize, spectrogram):
    result = quantize(
        spectrogram, tones(128, 0), {"overrides": [{"match": "*", "weight_bits": 8}], "repair": 40}
    )
    assert raised(result)["cosines"] == 8
    assert raised(quantize(spectrogram, tones(128, 0), {"repair": 40}))["cosines"] > 8


@pytest.mark.parametrize("fidelity", [35, 50, 70])
def test_a_stated_fidelity_is_reached(quantize, chain, fidelity):
    result = quantize(chain, {"x": normal(512, 48)}, {"repair": fidelity})
    assert result.sqnr({"x": normal(256, 48, seed=9)}) > fidelity - 2


def test_a_good_model_is_left_as_it_is(quantize, chain):
    inputs = {"x": normal(256, 48)}
    unchecked = quantize(chain, inputs, UNCHECKED).path.read_bytes()
    result = quantize(chain, inputs)
    assert result.path.read_bytes() == unchecked
    assert "100% of the multiply-adds are integer" in summary(result)


def test_one_pass_back_gives_what_quantizing_each_layer_alone_does(quantize, chain):
    inputs = {"x": normal(128, 48)}
    options = {"smooth": False, "activations": "asymmetric"}
    measured = effects(quantize(chain, inputs, {"smooth": False, "repair": 60}))
    layers = {"first": "x", "second": "b", "head": "d"}
    for layer, tensor in layers.items():
        others = [other for other in layers if other != layer]
        alone = quantize(chain, inputs, options | UNCHECKED | {"exclude": others})
        foretold = -10 * np.log10(measured[layer] + measured[tensor])
        assert foretold == pytest.approx(alone.sqnr(optimize=False), abs=1)


def test_a_rounding_that_no_gradient_reaches_is_tried(quantize, write_model):
    model = write_model(
        """signs (float[N, 48] x) => (float[N, 24] y) {
            [hash] a = MatMul(x, w0)
            b = Sign(a)
            [head] y = MatMul(b, w1)
        }""",
        {"w0": matrix(48, 256, 1), "w1": matrix(256, 24, 2)},
    )
    result = quantize(model, {"x": normal(128, 48)})
    assert list(raised(result)) == ["hash"]
    assert effects(result)["hash"] > 10 * effects(result)["head"]
    assert result.sqnr({"x": normal(128, 48, seed=5)}) > 20


def test_layers_that_decide_a_length_keep_it(quantize, write_model, tmp_path):
    model = write_model(
        """voice (float[1, T, 48] x) => (float[S, 32] y) {
            [encoder] a = MatMul(x, w0)
            b = Tanh(a)
            [durations] c = MatMul(b, w1)
            d = Exp(c)
            frames = Ceil(d)
            total = ReduceSum<keepdims = 0>(frames)
            zero = Constant<value_float = 0.0>()
            one = Constant<value_float = 1.0>()
            times = Range(zero, total, one)
            column = Constant<value_ints = [-1, 1]>()
            e = Reshape(times, column)
            f = Mul(e, pitches)
            g = Sin(f)
            [decoder] y = MatMul(g, w2)
        }""",
        {"w0": matrix(48, 48, 1), "w1": matrix(48, 1, 2), "w2": matrix(64, 32, 3)}
        | {"pitches": normal(1, 64)},
    )

    def keeps_length(result):
        sentences = [{"x": normal(1, 80, 48, seed=seed)} for seed in range(100, 120)]
        lengths = [[len(run_model(m, s)[0]) for s in sentences] for m in (model, result.path)]
        return np.mean(np.equal(*lengths))

    inputs = {"x": normal(16, 80, 48)}
    assert keeps_length(quantize(model, inputs, UNCHECKED)) < 0.8
    result = quantize(model, inputs)
    assert keeps_length(result) >= 0.95
    assert set(raised(result)) == {"encoder", "durations"}


def test_scores_are_not_drowned_by_the_coordinates_beside_them(quantize, write_model):
    weights = matrix(32, 8, 2)
    model = write_model(
        """detector (float[N, 32] x) => (float[N, 12] y) {
            [boxes] a = MatMul(x, w0)
            corners = Add(a, anchors)
            [scores] b = MatMul(x, w1)
            steep = Constant<value_float = 300.0>()
            c = Mul(b, steep)
            odds = Sigmoid(c)
            y = Concat<axis = 1>(corners, odds)
        }""",
        {"w0": matrix(32, 4, 1), "w1": weights, "anchors": np.full(4, 500, np.float32)},
    )
    new = {"x": normal(512, 32, seed=5)}

    def of_scores(options):
        result = quantize(model, {"x": normal(256, 32)}, options | {"smooth": False})
        return sqnr(*(run_model(path, new)[0][:, 4:] for path in (model, result.path)))

    assert of_scores(UNCHECKED) < 25
    assert of_scores({"repair": 30}) > 28


def test_inputs_of_varying_loudness_get_dynamic_ranges(quantize, write_model):
    model = write_model(
        """loud (float[1, 16, 48] x) => (float[1, 16, 48] y) {
            [layer] a = MatMul(x, w)
            y = LayerNormalization(a, gain)
        }""",
        {"w": matrix(48, 48, 1), "gain": np.ones(48, np.float32)},
    )
    gains = np.logspace(-3, 0, 64, dtype=np.float32)[:, None, None]
    result = quantize(model, {"x": normal(64, 16, 48) * gains})
    assert result.count("DynamicQuantizeMatMul") == 1
    assert result.sqnr({"x": normal(1, 16, 48, seed=3) * 0.02}) > 30
    assert "dynamic ranges in 1 layer (layer)" in summary(result)


def test_error_feedback_comes_before_a_float_layer(quantize, write_model):
    """The filters cancel what is common to their inputs, and rounding them lets it through."""
    weights = matrix(48, 48, 1)
    model = write_model(
        "edges (float[N, 48] x) => (float[N, 48] y) { [layer] y = MatMul(x, w) }",
        {"w": weights - weights.mean(0)},
    )

    def inputs(seed):
        return {"x": normal(512, 48, seed=seed) + 7 * normal(512, 1, seed=seed + 1)}

    assert quantize(model, inputs(0), UNCHECKED).sqnr(inputs(5)) < 21
    result = quantize(model, inputs(0), {"repair": 21})
    assert "error feedback in 1 layer" in summary(result)
    assert result.count("MatMulIntegerToFloat", "DynamicQuantizeMatMul") == 1
    assert result.sqnr(inputs(5)) > 21


def test_the_peaks_that_a_max_pool_keeps_are_not_clipped(quantize, write_model):
    model = write_model(
        """peaks (float[N, 2, 8192] x) => (float[N, 8] y) {
            a = Conv(x, w0)
            b = Relu(a)
            c = GlobalMaxPool(b)
            d = Flatten(c)
            y = MatMul(d, w1)
        }""",
        {"w0": (8, 2, 3), "w1": matrix(8, 8, 1)},
    )
    random = np.random.default_rng(0)
    seen, new = ({"x": random.laplace(size=(32, 2, 8192)).astype(np.float32)} for _ in "ab")
    auto, mse, whole = (
        quantize(model, seen, UNCHECKED | {"calibrator": name}).sqnr(new)
        for name in ("auto", "mse", "min_max")
    )
    assert auto > whole - 1
    assert auto > mse + 3


@pytest.mark.parametrize("stray", [999, -1e6, 1e30])
@pytest.mark.parametrize("options", [{}, UNCHECKED])
def test_a_stray_value_does_not_take_the_grid(quantize, chain, stray, options):
    x, new = normal(256, 48), {"x": normal(256, 48, seed=7)}
    clean = quantize(chain, {"x": x}, options)
    assert lacks(clean.log, "calibration leaves out")
    expected = clean.sqnr(new)
    x[17, 5] = stray
    result = quantize(chain, {"x": x}, options)
    assert "calibration leaves out 1 sample (17," in result.log
    assert result.sqnr(new) > expected - 0.5
    assert result.integer_products == 3


def test_a_sample_that_is_not_finite_sets_off_no_repair(quantize, chain):
    x = normal(16, 48)
    x[3, 5] = np.inf
    assert raised(quantize(chain, {"x": x}, data={"calibration": "run0/data/all.npz"})) == {}


def test_uneven_channels_are_smoothed_before_a_convolution_is_spared(quantize, write_model):
    gains = np.logspace(0, 2.5, 16, dtype=np.float32)[:, None, None]
    model = write_model(
        """uneven (float[N, 8, 6, 6] x) => (float[N, 8, 6, 6] y) {
            a = Conv(x, w0)
            b = Relu(a)
            y = Conv(b, w1)
        }""",
        {"w0": normal(16, 8, 1, 1) * gains[..., None], "w1": normal(8, 16, 1, 1, seed=1) / gains},
    )
    new = {"x": normal(32, 8, 6, 6, seed=5)}
    assert quantize(model, {"x": normal(64, 8, 6, 6)}, UNCHECKED).sqnr(new) < 15
    result = quantize(model, {"x": normal(64, 8, 6, 6)})
    assert result.sqnr(new) > 25
    assert result.float_convolutions == 0


def test_large_values_that_recur_stay_in_range(quantize, chain):
    x, new = normal(400, 48), normal(400, 48, seed=7)
    x[::25, 0] = new[::25, 0] = 100
    result = quantize(chain, {"x": x})
    assert result.sqnr({"x": new[::25]}) > 20
    assert result.sqnr({"x": new[1::25]}) > 20


def test_a_stray_sample_does_not_decide_the_verdict(quantize, write_model):
    model = write_model(
        "m (float[N, 48] x) => (float[N, 8] y) { y = MatMul(x, w) }", {"w": (48, 8)}
    )
    x = normal(128, 48)
    x[3, 0] = 999
    data = {"calibration": "run0/data/all.npz"}
    assert quantize(model, {"x": x}, data=data, default_gate=True).report["sqnr_db"] > 30


@pytest.mark.parametrize("mixing", ["Gather(b, neighbours)", "MatMul(adjacency, b)"])
def test_rows_that_depend_on_each_other_stay_together(quantize, write_model, mixing):
    model = write_model(
        f"""nodes (float[N, 48] x, int64[N] neighbours) => (float[N, 8] y) {{
            a = MatMul(x, w0) b = Relu(a) c = {mixing} y = MatMul(c, w1)
        }}""",
        {"w0": matrix(48, 48, 1), "w1": matrix(48, 8, 2), "adjacency": matrix(100, 100, 3)},
    )
    graphs = [
        {"x": normal(100, 48, seed=seed), "neighbours": np.arange(100)[::-1]} for seed in range(4)
    ]
    assert quantize(model, graphs).sqnr() > 25


@pytest.mark.parametrize(
    "options", [{"calibrator": "mse"}, {"rounding": "gptq"}, {"activations": "dynamic"}]
)
def test_a_table_with_one_large_column_keeps_the_others(quantize, write_model, options):
    table, weights = normal(256, 64), matrix(64, 32, 1)
    table[:, 0] *= 300
    model = write_model(
        """lookup (int64[N] ids) => (float[N, 32] y) {
            a = Gather(table, ids) b = Mul(a, gains) y = MatMul(b, w)
        }""",
        {"table": table, "w": weights, "gains": np.float32([1 / 300] + [1] * 63)},
    )
    assert quantize(model, {"ids": np.arange(256)}, options).sqnr() > 25


def test_a_table_of_whole_numbers_stays_exact(quantize, write_model):
    numbers = np.random.default_rng(0).integers(0, 1000, (256, 8))
    model = write_model(
        """lookup (int64[N] ids) => (float[N, 32] y, int64[N, 8] found) {
            a = Gather(table, ids) y = MatMul(a, w)
            b = Gather(numbers, ids) found = Cast<to = 7>(b)
        }""",
        {"table": normal(256, 64), "w": (64, 32), "numbers": numbers.astype(np.float32)},
    )
    inputs = {"ids": np.arange(256)}
    np.testing.assert_array_equal(run_model(quantize(model, inputs).path, inputs)[1], numbers)


def test_whole_numbers_from_a_sub_graph_are_judged_by_their_changes(quantize, write_model):
    model = write_model(
        """labels (float[N, 4, 48] x) => (int64[N, 4] y) {
            y = Scan(x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
                body = step (float[N, 48] row) => (int64[N] label) {
                    [layer] a = MatMul(row, w)
                    label = ArgMax<axis = 1, keepdims = 0>(a)
                }>
        }""",
        {"w": 0.02 * matrix(48, 32, 1) + matrix(48, 1, 2)},
    )
    new = {"x": normal(256, 4, 48, seed=5)}

    def agreement(options):
        result = quantize(model, {"x": normal(128, 4, 48)}, options)
        return np.mean(run_model(model, new)[0] == run_model(result.path, new)[0])

    assert agreement(UNCHECKED) < 0.8
    assert agreement({}) > 0.95


def test_a_named_calibrator_keeps_stray_values_in_range(quantize, chain):
    x = normal(256, 48)
    x[17, 5] = 999
    result = quantize(chain, {"x": x}, {"calibrator": "min_max", "smooth": False})
    assert result.tensors["x"]["observed_max"] == 999


def test_an_override_can_ask_for_each_treatment(quantize, chain):
    overrides = [
        {"match": "first", "activations": "float", "weight_bits": "int16"},
        {"match": "second", "activations": "dynamic"},
    ]
    result = quantize(
        chain, {"x": normal(128, 48)}, {"overrides": overrides}, split={"batch_size": 128}
    )
    types = {tensor.data_type for tensor in result.model.graph.initializer}
    assert onnx.TensorProto.INT16 in types
    assert result.count("DynamicQuantizeMatMul") == result.integer_products == 1
    assert result.sqnr() == pytest.approx(result.report["sqnr_db"], abs=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "float"}, "quantize_weights"),
        ({"weight_bits": "int16"}, "`activations: float`"),
        (
            {"overrides": [{"match": "head", "activations": "float", "weight_bits": 4}]},
            "8 or int16",
        ),
        ({"repair": 30, "max_drop": 0.1}, "remove one of them"),
        ({"repair": True, "activations": "dynamic"}, "reads no data"),
        ({"repair": "always"}, "repair"),
    ],
)
def test_keys_that_do_not_go_together_are_bad_input(quantize, chain, options, message):
    assert message in quantize(chain, {"x": normal(8, 48)}, options, status=2)
