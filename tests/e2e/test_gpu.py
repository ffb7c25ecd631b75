"""The whole program on GPUs: emulated ones always, and a real one where there is one."""

import re
import subprocess

import language_models as tiny
import numpy as np
import pytest
from checkout import BUILD, PROGRAM, ROOT
from packing import divergence, widened_folder
from quantized import normal, run_model, sqnr
from training import PLAIN_SGD

EMULATED = BUILD / "tests/emulated_wring"
SGD = PLAIN_SGD | {"iterations": 4, "momentum": 0.9, "learning_rate": 0.02}
QUANTIZE = [{"quantize": {}}]
RANGE_METHODS = [
    ("moving_average_abs_max", "channel_wise_abs_max"),
    ("range_abs_max", "abs_max"),
    ("abs_max", "fixed"),
    ("pact", "channel_wise_abs_max"),
    ("lsq", "lsq"),
]


@pytest.fixture
def emulated(monkeypatch):
    """Runs tests/support/emulated_wring.cpp in place of wring, with three GPUs."""
    monkeypatch.setenv("WRING_PROGRAM", str(EMULATED))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")


@pytest.fixture(scope="module")
def why_no_gpu():
    command = [PROGRAM, "check", ROOT / "configs/quickstart/recipe.yaml"]
    messages = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.search("using the CPU, since (.*)", messages)


@pytest.fixture(params=["emulated", "cuda"])
def gpu(request, why_no_gpu):
    if request.param == "emulated":
        request.getfixturevalue("emulated")
    elif why_no_gpu:
        pytest.skip(why_no_gpu[1])


@pytest.fixture
def labelled(resnet):
    model, inputs = resnet
    return model, {"x": inputs["x"][:7], "labels": np.arange(7)}


def counts(messages, what):
    return [int(count) for count in re.findall(rf"(\d+) {what}", messages)]


def losses(trained):
    return [point["loss"] for point in trained.log["curve"]]


@pytest.mark.parametrize("ranks", [None, 3])
def test_float_training_with_synchronized_batch_norm(gpu, train, labelled, ranks):
    """The second batch has fewer samples than there are ranks."""
    options = SGD | {"batch_norm": "sync", "weight_decay": 0.01, "clip_norm": 1}
    split = {"batch_size": 5}
    expected = train(*labelled, options, split=split, device="cpu")
    actual = train(*labelled, options, split=split, device="cuda", ranks=ranks)
    assert {"w0", "w3", "w4", "gamma", "mean", "variance", "b5"} <= actual.changed
    actual.assert_matches(expected.weights, 1e-5)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_packing_a_language_model(gpu, wring, tmp_path, pack, family):
    """Other sums round some weights the other way, so only the loss is alike."""
    folder = widened_folder(tmp_path / "tiny", family, 2)
    original = tiny.predict(wring, tmp_path, folder)
    on_cpu, on_gpu = (
        divergence(original, tiny.predict(wring, tmp_path, packed.file))
        for packed in (pack(folder, {"bits": 4}, device=device) for device in ("cpu", "cuda"))
    )
    assert on_gpu == pytest.approx(on_cpu, rel=0.2)


def test_gpus_pack_the_same_bytes_together(emulated, tmp_path, pack):
    folder = widened_folder(tmp_path / "tiny", "llama", 6)
    keys = {"device": "cuda", "precision": "bfloat16", "threads": 1}
    alone, together = (
        pack(folder, {"bits": 4, "own_text": False}, ranks=ranks, **keys) for ranks in (None, 3)
    )
    assert together.file.read_bytes() == alone.file.read_bytes()


def test_a_language_model_with_adam_and_masks(gpu, train, write_model):
    model = write_model(
        """language (int64[N, T] tokens) => (float[N, T, 9] logits) {
            a = Gather(table, tokens)
            b = LayerNormalization(a, gain, bias)
            keys = Transpose<perm = [0, 2, 1]>(b)
            scores = MatMul(a, keys)
            attention = Softmax(scores)
            c = MatMul(attention, b)
            logits = MatMul(c, head)
        }""",
        {"table": (9, 8), "head": (8, 9), "gain": normal(8), "bias": (8,)},
    )
    random = np.random.default_rng(0)
    arrays = {
        "tokens": random.integers(0, 9, (16, 12)),
        "real": np.arange(12) < random.integers(2, 13, (16, 1)),
    }
    options = {"iterations": 3, "accumulate": 2, "learning_rate": 0.01}
    split = {"batch_size": 8, "mask": "real"}
    expected = train(model, arrays, options, split=split, device="cpu")
    actual = train(model, arrays, options, split=split, device="cuda")
    assert len(actual.changed) == 4
    actual.assert_matches(expected.weights, 1e-5)


