"""A decoder's cache needs no data. ONNX Runtime's run of each whole sequence is the reference."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from quantized import normal, run_model, sqnr
from scipy.special import log_softmax

WORDS, WIDTH, LENGTH, SAMPLES = 11, 8, 7, 6
CALLS = 5  # of each of so few samples
WEIGHTS = {
    "table": normal(WORDS, WIDTH),
    "places": normal(LENGTH, WIDTH, seed=1),
    "wk": (WIDTH, WIDTH),
    "wc": (WIDTH, WIDTH),
    "head": (WIDTH, WORDS),
    "one": np.array(1),
    "at1": np.array([1]),
    "far": np.array(-1e4, np.float32),
}


@pytest.fixture
def plain(write_model):
    """plain(...) writes causal attention with a cache, which obeys its mask and both positions."""

    def write(past="past_key_values.0.key", present="present.0.key", tokens="T", name="model.onnx"):
        return write_model(
            f"""g (int64[B, {tokens}] input_ids, int64[B, L] attention_mask,
                   int64[B, {tokens}] position_ids, int64[{tokens}] cache_position,
                   float[B, 1, P, 8] "{past}")
                => (float[B, {tokens}, 11] logits, float[B, 1, L, 8] "{present}") {{
                word = Gather(table, input_ids)
                place = Gather(places, position_ids)
                x = Add(word, place)
                [keys] k = MatMul(x, wk)
                new = Unsqueeze(k, at1)
                "{present}" = Concat<axis = 2>("{past}", new)
                keys = Squeeze("{present}", at1)
                turned = Transpose<perm = [0, 2, 1]>(keys)
                scores = MatMul(x, turned)
                ones = Equal(attention_mask, attention_mask)
                counted = Cast<to = 7>(ones)
                key_places = CumSum<exclusive = 1>(counted, one)
                across = Unsqueeze(key_places, at1)
                down = Unsqueeze(cache_position, at1)
                is_earlier = LessOrEqual(across, down)
                flags = Cast<to = 9>(attention_mask)
                is_real = Unsqueeze(flags, at1)
                is_seen = And(is_earlier, is_real)
                masked = Where(is_seen, scores, far)
                shares = Softmax(masked)
                mixed = MatMul(shares, keys)
                [head] logits = MatMul(mixed, head)
            }}""",
            WEIGHTS,
            name,
        )

    return write


@pytest.fixture
def merged(write_model):
    """merged(offset) sums its keys and the encoder's; the branch with a past adds `offset`."""

    def write(offset=0):
        weights = {name: WEIGHTS[name] for name in ("table", "wk", "wc", "head", "one", "at1")}
        weights |= {"offset": np.float32(offset), "nothing": np.zeros((0, 1, 8), np.float32)}
        return write_model(
            """g (int64[B, T] input_ids, float[B, S, 8] encoder_hidden_states,
                  float[B, P, 8] "past_key_values.0.decoder.key",
                  float[B, E, 8] "past_key_values.0.encoder.key", bool[1] use_cache_branch)
                => (float[B, T, 11] logits, float[B, L, 8] "present.0.decoder.key",
                    float[C, F, 8] "present.0.encoder.key") {
                logits, "present.0.decoder.key", "present.0.encoder.key" = If(use_cache_branch) <
                then_branch = later () => (float[B, T, 11] y1, float[B, L, 8] all1,
                                           float[0, 1, 8] c1) {
                    x1 = Gather(table, input_ids)
                    [later_keys] k1 = MatMul(x1, wk)
                    all1 = Concat<axis = 1>("past_key_values.0.decoder.key", k1)
                    sum1 = ReduceSum(all1, at1)
                    heard1 = ReduceSum("past_key_values.0.encoder.key", at1)
                    mixed1 = Add(sum1, heard1)
                    [later_head] z1 = MatMul(mixed1, head)
                    y1 = Add(z1, offset)
                    c1 = Identity(nothing)
                },
                else_branch = first () => (float[B, T, 11] y0, float[B, T, 8] k0,
                                           float[B, S, 8] c0) {
                    x0 = Gather(table, input_ids)
                    [first_keys] k0 = MatMul(x0, wk)
                    sum0 = CumSum(k0, one)
                    [cross] c0 = MatMul(encoder_hidden_states, wc)
                    heard0 = ReduceSum(c0, at1)
                    mixed0 = Add(sum0, heard0)
                    [first_head] y0 = MatMul(mixed0, head)
                }>
            }""",
            weights,
        )

    return write


