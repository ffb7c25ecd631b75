"""The quantize_embeddings step, judged by what ONNX Runtime reads from the written model."""

import numpy as np
import onnx
import pytest
from checkout import PROGRAM
from onnx import numpy_helper
from quantized import normal, run_model, sqnr
from training import PLAIN_SGD

FORMATS = [{"bits": 4}, {"bits": 8}, {"bits": 16}, {"scale": "table"}, {"method": "log"}]
LOG_SPACING = 2 ** (1 / 8) - 1


@pytest.fixture
def embed(quantize):
    """embed(model, inputs, options={}, before=[], after=[], ...) gives a Quantized."""

    def run(model, inputs, options=None, before=(), after=(), **recipe):
        steps = [*before, {"quantize_embeddings": options or {}}, *after]
        return quantize(model, inputs, steps=steps, **recipe)

    return run


@pytest.fixture
def lookup(write_model):
    """lookup(table) gives a model that only looks it up, and the inputs that read every row."""

    def write(table):
        kind = "float16" if table.dtype == np.float16 else "float"
        shape = "".join(f", {size}" for size in table.shape[1:])
        text = f"g (int64[N] ids) => ({kind}[N{shape}] y) {{ [lookup] y = Gather(table, ids) }}"
        return write_model(text, {"table": table}, opset=13), {"ids": np.arange(len(table))}

    return write


def rows_of(result):
    return run_model(result.path, result.inputs)[0]


def small_table(rows=100, width=128):
    return np.random.default_rng(0).uniform(-0.005, 0.005, (rows, width)).astype(np.float32)


def assert_within_half_a_step(rows, table, bits, per_row=True):
    axes = tuple(range(1, table.ndim)) if per_row else None
    greatest = np.abs(table).max(axes, keepdims=True).astype(np.float64)
    rounding = greatest * 2e-7
    assert np.all(np.abs(rows - table) <= greatest / (2 ** (bits - 1) - 1) / 2 + rounding)


def large_constants(result, size=2048):
    return {name: value for name, value in result.constants.items() if value.size >= size}


@pytest.mark.parametrize("scale", ["row", "table"])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_abs_max_comes_back_within_half_a_step(embed, lookup, bits, scale):
    table = small_table()
    result = embed(*lookup(table), {"bits": bits, "scale": scale})
    assert_within_half_a_step(rows_of(result), table, bits, scale == "row")
    (codes,) = large_constants(result).values()
    assert codes.nbytes == table.size * bits // 8
    assert [entry.version for entry in result.model.opset_import] == [13]
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(), abs=0.01)
    stored = result.report["steps"][0]["tables"]["embeddings"][0]["compressed_bytes"]
    assert stored == codes.nbytes + (400 if scale == "row" else 4)


def test_log_comes_back_within_its_dictionarys_spacing(embed, lookup):
    table = small_table()
    result = embed(*lookup(table), {"method": "log"})
    dictionary = np.unique(result.constants["table/dictionary"])
    exponents = 8 * np.log2(dictionary[dictionary > 0])
    np.testing.assert_allclose(exponents, exponents.round(), atol=1e-4)
    assert set(exponents.round()) == set(np.unique((8 * np.log2(np.abs(table))).round())[-127:])
    rows = rows_of(result)
    assert np.all(np.isin(rows, dictionary))
    np.testing.assert_allclose(rows, table, rtol=LOG_SPACING / 2, atol=0)


def test_log_gives_values_below_its_dictionary_the_nearer_of_zero_and_its_least(embed, lookup):
    table = normal(64, 64) * np.logspace(-20, 20, 64, dtype=np.float32)
    result = embed(*lookup(table), {"method": "log"})
    dictionary = np.unique(result.constants["table/dictionary"])
    assert len(dictionary) == 255
    error = np.abs(rows_of(result) - table)
    nearest = np.abs(table[..., None] - dictionary).min(-1)
    assert np.all(error <= nearest + LOG_SPACING * np.abs(table))


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_zero_rows_stay_zero_beside_an_outlier(embed, lookup, options):
    table = small_table()
    table[[0, 99]] = 0
    table[5, 7] = -1000
    model, inputs = lookup(table)
    result = embed(model, inputs, options)
    rows = rows_of(result)
    assert not rows[[0, 99]].any()
    assert rows[5, 7] == pytest.approx(-1000, rel=LOG_SPACING / 2 if "method" in options else 1e-6)
    if "scale" not in options:
        assert sqnr(table[6:], rows[6:]) > 20
    (backwards,) = run_model(result.path, {"ids": inputs["ids"] - 100})
    np.testing.assert_array_equal(backwards, rows)
    assert not {"DequantizeLinear"} & set(result.kernels)
    optimized = onnx.load(result.path.with_name("optimized.onnx")).graph.initializer
    assert sum(numpy_helper.to_array(tensor).nbytes for tensor in optimized) < 0.55 * table.nbytes


