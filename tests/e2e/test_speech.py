"""Word error rates of CTC models, and the spectral measure that judges a voice."""

import json

import jiwer
import numpy as np
import pytest
from page import Page
from sounds import REFERENCES, TOKENS, noisy_chirp, speak, write_recognizer
from wording import lacks

# What the recognizer will hear, and the transcript as a person typed it.
UTTERANCES = [
    ("HELLO TO ALL", "Hello, to all!"),
    ("A CAT ATE THE COD", "\u201cA cat\u2014ate the cod.\u201d"),
    ("HE'D HATE THE ÉCLAT", "He\u2019d hate 'the' e\u0301clat"),
    ("THE OLD TOAD", "the bold old road"),
    ("A BAD BAD DEAL", "a deal"),
    ("WELL", ""),
]
SAID = ["hello to all", "a cat ate the cod", "he'd hate the éclat", "the bold old road", "a deal"]
EXPECTED = jiwer.wer([*SAID, ""], [heard.lower() for heard, _ in UTTERANCES])


@pytest.fixture
def run(wring, write_recipe, tmp_path):
    def run(status=0, ranks=None, **recipe):
        path = write_recipe({"output": "out"} | recipe)
        done = wring("run", path, "--fresh", status=status, ranks=ranks)
        return (
            done.stderr if status == 2 else json.loads((tmp_path / "out/report.json").read_text())
        )

    return run


@pytest.fixture
def speech(tmp_path):
    """Speakers' folders are numbered, as LibriSpeech's are."""
    for number, (heard, typed) in enumerate(UTTERANCES):
        path = tmp_path / f"speech/{8 + number}/take.flac"
        speak(path, heard, rate=(16000, 48000)[number % 2])
        path.with_suffix(".txt").write_text(typed)
    return tmp_path / "speech"


@pytest.fixture
def recognizer(write_model, tmp_path):
    return write_recognizer(write_model, tmp_path / "model")


def by_name(report):
    return {metric["name"]: metric for metric in report["metrics"]}


def test_a_folder_of_sounds_gives_jiwers_rate_at_any_rank_count(run, recognizer, speech):
    data = {"calibration": speech, "eval": speech}
    one, three = (run(ranks=n, model=recognizer, data=data, steps=["quantize"]) for n in (None, 3))
    assert one["metrics"] == three["metrics"]
    wer = one["metrics"][0]
    assert (wer["name"], wer["passed"]) == ("wer", True)
    assert wer["baseline"] == wer["compressed"] == pytest.approx(EXPECTED)


@pytest.mark.parametrize("step", [{"distill": {"iterations": 3}}, {"quantize": {"max_drop": 0.01}}])
def test_sounds_serve_steps_that_train_and_score(step, run, recognizer, speech):
    data = {"calibration": speech, "tune": speech, "eval": speech}
    steps = ["quantize", step] if "distill" in step else [step]
    assert run(model=recognizer, data=data, steps=steps)["metric"]["compressed"] == pytest.approx(
        EXPECTED
    )


@pytest.mark.parametrize(
    ("typed", "wer", "has_marks"),
    [
        ("0 46797 The old toad.", 0, False),
        ("<sil> the [door slams] old toad </s>", 0, True),
        ("0 1 the old toad", 2 / 5, False),
        ("the old toad [1]", 1 / 4, False),
    ],
)
def test_sample_ranges_and_marks_are_no_words(run, recognizer, tmp_path, typed, wer, has_marks):
    speak(tmp_path / "speech/SA1.wav", "THE OLD TOAD").with_suffix(".TXT").write_text(typed)
    report = run(model=recognizer, data={"eval": "speech"})
    assert report["metric"]["baseline"] == pytest.approx(wer)
    assert any("not counted as words" in line for line in report["warnings"]) == has_marks


def test_padding_is_not_heard(run, write_model, speech, tmp_path):
    model = write_recognizer(write_model, tmp_path / "model", takes_mask=True)
    report = run(model=model, data={"eval": {"path": speech, "batch_size": 4}}, evaluate="wer")
    assert report["metrics"][0]["baseline"] == pytest.approx(EXPECTED)


def test_keys_stand_in_for_the_files_beside_the_model(run, recognizer, speech, tmp_path):
    for name in ("vocab.json", "preprocessor_config.json"):
        (recognizer.parent / name).unlink()
    keys = {"sample_rate": 16000, "normalize": True}
    recipe = {"model": recognizer, "data": {"eval": speech, "preprocess": keys}, "evaluate": "wer"}
    assert "vocab.json or tokens.txt" in run(2, **recipe)

    pieces = [{"<pad>": "<blk>", "|": "\u2581"}.get(token, token.lower()) for token in TOKENS]
    lines = [f"{piece} {number}\r\n" for number, piece in enumerate(pieces)]
    keys["vocabulary"] = tmp_path / "pieces.txt"
    keys["vocabulary"].write_text("".join(lines))
    assert run(**recipe)["metrics"][0]["baseline"] == pytest.approx(EXPECTED)
    keys["vocabulary"].write_text("".join(lines[:8]))
    assert "[batch, frames, 8]" in run(2, **recipe)
    keys["resize"] = 224
    assert "keys for images" in run(2, **recipe)