@pytest.mark.parametrize("activations, weights", RANGE_METHODS)
def test_quantization_aware_training(gpu, train, labelled, activations, weights):
    model, arrays = labelled
    options = SGD | {"activation_ranges": activations, "weight_ranges": weights}
    ranks = 2 if activations == "abs_max" else None
    expected = train(model, arrays, options, before=QUANTIZE, device="cpu")
    actual = train(model, arrays, options, before=QUANTIZE, device="cuda", ranks=ranks)
    assert losses(expected)[-1] < losses(expected)[0] - 0.05
    np.testing.assert_allclose(losses(actual), losses(expected), atol=2e-3)
    outputs = [run_model(run.model, {"x": arrays["x"]})[0] for run in (expected, actual)]
    assert sqnr(*outputs) > 35


def test_ranges_leave_out_values_that_are_not_finite(gpu, train, write_model):
    model = write_model(
        """squashed (float[N, 6] x) => (float[N, 3] y) {
            a = MatMul(x, w1)
            b = Tanh(a)
            y = MatMul(b, w2)
        }""",
        {"w1": (6, 5), "w2": (5, 3)},
    )
    arrays = {"x": normal(8, 6), "labels": normal(8, 3, seed=1)}
    arrays["x"][0, :2] = np.inf, -np.inf
    options = SGD | {"loss": "mse", "activation_ranges": "abs_max"}
    expected = train(model, arrays, options, before=QUANTIZE, device="cpu")
    actual = train(model, arrays, options, before=QUANTIZE, device="cuda")
    assert actual.log["iterations"] == 4
    actual.assert_matches(expected.weights, 1e-5)


def test_distillation_with_every_loss(gpu, quantize, labelled):
    model, arrays = labelled
    kinds = ["soft_label", "dkd", "l2", {"kind": "fsp", "tensor": ["p", "a4"]}]
    steps = [{"quantize": {"weight_bits": 4}}, {"distill": SGD | {"losses": kinds}}]
    expected, actual = (
        quantize(model, {"x": arrays["x"]}, steps=steps, device=device, threads=1).report
        for device in ("cpu", "cuda")
    )
    curves = [report["steps"][1]["training"]["curve"] for report in (actual, expected)]
    for point, reference in zip(*curves, strict=True):
        assert len(point["terms"]) == 4
        assert point["terms"] == pytest.approx(reference["terms"], rel=0.02)
    assert actual["sqnr_db"] == pytest.approx(expected["sqnr_db"], abs=0.2)


@pytest.mark.parametrize(
    "step",
    [
        {"quantize_weights": {"bits": 4, "block": 16, "rounding": "gptq"}},
        {"quantize": {"weight_bits": 4, "rounding": "adaround"}},
        {"quantize": {"equalize": "calibrated", "smooth": 0.5, "calibrator": "auto"}},
        {"quantize": {"max_drop": 0.5, "sensitivity": True}},
    ],
)
def test_methods_that_read_the_data_again(gpu, quantize, write_model, step):
    model = write_model(
        """m (int64[N, T] ids) => (float[N, T, 40] y) {
            e = Gather(table, ids)
            a = MatMul(e, w1)
            b = Relu(a)
            c = MatMul(b, w2)
            d = Add(c, bias)
            turned = Transpose(table)
            y = MatMul(d, turned)
        }""",
        {"table": (40, 32), "w1": (32, 48), "w2": (48, 32), "bias": (32,)},
    )
    ids = np.random.default_rng(0).integers(0, 40, (16, 6))
    recipe = {"steps": [{"quantize_embeddings": {}}, step], "split": {"mask": "real"}}
    expected, actual = (
        quantize(model, {"ids": ids, "real": ids > 4}, device=device, evaluate="cosine", **recipe)
        for device in ("cpu", "cuda")
    )
    assert actual.report["device"] != "cpu"
    assert actual.report["sqnr_db"] == pytest.approx(expected.report["sqnr_db"], abs=1)


@pytest.mark.parametrize("activations", ["moving_average_abs_max", "pact", "lsq"])
def test_a_step_waits_for_the_gpu_only_for_the_loss_the_norm_and_the_ranges(
    emulated, train, labelled, activations
):
    def downloads(steps):
        options = SGD | {"iterations": steps, "activation_ranges": activations, "micro_batch": 7}
        return counts(train(*labelled, options, before=QUANTIZE).messages, "downloads")[0]

    assert 0 < downloads(2) - downloads(1) <= 3


def run_on(wring, write_recipe, classifier, ranks, status=0, **recipe):
    path = write_recipe(classifier.recipe | {"threads": 1} | recipe)
    return wring("run", path, ranks=ranks, status=status).stderr