@pytest.mark.parametrize("options", [{"scale": "table"}, {"scale": "row"}, {"method": "log"}])
def test_a_threshold_keeps_an_outlier_from_costing_the_rest(embed, lookup, options):
    table = small_table()
    table[5, 7] = 1000
    rows = rows_of(embed(*lookup(table), options | {"threshold": 0.005}))
    tolerance = 0.005 * (LOG_SPACING / 2 if "method" in options else 0.501 / 127)
    np.testing.assert_allclose(rows, table.clip(-0.005, 0.005), rtol=0, atol=tolerance)


@pytest.mark.parametrize("options", FORMATS[1:], ids=str)
@pytest.mark.parametrize("value", [0, 1e-42, np.finfo(np.float32).min])
def test_extreme_tables_stay_finite(embed, lookup, options, value):
    table = np.full((40, 32), value, np.float32)
    rows = rows_of(embed(*lookup(table), options, data={}))
    np.testing.assert_allclose(rows, table, rtol=LOG_SPACING, atol=1e-37 if value else 0)


@pytest.mark.parametrize("shape", [(200, 9), (600, 2), (400, 3), (50, 4, 7), (2000, 1), (2000,)])
def test_four_bits_of_any_shape(embed, lookup, shape):
    table = normal(*shape)
    result = embed(*lookup(table), {"bits": 4, "tables": "table"})
    is_lone = table[0].size == 1
    assert_within_half_a_step(rows_of(result), table, 8 if is_lone else 4, table[0].size >= 8)
    packed = shape if is_lone else (*shape[:-1], (shape[-1] + 1) // 2)
    assert result.constants["table/codes"].shape == packed


def test_float16(embed, lookup):
    table = normal(100, 32).astype(np.float16)
    rows = rows_of(embed(*lookup(table)))
    assert rows.dtype == np.float16
    assert sqnr(table, rows) > 44
    assert "no smaller than in float16" in embed(*lookup(table), {"bits": 16}, status=2)


@pytest.mark.parametrize("options", FORMATS[:2] + FORMATS[-1:], ids=str)
def test_tables_are_found_wherever_they_are_read(embed, write_model, options):
    model = write_model(
        """g (int64[N, 3] ids, int32[N] other) => (float[N, 3, 32] y, float[N, 32] z, int64[2] s) {
            alias = Identity(shared)
            wide = Cast<to = 1>(half)
            a = Gather(alias, ids)
            b = Gather<axis = -2>(wide, ids)
            fixed = Gather(shared, seven)
            s = Shape(alias)
            y = Sum(a, b, fixed)
            least = ReduceMin<keepdims = 0>(ids)
            test = Less(least, seven)
            z = If(test) <
                then_branch = t () => (float[N, 32] c) { c = Gather(shared, other) },
                else_branch = e () => (float[N, 32] d) { d = Gather(inner, other) }>
        }""",
        {"shared": (100, 32), "half": normal(100, 32).astype(np.float16) / 6, "inner": (100, 32)}
        | {"seven": np.array(7)},
    )
    proto = onnx.load(model)
    proto.graph.node[-1].attribute[1].g.initializer.append(proto.graph.initializer.pop(2))
    onnx.save(proto, model)
    ids = np.random.default_rng(0).integers(-100, 100, (8, 3))
    inputs = {"ids": ids, "other": np.arange(8, dtype=np.int32)}
    result = embed(model, inputs, options)
    assert set(large_constants(result, 1000)) == {"shared/codes", "half/codes", "inner/codes"}
    for given in (inputs, inputs | {"ids": ids % 50 + 7}):
        assert min(result.sqnr(given, output) for output in (0, 1)) > 18
    assert run_model(result.path, inputs)[2].tolist() == [100, 32]


@pytest.fixture
def assorted(write_model):
    poisoned = normal(100, 32)
    poisoned[41, 3] = np.nan
    model = write_model(
        """g (int64[N] ids) => (float[N, 32] y, float[32, N] c, float[N] v, float r) {
            [words] a = Gather(good, ids)
            [users] u = Gather(fine, ids)
            b = Gather(tiny, ids)
            c = Gather<axis = 1>(columns, ids)
            d = Gather(summed, ids)
            [total] r = ReduceSum<keepdims = 0>(summed)
            e = Gather(poisoned, ids)
            f = Gather(infinite, ids)
            v = Gather(vector, ids)
            y = Sum(a, u, b, d, e, f)
        }""",
        dict.fromkeys(["good", "fine", "summed"], (100, 32))
        | {"tiny": (4, 32), "columns": (32, 100), "vector": (2000,), "poisoned": poisoned}
        | {"infinite": np.nan_to_num(poisoned, nan=-np.inf)},
    )
    return model, {"ids": np.arange(4)}


def test_tables_left_alone_are_listed_with_reasons(embed, assorted):
    result = embed(*assorted, {"exclude": "users"})
    reasons = {
        "fine": "excluded by 'users'",
        "tiny": "only 128 values",
        "columns": "along axis 1",
        "summed": "'total' (ReduceSum) also reads it",
        "poisoned": "row 41 holds NaN or infinity",
        "infinite": "row 41 holds NaN or infinity",
        "vector": "a vector",
    }
    assert [name for name, layer in result.layers.items() if layer["compressed"]] == ["good"]
    for name, reason in reasons.items():
        assert reason in result.layers[name]["detail"]
        assert result.constants[name].dtype == np.float32
    assert "'poisoned' stays float" in result.log


def test_steps_may_give_tables_different_formats(embed, assorted):
    first = {"quantize_embeddings": {"name": "coarse", "tables": ["words", "tin?"], "bits": 4}}
    result = embed(*assorted, {"bits": 16}, before=[first])
    types = {name: result.constants[f"{name}/codes"].dtype for name in ("good", "tiny", "fine")}
    assert types == {"good": np.uint8, "tiny": np.uint8, "fine": np.int16}


def test_a_written_model_is_not_quantized_again(embed, lookup):
    result = embed(*lookup(normal(2000, 8)))
    assert "it holds int8 already" in embed(result.path, result.inputs, status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": ["good", "wrods"]}, "did you mean 'words'"),
        ({"exclude": "nothing*"}, "'nothing*' matches no table"),
        ({"tables": ["good", "columns"]}, "along axis 1"),
        ({"bits": 6}, "4, 8 or 16 bits"),
        ({"method": "absmax"}, "did you mean 'abs_max'"),
        ({"method": "log", "bits": 4}, "always takes 8 bits"),
        ({"method": "log", "scale": "row"}, "in place of scales"),
        ({"threshold": 0}, "threshold"),
        ({"treshold": 1}, "did you mean 'threshold'"),
    ],
)
def test_mistakes_are_named(embed, assorted, options, message):
    assert message in embed(*assorted, options, status=2)