def test_gates_on_wer(run, recognizer, speech, write_model, tmp_path):
    recipe = {"model": recognizer, "data": {"eval": speech}}
    deaf = write_model(
        f"""g (float[N, T] input_values) => (float[N, F, {len(TOKENS)}] logits) {{
            a = Unsqueeze(input_values, two) logits = MatMul(a, w) }}""",
        {"two": np.array([2]), "w": np.zeros((1, len(TOKENS)), np.float32)},
        name="model/deaf.onnx",
    )
    wer = run(3, **recipe, compressed=deaf, evaluate={"metric": "wer", "max_drop": 0.5})["metric"]
    assert (wer["compressed"], wer["passed"]) == (1, False)
    assert "for 5%, write 0.05" in run(2, **recipe, evaluate={"metric": "wer", "at_most": 5})
    for number in range(20):
        speak(tmp_path / f"other/{number}.wav", "HELLO").with_suffix(".lab").write_text("goodbye")
    message = run(2, model=recognizer, data={"eval": "other"}, steps=["quantize_weights"])
    assert "no better than guessing" in message


def test_a_changed_transcript_is_measured_again(wring, write_recipe, recognizer, speech, tmp_path):
    recipe = {"model": recognizer, "output": "out", "data": {"eval": speech}}
    path = write_recipe(recipe | {"steps": ["quantize_weights"]})
    rates = []
    for text in ("", "well"):
        (speech / "13/take.txt").write_text(text)
        wring("run", path)
        rates.append(json.loads((tmp_path / "out/report.json").read_text())["metric"]["baseline"])
    assert rates[0] == pytest.approx(EXPECTED) and rates[1] < rates[0]


@pytest.fixture
def write_voice(write_model, tmp_path):
    """Each token is a tone, whose length a layer decides."""
    np.savez(tmp_path / "text.npz", tokens=np.random.RandomState(0).randint(0, 8, (6, 12)))

    def write(name, pace=1.0, pitch=1.0, gain=1.0):
        return write_model(
            """g (int64[1, T] tokens) => (float[1, 1, S] sound) {
                flat = Reshape(tokens, any) pitches = Gather(table, flat)
                [durations] lengths = MatMul(pitches, weights)
                total = ReduceSum<keepdims = 0>(lengths)
                count = Floor(total) time = Range(zero, count, one)
                size = Size(flat) width = Cast<to = 1>(size) share = Div(time, count)
                place = Mul(share, width) index = Cast<to = 7>(place) now = Gather(pitches, index)
                speed = MatMul(now, first) phase = Mul(speed, time) wave = Sin(phase)
                loud = Mul(wave, gain) sound = Reshape(loud, shape)
            }""",
            {"any": np.array([-1]), "shape": np.array([1, 1, -1]), "gain": np.float32(gain)}
            | {"table": np.stack([np.linspace(0.1, 1.5, 8), np.ones(8)], 1).astype(np.float32)}
            | {"weights": np.float32([0, 2500 * pace]), "first": np.float32([pitch, 0])}
            | {"zero": np.float32(0), "one": np.float32(1)},
            name=name,
        )

    return write


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"pace": 1.03}, 0),
        ({"pace": 2}, 3),
        ({"pitch": 1.4}, 3),
        ({"gain": 0}, 3),
        ({"gain": np.nan}, 3),
    ],
)
def test_a_voice_is_judged_by_its_spectrum(change, status, run, write_voice):
    models = {"model": write_voice("model.onnx"), "compressed": write_voice("b.onnx", **change)}
    report = run(status, **models, data={"eval": "text.npz"})
    assert (report["metric"]["name"], report["metric"]["passed"]) == ("mel_distance", status == 0)
    if "pace" in change:
        assert by_name(report)["sqnr"]["compressed"] is None


def test_a_voice_out_of_phase_is_not_called_unlike(run, write_voice, tmp_path):
    models = {"model": write_voice("model.onnx"), "compressed": write_voice("b.onnx", gain=-1)}
    assert run(**models, data={"eval": "text.npz"})["sqnr_db"] < 0
    assert lacks("".join(Page(tmp_path / "out").body[0].itertext()), "Its outputs are")


def test_mel_distance_is_that_of_librosas_spectra_and_warping(run, write_model, tmp_path):
    np.save(tmp_path / "x.npy", noisy_chirp(16500)[None])
    whole = write_model("g (float[1, T] x) => (float[1, S] y) { y = Identity(x) }")
    part = write_model(
        "g (float[1, T] x) => (float[1, S] y) { a = Slice(x, start, end, one) y = Mul(a, half) }",
        {"start": np.array([1500]), "end": np.array([16500]), "one": np.array([1])}
        | {"half": np.float32(0.5)},
        name="part.onnx",
    )
    gate = {"metric": "mel_distance", "at_most": 100}
    report = run(model=whole, compressed=part, data={"eval": "x.npy"}, evaluate=gate)
    expected = np.load(REFERENCES)["librosa/warped"] + 10 * np.log(16500 / 15000)
    assert report["metric"]["compressed"] == pytest.approx(expected, abs=1e-4)
