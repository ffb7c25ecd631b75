"""A language model's figures against NumPy, its default gate, and models made elsewhere."""

import json

import language_models as tiny
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from packing import log_softmax, widened_folder
from scipy import stats

NAMES = ["kl", "kl_p99", "perplexity", "agreement", "sqnr"]
WIDTH = 16


def divergences(original, logits):
    p, q = log_softmax(original), log_softmax(logits)
    return (np.exp(p) * (p - q)).sum(-1)


def perplexity(logits, ids):
    return np.exp(-np.take_along_axis(log_softmax(logits[:, :-1]), ids[:, 1:, None], -1).mean())


def by_name(report):
    return {metric["name"]: metric for metric in report["metrics"]}


def write_bigram(path, table, head, before=(), after=()):
    """Logits of each token alone. `before` goes from "rows" to "mixed"; `after` gives "y"."""
    nodes = [
        helper.make_node("Gather", ["table", "input_ids"], ["rows"]),
        *before,
        helper.make_node("MatMul", ["mixed" if before else "rows", "head"], ["logits"]),
        *after,
    ]
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["n", "t"])
    out = helper.make_tensor_value_info(
        nodes[-1].output[0], TensorProto.FLOAT, ["n", "t", head.shape[1]]
    )
    weights = {"table": table, "head": head}
    weights = [numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items()]
    graph = helper.make_graph(nodes, "bigram", [ids], [out], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


@pytest.fixture
def compare(tmp_path, wring, write_recipe):
    """Scores a bigram model with a noisy head. Gives the report, the tokens and both logits."""

    def run(noise=0.1, vocabulary=50, shape=(24, 80), status=0, ranks=None, keys=None, **graph):
        random = np.random.RandomState(0)
        table = random.normal(0, 1, (vocabulary, WIDTH))
        head = random.normal(0, 0.5, (WIDTH, vocabulary))
        noisy = head + random.normal(0, noise, head.shape)
        # Each sequence keeps to a few tokens of its own, so its positions are far from independent.
        ids = random.randint(0, vocabulary - 5, (shape[0], 1)) + random.randint(0, 5, shape)
        np.savez(tmp_path / "eval.npz", input_ids=ids)
        recipe = {
            "model": write_bigram(tmp_path / "a.onnx", table, head, **graph),
            "compressed": write_bigram(tmp_path / "b.onnx", table, noisy, **graph),
            "data": {"eval": tmp_path / "eval.npz"},
            "output": tmp_path / "out",
        }
        wring("run", "--fresh", write_recipe(recipe | (keys or {})), status=status, ranks=ranks)
        report = json.loads((tmp_path / "out/report.json").read_text())
        return report, ids, table[ids] @ head, table[ids] @ noisy

    return run


# The larger one's batch is cut in parts.
@pytest.mark.parametrize(("vocabulary", "shape"), [(50, (24, 80)), (33000, (7, 80))])
def test_the_default_figures_are_numpys(compare, vocabulary, shape):
    report, ids, original, logits = compare(vocabulary=vocabulary, shape=shape)
    metrics, each = by_name(report), divergences(original, logits)
    assert list(metrics) == NAMES
    assert metrics["kl"]["compressed"] == pytest.approx(each.mean(), rel=1e-4)
    tail = np.quantile(each, 0.99, method="inverted_cdf")
    assert metrics["kl_p99"]["compressed"] == pytest.approx(tail, rel=0.005)
    same = original.argmax(-1) == logits.argmax(-1)
    assert metrics["agreement"]["compressed"] == pytest.approx(same.mean())
    assert metrics["perplexity"]["baseline"] == pytest.approx(perplexity(original, ids), rel=1e-5)
    assert metrics["perplexity"]["compressed"] == pytest.approx(perplexity(logits, ids), rel=1e-5)
    assert report["macs"]["baseline"] == shape[1] * WIDTH * vocabulary
    assert report["bits_per_weight"] == {"baseline": 32, "compressed": 32}

    # Sequences are the independent units, and not tokens.
    by_sequence = stats.ttest_1samp(each.mean(1), 0).confidence_interval()
    assert metrics["kl"]["drop_interval"] == pytest.approx(list(by_sequence), rel=1e-2)
    assert all(metric["drop_interval"] for metric in report["metrics"][:-1])


def test_the_tails_interval_comes_from_each_sequences_share_above_it(compare):
    report, _, original, logits = compare(vocabulary=3000, shape=(40, 20))
    each, tail = divergences(original, logits), by_name(report)["kl_p99"]
    above = (each > tail["compressed"] * 1.004).mean(1)
    margin = stats.sem(above) * stats.t.ppf(0.975, len(above) - 1)
    ends = np.quantile(each, np.clip([0.99 - margin, 0.99 + margin], 0, 1), method="inverted_cdf")
    reach = np.abs(ends - tail["compressed"]).max()
    assert tail["drop_interval"][1] == pytest.approx(tail["compressed"] + reach, rel=0.01)


def test_the_figures_are_the_same_at_any_rank_count(compare):
    assert compare()[0]["metrics"] == compare(ranks=3)[0]["metrics"]


def test_probabilities_are_not_taken_for_logits(compare):
    softmax = [helper.make_node("Softmax", ["logits"], ["y"])]
    report, _, original, logits = compare(after=softmax)
    expected = divergences(original, logits).mean()
    assert by_name(report)["kl"]["compressed"] == pytest.approx(expected, rel=1e-3)


def test_a_token_that_is_ruled_out_changes_nothing(compare):
    bias = numpy_helper.from_array(np.append(np.zeros(49), -np.inf).astype(np.float32))
    masking = [
        helper.make_node("Constant", [], ["bias"], value=bias),
        helper.make_node("Add", ["logits", "bias"], ["y"]),
    ]
    report, _, original, logits = compare(after=masking)
    expected = divergences(original[..., :-1], logits[..., :-1]).mean()
    assert by_name(report)["kl"]["compressed"] == pytest.approx(expected, rel=1e-4)


def test_a_large_head_gives_the_same_in_pieces(tmp_path, wring, pack):
    case, vocabulary = "llama-tied", 140_000
    table = np.random.RandomState(0).normal(0, 0.3, (vocabulary, 32))
    weights = tiny.weights_of(case) | {"model.embed_tokens.weight": table}
    keys = tiny.CASES[case] | {"vocab_size": vocabulary}
    folder = widened_folder(tmp_path / "folder", case)
    tiny.write_folder(folder, case, "BF16", keys, weights)
    ids = tiny.token_ids()[:, :8]
    np.savez(tmp_path / "eval.npz", input_ids=ids)
    packed = pack(folder, {"rounding": "nearest"}, data={"eval": tmp_path / "eval.npz"})
    logits = [tiny.predict(wring, tmp_path, model, ids) for model in (folder, packed.file)]
    assert by_name(packed.report)["perplexity"]["compressed"] == pytest.approx(
        perplexity(logits[1], ids), rel=1e-4
    )
    assert packed.report["metric"]["compressed"] == pytest.approx(
        divergences(*logits).mean(), rel=0.01
    )


def test_a_model_that_sees_later_tokens_has_no_perplexity(compare):
    mixing = [
        helper.make_node("ReduceMean", ["rows"], ["mean"], axes=[1]),
        helper.make_node("Add", ["rows", "mean"], ["mixed"]),
    ]
    assert list(by_name(compare(before=mixing)[0])) == ["kl", "kl_p99", "agreement", "sqnr"]


def test_kl_alone_is_the_default_gate(compare):
    ordinary = by_name(compare(noise=0.25)[0])
    assert ordinary["kl"]["compressed"] > 0.25
    assert [metric["passed"] for metric in ordinary.values()] == [True] + 4 * [None]
    # Even on two sequences, whose interval is wide.
    assert by_name(compare(noise=1, shape=(2, 80), status=3)[0])["kl"]["passed"] is False
    assert by_name(compare(noise=np.nan, status=3)[0])["kl"]["passed"] is False


def test_a_gate_of_ones_own_bounds_kl(compare):
    compare(keys={"evaluate": {"metric": "kl", "at_most": 0.01}}, status=3)
    compare(noise=1, keys={"evaluate": {"metric": "kl_p99", "at_most": 100}})


@pytest.mark.parametrize("split", ["calibration", None])
def test_without_eval_data_kl_still_judges(tmp_path, compare, split):
    data = {"data": {split: tmp_path / "eval.npz"} if split else {}}
    report = compare(keys=data)[0]
    assert report["measured_on"] == (split or "made-up")
    assert list(by_name(report)) == (NAMES if split else ["kl", "kl_p99", "sqnr"])
    compare(noise=1, keys=data, status=3)


@pytest.fixture
def folder(tmp_path):
    return widened_folder(tmp_path / "folder", "llama", times=2)


def test_a_packed_file_reports_what_it_holds(tmp_path, wring, pack, folder):
    np.savez(tmp_path / "eval.npz", input_ids=tiny.token_ids())
    data = {"eval": tmp_path / "eval.npz"}
    packed = pack(folder, {"type": "q4_0", "rounding": "nearest"}, data=data)
    each = divergences(*(tiny.predict(wring, tmp_path, model) for model in (folder, packed.file)))
    assert packed.report["metric"]["compressed"] == pytest.approx(each.mean(), rel=1e-3)
    tensors = packed.tensors.values()
    bits = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
    expected = {"baseline": 16, "compressed": bits}
    assert packed.report["bits_per_weight"] == pytest.approx(expected, rel=0.015)  # RoPE too
    page = (packed.output / "report.html").read_text()
    assert all(word in text for word in [*NAMES, "bits a weight"] for text in (packed.stdout, page))

    rows = [line.split() for line in wring("inspect", packed.file).stdout.splitlines()]
    row = next(row for row in rows if row[:1] == ["q4_0"])
    assert (int(row[1]), row[-4]) == (list(packed.types.values()).count("Q4_0"), "4.50")

    # As a case of a matrix, the file scores as it did when it was made.
    matrix = {
        "models": [{"name": "tiny", "model": str(folder), "data": {"eval": str(data["eval"])}}],
        "recipes": [{"name": "theirs", "compressed": str(packed.file), "default_gate": False}],
        "output": "bench",
    }
    (tmp_path / "matrix.yaml").write_text(json.dumps(matrix))
    assert "kl_p99" in wring("bench", "matrix.yaml").stdout
    (case,) = json.loads((tmp_path / "bench/report.json").read_text())["cases"]
    assert case["kl"] == packed.report["metric"]["compressed"]
    assert case["compressed_bytes"] == packed.file.stat().st_size
    assert case["compressed_bits_per_weight"] == packed.report["bits_per_weight"]["compressed"]


def test_a_ruined_gguf_gets_a_remedy_that_it_can_take(tmp_path, pack):
    folder = widened_folder(tmp_path / "folder", "llama", times=8)
    options = {"type": "q2_k", "rounding": "nearest"}
    gate = {"metric": "kl", "at_most": 1e-4}
    np.savez(tmp_path / "eval.npz", input_ids=tiny.token_ids())
    pack(folder, options, status=3, data={"eval": tmp_path / "eval.npz"}, evaluate=gate)
    diagnosis = json.loads((tmp_path / "packed0/report.json").read_text())["diagnosis"]
    assert diagnosis["worst_layers"]
    assert "a larger `type`" in diagnosis["remedies"][0]


def test_mistakes_name_their_remedy(tmp_path, wring, write_recipe, classifier):
    small, large = (
        write_bigram(tmp_path / f"{size}.onnx", np.eye(size), np.eye(size)) for size in (8, 9)
    )
    for keys, message in [
        ({"compressed": large}, "its output 'logits' has shape"),
        ({"compressed": classifier.folder / "model.onnx"}, "must have been made from `model`"),
        ({"compressed": small, "steps": ["quantize_weights"]}, "remove `steps`"),
        ({"evaluate": {"metric": "kl", "max_relative_drop": 0.1}}, "at_most: 0.05"),
    ]:
        assert message in wring("check", write_recipe({"model": small} | keys), status=2).stderr


def test_with_no_data_a_folder_is_judged_on_its_own_text(pack, folder):
    packed = pack(folder, {"bits": 4}, data={}, default_gate=True)
    assert (packed.report["measured_on"], packed.report["eval_samples"]) == ("own-text", 16)
    assert list(by_name(packed.report)) == NAMES
    assert "new text that the original wrote" in packed.stdout