def test_a_model_without_tables_is_refused(embed, resnet):
    assert "has no table" in embed(*resnet, status=2)


HEADS = {
    "shared": "t = Transpose(table)\n[head] y = MatMul(h, t)",
    "copied": "[head] y = MatMul(h, copy)",
    "gemm": "[head] y = Gemm<transB = 1>(h, table)",
}


@pytest.fixture
def tied(write_model):
    def write(head):
        table = normal(300, 64)
        model = write_model(
            f"""g (int64[N] ids) => (float[N, 300] y) {{
                rows = Gather(table, ids)
                [body] g = MatMul(rows, w)
                h = Tanh(g)
                {HEADS[head]}
            }}""",
            {"table": table, "w": (64, 64)} | ({"copy": table.T} if head == "copied" else {}),
        )
        return model, {"ids": np.arange(300)}

    return write


@pytest.mark.parametrize("options", FORMATS, ids=str)
@pytest.mark.parametrize("head", HEADS)
def test_a_tied_table_is_stored_once(embed, tied, head, options):
    result = embed(*tied(head), options)
    assert set(large_constants(result)) == {"table/codes", "w"}
    assert "tied to 'table'" in result.layers["head"]["detail"]
    assert result.sqnr() > (14 if options == {"bits": 4} else 27)
    assert result.report["sqnr_db"] == pytest.approx(result.sqnr(optimize=False), abs=0.05)


@pytest.mark.parametrize("options", [{}, {"activations": "dynamic"}, {"attention": True}], ids=str)
@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("head", HEADS)
def test_it_composes_with_quantize(embed, tied, head, order, options):
    result = embed(*tied(head), **{order: [{"quantize": options}]})
    sizes = sorted(value.nbytes for value in large_constants(result).values())
    assert sizes == [64 * 64, 300 * 64]
    assert result.sqnr() > 30


def test_a_projection_may_keep_its_own_weights(embed, tied):
    result = embed(*tied("shared"), {"share_tied": False}, after=[{"quantize": {}}])
    assert result.codes("head").shape == (64, 300)
    assert result.constants["table/codes"].shape == (300, 64)
    assert result.sqnr() > 30