@pytest.fixture
def measure(tmp_path, wring, write_recipe):
    """measure(model, arrays, metric, **split) gives the model's score and its count of samples."""

    def run(model, arrays, metric, status=0, **split):
        np.savez(tmp_path / "data.npz", **arrays)
        data = {"eval": {"path": "data.npz", "batch_size": 3, **split}}
        recipe = {"model": model, "output": "out", "data": data, "evaluate": metric}
        path = write_recipe(recipe | {"default_gate": False})  # the weights are random
        result = wring("run", path, "--fresh", status=status)
        if status:
            return result.stderr
        report = json.loads((tmp_path / "out/report.json").read_text())
        return report["metrics"][0]["baseline"], report["eval_samples"]

    return run


def tokens_of(samples=SAMPLES, length=LENGTH):
    return np.random.default_rng(samples).integers(0, WORDS, (samples, length))


def whole_call(tokens, mask=None, past="past_key_values.0.key"):
    mask = np.ones_like(tokens) if mask is None else mask
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clip(0),
        "cache_position": np.arange(tokens.shape[1]),
        past: np.zeros((len(tokens), 1, 0, WIDTH), np.float32),
    }


def first_merged_call(arrays):
    empty = np.zeros((len(arrays["input_ids"]), 0, WIDTH), np.float32)
    cache = {f"past_key_values.0.{side}.key": empty for side in ("decoder", "encoder")}
    return arrays | cache | {"use_cache_branch": np.array([False])}


def heard(samples=SAMPLES):
    return {"input_ids": tokens_of(samples), "encoder_hidden_states": normal(samples, 3, WIDTH)}


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("past_key_self_0", "present_key_self_0"),
        ("past_0", "present_0"),
        ("key_cache_0", "new_key_cache_0"),
    ],
)
def test_each_call_gives_the_logits_of_the_whole_sequence(measure, plain, past, present):
    model, tokens = plain(past, present), tokens_of()
    logits, _ = run_model(model, whole_call(tokens, past=past))
    error, samples = measure(model, {"input_ids": tokens, "labels": logits}, "mae")
    assert error < 1e-5
    assert samples == CALLS * SAMPLES


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("gives_positions", [False, True])
def test_masks_and_positions_follow_and_padding_is_left_out(measure, plain, side, gives_positions):
    mask = (np.arange(LENGTH) < np.array([[7], [2], [5], [1], [3], [4]])).astype(np.int64)
    inputs = whole_call(tokens_of(), mask[:, ::-1] if side == "left" else mask)
    arrays = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    if gives_positions:
        arrays["position_ids"] = inputs["position_ids"] = LENGTH - 1 - inputs["position_ids"]
    logits, _ = run_model(plain(), inputs)
    logits[inputs["attention_mask"] == 0] = 1000
    assert measure(plain(), arrays | {"labels": logits}, "mae")[0] < 1e-5


def test_a_model_that_takes_one_token_at_a_time(measure, plain):
    tokens = tokens_of()
    logits, _ = run_model(plain(), whole_call(tokens))
    error, samples = measure(plain(tokens=1), {"input_ids": tokens, "labels": logits}, "mae")
    assert error < 1e-5
    assert samples == CALLS * SAMPLES


def test_samples_of_one_token_have_later_calls_too(measure, plain):
    _, samples = measure(plain(), {"input_ids": tokens_of(length=1)}, "cosine")
    assert samples == CALLS * SAMPLES