@pytest.mark.parametrize(
    "communication", [{}, {"hierarchical": True, "group_size": 2, "communicators": 2}]
)
def test_each_rank_takes_its_own_gpu_and_nccl(
    emulated, wring, write_recipe, classifier, communication
):
    run_on(wring, write_recipe, classifier, None, output="alone")
    messages = run_on(wring, write_recipe, classifier, 3, communication=communication)
    assert sorted(re.findall(r"GPU (\d):", messages)) == ["0", "1", "2"]
    assert min(counts(messages, "all-reduces")) > 0
    assert classifier.report()["device"] == "emulated"
    assert classifier.result()["model.onnx"] == classifier.result("alone")["model.onnx"]


@pytest.mark.parametrize(
    "variable, value, obstacle",
    [
        ("CUDA_VISIBLE_DEVICES", "5,7", "it needs a GPU for each rank"),
        ("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b,2", "it cannot join MIG slices of one GPU"),
        ("WITHOUT_NCCL", "1", "libnccl is not installed"),
    ],
)
def test_mpi_serves_where_nccl_cannot(
    emulated, monkeypatch, wring, write_recipe, classifier, variable, value, obstacle
):
    monkeypatch.setenv(variable, value)
    messages = run_on(wring, write_recipe, classifier, 3)
    assert messages.count(obstacle) == 1
    assert ("3 ranks share 2 GPUs" in messages) == (value == "5,7")
    assert counts(messages, "all-reduces") == [0, 0, 0]
    refusal = run_on(wring, write_recipe, classifier, 3, 2, communication={"library": "nccl"})
    assert "cannot use NCCL" in refusal
    assert obstacle in refusal


@pytest.mark.parametrize(
    ("gpus", "fault"),
    [
        ("hidden,1,2", "rank 0 on .*: invalid device ordinal"),
        ("0,1,hidden", "rank 2 on .*: invalid device ordinal"),
        ("0,silent,2", r"no answer in 3 s \(communication.timeout\)"),
    ],
)
def test_every_rank_falls_back_to_mpi_if_one_fails_the_trial(
    emulated, monkeypatch, wring, write_recipe, classifier, gpus, fault
):
    run_on(wring, write_recipe, classifier, None, output="alone")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    communication = {"timeout": 3} if "silent" in gpus else {}
    messages = run_on(wring, write_recipe, classifier, 3, communication=communication)
    assert len(re.findall(f"a trial of NCCL failed .*{fault}", messages)) == 1
    assert counts(messages, "all-reduces") == [0, 0, 0]
    assert classifier.result()["model.onnx"] == classifier.result("alone")["model.onnx"]


def test_a_gpu_that_does_not_open_leaves_auto_the_cpu(
    emulated, monkeypatch, wring, write_recipe, classifier
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "old")
    reason = "since CUDA failed while opening the GPU"
    assert f"using the CPU, {reason}" in run_on(wring, write_recipe, classifier, 2)
    assert classifier.report()["device"] == "cpu"
    refusal = run_on(wring, write_recipe, classifier, None, 2, device="cuda")
    assert f"cannot use cuda, {reason}" in refusal


def test_training_on_a_shared_gpu_goes_over_mpi(emulated, monkeypatch, train, labelled):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    options = SGD | {"batch_norm": "sync"}
    shared = train(*labelled, options, ranks=2)
    assert counts(shared.messages, "all-reduces") == [0, 0]
    shared.assert_matches(train(*labelled, options, device="cpu").weights, 1e-5)


@pytest.fixture
def bind_gpus(emulated, monkeypatch, tmp_path):
    """bind_gpus(*lists) gives each rank its own CUDA_VISIBLE_DEVICES, as Slurm's binding does."""

    def bind(*lists):
        script = tmp_path / "bound"
        script.write_text(
            f"#!/usr/bin/env bash\nlists=({' '.join(map(repr, lists))})\n"
            f'CUDA_VISIBLE_DEVICES=${{lists[$OMPI_COMM_WORLD_RANK]}} exec "{EMULATED}" "$@"\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("WRING_PROGRAM", str(script))

    return bind


def test_ranks_that_are_bound_to_one_gpu_each(bind_gpus, wring, write_recipe, classifier):
    bind_gpus("6", "4")
    messages = run_on(wring, write_recipe, classifier, 2)
    assert sorted(re.findall(r"GPU (\d):", messages)) == ["4", "6"]
    assert min(counts(messages, "all-reduces")) > 0


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_rank_without_a_gpu_is_named(bind_gpus, wring, write_recipe, classifier, device):
    bind_gpus("0", "")
    messages = run_on(wring, write_recipe, classifier, 2, status=2, device=device)
    assert len(re.findall("rank 1.*no GPU is visible", messages)) == 1