def test_training_afterwards_sees_the_rounded_table(train, lookup):
    table = normal(40, 32)
    model, inputs = lookup(table)

    def rounded(rows):
        scale = np.abs(rows).max(1, keepdims=True) / 7
        return (rows / scale).round() * scale

    target = normal(40, 32, seed=1)
    options = PLAIN_SGD | {"loss": "mse", "iterations": 1, "learning_rate": 100}
    before = [{"quantize_embeddings": {"bits": 4}}]
    result = train(
        model, inputs | {"labels": target}, options, split={"batch_size": 40}, before=before
    )
    expected = rounded(table - 100 * 2 * (rounded(table) - target) / table.size)
    np.testing.assert_allclose(run_model(result.model, inputs)[0], expected, atol=1e-5)


@pytest.fixture
def mapped(lookup):
    """A model whose table is external data, and makes three pieces of work."""
    model, _ = lookup(normal(17000, 127))
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="table.bin")
    return model, {"ids": np.arange(0, 17000, 7)}


def written_bytes(result):
    return result.path.read_bytes(), result.path.with_name("model.onnx.data").read_bytes()


@pytest.mark.parametrize("options", FORMATS[:1] + FORMATS[-2:], ids=str)
def test_ranks_write_their_own_rows(embed, mapped, options):
    external = options | {"storage": "external"}
    alone = embed(*mapped, external, threads=2)
    shared = embed(*mapped, external, ranks=3, threads=1)
    assert written_bytes(shared) == written_bytes(alone)
    assert shared.report["size_bytes"]["compressed"] == sum(map(len, written_bytes(shared)))
    inline = embed(*mapped, options)
    assert "model.onnx.data" not in inline.report["files"]
    np.testing.assert_equal(shared.constants, inline.constants)
    np.testing.assert_array_equal(rows_of(shared), rows_of(inline))


def test_rank_0_writes_alone_if_the_folder_is_not_shared(wring, write_recipe, mapped, tmp_path):
    steps = [{"quantize_embeddings": {"storage": "external"}}]
    recipe = write_recipe({"model": mapped[0], "steps": steps})
    wring("run", recipe, "--output", "alone")
    # The second rank gets another folder behind the same path.
    (tmp_path / "elsewhere").mkdir()
    arguments = ["run", recipe, "--output", "/proc/self/cwd/out"]
    second = ["env", "-C", "elsewhere", PROGRAM, *arguments]
    assert "writes the tables alone" in wring(*arguments, ":", "-n", 1, *second, ranks=1).stderr
    alone, apart = (tmp_path / folder / "model.onnx.data" for folder in ("alone", "out"))
    assert apart.read_bytes() == alone.read_bytes()


@pytest.mark.parametrize("order", ["before", "after"])
def test_it_composes_with_quantize_weights(embed, tied, order):
    result = embed(*tied("copied"), **{order: [{"quantize_weights": {"bits": 8}}]})
    assert sorted(value.nbytes for value in large_constants(result).values()) == [64 * 64, 300 * 64]
    assert result.sqnr() > 30


@pytest.mark.parametrize("head", ["shared", "gemm"])
def test_it_composes_with_prune(embed, tied, head):
    prune = [{"prune": {"ratio": 0.25, "criterion": "l1"}}]
    results = [embed(*tied(head), **{order: prune}) for order in ("before", "after")]
    for result in results:
        assert {name: x.shape for name, x in large_constants(result).items()} == {
            "table/codes": (300, 48),
            "w": (48, 48),
        }
        assert result.report["sqnr_db"] == pytest.approx(result.sqnr(optimize=False), abs=0.05)
    assert sqnr(*map(rows_of, results)) > 25


@pytest.mark.parametrize("options", [{}, {"scale": "table"}, {"bits": 4}])
@pytest.mark.parametrize("product", ["MatMul(e, table)", "Gemm<transB = 1>(e, table)"])
def test_a_projection_in_a_branch_reads_the_table_outside(embed, write_model, product, options):
    model = write_model(
        f"""m (int64[N] x) => (float[N, 64] y) {{
            e = Gather(table, x)
            total = ReduceSum<keepdims = 0>(e)
            positive = Greater(total, zero)
            y = If(positive) <
                then_branch = t () => (float[N, 64] a) {{ a = {product} }},
                else_branch = e () => (float[N, 64] b) {{ b = Neg(e) }}>
        }}""",
        {"table": np.abs(small_table(64, 64)), "zero": np.array(0, np.float32)},
    )
    result = embed(model, {"x": np.arange(64)}, options)
    assert len(large_constants(result)) == 1
    assert result.sqnr() > 25