def test_perplexity_and_accuracy_are_those_of_the_whole_sequences(measure, plain):
    tokens = tokens_of()
    logits, _ = run_model(plain(), whole_call(tokens))
    likelihoods = np.take_along_axis(log_softmax(logits[:, :-1], -1), tokens[:, 1:, None], -1)
    score, _ = measure(plain(), {"input_ids": tokens}, "perplexity")
    assert_allclose(score, np.exp(-likelihoods.mean()), rtol=1e-5)
    assert measure(plain(), {"input_ids": tokens, "labels": logits.argmax(-1)}, "top1")[0] == 1


def test_labels_of_whole_sequences_get_no_later_calls(measure, plain):
    arrays = {"input_ids": tokens_of(), "labels": np.arange(SAMPLES)}
    assert measure(plain(), arrays, "cosine")[1] == SAMPLES


def test_later_calls_take_their_own_branch_and_keep_the_encoders_cache(measure, merged):
    model, arrays = merged(offset=1), heard()
    logits = run_model(model, first_merged_call(arrays))[0]
    error, _ = measure(model, arrays | {"labels": logits}, "mae")
    assert_allclose(error, (CALLS - 1) / (LENGTH + CALLS - 1), rtol=1e-4)


def test_both_branches_are_quantized_alike_at_any_rank_count(quantize, merged):
    model, split = merged(), {"batch_size": 4}
    result = quantize(model, heard(40), split=split)
    for layer in ("first_keys", "first_head", "cross", "later_keys", "later_head"):
        assert result.quantizer(layer, 0) is not None
    assert quantize(model, heard(40), ranks=3, split=split).model == result.model

    first = first_merged_call(heard(9))
    first["input_ids"], last = np.split(first["input_ids"], [4], axis=1)
    _, own, encoders = run_model(model, first)
    later = first | {"input_ids": last[:, :1], "use_cache_branch": np.array([True])}
    later |= {"past_key_values.0.decoder.key": own, "past_key_values.0.encoder.key": encoders}
    for call in (first, later):
        assert sqnr(run_model(model, call)[0], run_model(result.path, call)[0]) > 25


def test_a_plain_decoder_is_quantized_and_distilled(quantize, plain):
    steps = [{"quantize": {}}, {"distill": {"epochs": 1}}]
    result = quantize(plain(), {"input_ids": tokens_of(40)}, steps=steps)
    call = whole_call(tokens_of(9))
    assert result.quantizer("head", 0) is not None
    assert sqnr(run_model(plain(), call)[0], run_model(result.path, call)[0]) > 20


def test_a_cache_in_the_data_is_used_as_it_is(measure, merged):
    cache = {f"past_key_values.0.{side}.key": normal(6, 2, 8) for side in ("decoder", "encoder")}
    arrays = heard() | cache | {"input_ids": tokens_of(length=1)}
    logits = run_model(merged(), arrays | {"use_cache_branch": np.array([True])})[0]
    flag = {"use_cache_branch": [1]}
    error, samples = measure(merged(), arrays | {"labels": logits}, "mae", inputs=flag)
    assert error < 1e-5
    assert samples == SAMPLES


def test_an_input_that_no_output_continues_needs_data(measure, plain):
    message = measure(
        plain("past_values", "forecast"),
        whole_call(tokens_of()),
        "cosine",
        2,
        inputs={"cache_position": [0, 1, 2, 3, 4, 5, 6]},
    )
    assert "no array is named after the model's input 'past_values'" in message


def test_what_cannot_follow_the_calls_is_refused(measure, plain, merged):
    message = measure(merged(), heard(), "cosine", 2, inputs={"use_cache_branch": 0})
    assert "'use_cache_branch', which differs from call to call" in message
    arrays = {"input_ids": tokens_of(), "attention_mask": np.ones((SAMPLES, LENGTH + 2), np.int64)}
    assert "give the mask of the tokens alone" in measure(plain(), arrays, "cosine", 2)
