"""Sound files reach a model as librosa and the feature extractors of `transformers` give them."""

import json

import numpy as np
import pytest
import soundfile
from batches import assert_mentions, read, refusal
from sounds import EXTRACTORS, LENGTHS, RATES, REFERENCES, chirp, noisy_chirp

WAVEFORM = "x:float32:-1,-1"
SPOKEN = {"a": "Hello, world.", "take 2": 'She said "go; now"', "é": "it's"}


@pytest.fixture
def sounds(tmp_path):
    (tmp_path / "sounds").mkdir()
    return tmp_path / "sounds"


@pytest.fixture(scope="module")
def references():
    return dict(np.load(REFERENCES))


@pytest.fixture
def spoken(sounds):
    for number, name in enumerate(SPOKEN):
        soundfile.write(sounds / f"{name}.wav", noisy_chirp(500 + number), 16000)
    return sounds


def transcripts(path, **options):
    """By the length of the sound, which tells them apart."""
    batches = read(path, WAVEFORM, sample_rate=16000, **options)
    pairs = zip(batches.each("inputs/x"), batches.each("labels/labels"), strict=True)
    names = list(SPOKEN)
    return {names[x.size - 500]: text.tobytes().rstrip(b"\0").decode() for x, text in pairs}


@pytest.mark.parametrize("case", EXTRACTORS)
def test_a_front_end_gives_what_transformers_does(case, sounds, tmp_path, references):
    (tmp_path / "preprocessor_config.json").write_text(str(references[f"{case}/config"]))
    for length in LENGTHS:
        soundfile.write(sounds / f"{length:05}.wav", noisy_chirp(length), 16000, "FLOAT")
    axes = ",".join(["-1"] * references[f"{case}/{LENGTHS[0]}"].ndim)
    inputs = [f"x:float32:{axes}", "attention_mask:int64:-1,-1"]
    batches = read(sounds, inputs, model=tmp_path / "model.onnx", batch_size=1)
    for at, length in enumerate(LENGTHS):
        expected = references[f"{case}/{length}"]
        assert batches.each("inputs/x")[at].shape == expected.shape
        np.testing.assert_allclose(batches.each("inputs/x")[at], expected, atol=1e-4)
        if (mask := references.get(f"{case}/{length}/mask")) is not None:
            np.testing.assert_array_equal(batches.each("inputs/attention_mask")[at], mask)


@pytest.mark.parametrize(("rate", "channels"), RATES)
def test_any_rate_and_channels_give_what_librosa_does(rate, channels, sounds, references):
    soundfile.write(sounds / "a.wav", chirp(rate, channels), rate, "FLOAT")
    sound = read(sounds, WAVEFORM, sample_rate=16000).x[0]
    np.testing.assert_allclose(sound, references[f"librosa/{rate}"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "form", "subtype"),
    [
        ("a.WAV", "WAV", "PCM_U8"),
        ("a.wav", "WAVEX", "PCM_24"),
        ("a.wav", "FLAC", "PCM_16"),
        ("a.aiff", "AIFF", "PCM_32"),
        ("a.sph", "NIST", "ULAW"),
        ("a.ogg", "OGG", "VORBIS"),
        ("a.opus", "OGG", "OPUS"),
        ("a.mp3", "MP3", "MPEG_LAYER_III"),
    ],
)
def test_formats_are_told_by_their_content(name, form, subtype, sounds):
    soundfile.write(sounds / name, chirp(16000, 2, 0.5), 16000, subtype, format=form)
    for stray in ("._a.wav", "cover.jpg", "README.txt", "Thumbs.db"):
        (sounds / stray).write_bytes(b"\0\1")
    expected = soundfile.read(sounds / name)[0].mean(axis=1)
    np.testing.assert_allclose(read(sounds, WAVEFORM, sample_rate=16000).x[0], expected, atol=1e-3)


def test_the_models_input_decides_the_layout_and_the_length(sounds, tmp_path, references):
    short, long = noisy_chirp(2011), noisy_chirp(16500)
    soundfile.write(sounds / "a.wav", short, 16000, "FLOAT")
    soundfile.write(sounds / "b.wav", long, 16000, "FLOAT")
    batches = read(sounds, ["x:float32:-1,1,3000", "lengths:int32:-1"], sample_rate=16000)
    np.testing.assert_array_equal(batches.x[:, 0], [np.pad(short, (0, 989)), long[:3000]])
    assert list(batches.joined("inputs/lengths")) == [2011, 3000]

    config = {"feature_extractor": json.loads(str(references["whisper/config"]))}
    (tmp_path / "processor_config.json").write_text(json.dumps(config))
    turned = read(sounds, "x:float32:-1,1,-1,80", model=tmp_path / "onnx/model.onnx").x
    np.testing.assert_allclose(turned[0, 0].T, references["whisper/2011"][0], atol=1e-4)
    message = refusal(sounds, "x:float32:-1,128,100", model=tmp_path / "model.onnx")
    assert_mentions(message, "[?, 80, 100]", "[?, 128, 100]")


LISTS = {
    "spaces": 'a.wav Hello, world.\ntake 2.wav She said "go; now"\né.wav it\'s\n',
    "windows": '\ufeff# mine\r\n\r\n.\\a.wav\tHello, world.\r\n"take 2.wav"\tShe said "go; now"\r\n'
    "é.wav\tit's\t\r\n",
    "csv": 'Exported today\nID,Transcript,Length,Path\n1,"Hello, world.",2,a.wav\n'
    '2,"She said ""go; now""",2,take 2.wav\n3,it\'s,2,é.wav\n,,,\n',
    "unquoted": 'file_name,text\na.wav,Hello, world.\ntake 2.wav,She said "go; now"\né.wav,it\'s',
    "no header": 'a.wav;Hello, world.\ntake 2.wav;"She said ""go; now"""\né.wav;it\'s',
    "common voice": "client_id\tpath\tsentence_id\tsentence\tage\nx\ta.wav\t1\tHello, world.\t\n"
    'y\ttake 2.wav\t2\tShe said "go; now"\t20\nz\té.wav\t3\tit\'s\t\n',
    "ljspeech": 'a|Hi|Hello, world.\ntake 2|She said "go; now"\né|it is|it\'s\n',
    "nemo": "\n".join(
        json.dumps({"audio_filepath": f"{name}.wav", "duration": 1, "text": text})
        for name, text in SPOKEN.items()
    ),
}


@pytest.mark.parametrize("form", LISTS)
def test_transcripts_are_read_as_people_save_them(form, spoken):
    (spoken / "mine.txt").write_bytes(LISTS[form].encode())
    found = [transcripts(spoken / "mine.txt"), transcripts(spoken, labels="sounds/mine.txt")]
    (spoken / "mine.txt").rename(spoken / "metadata.csv")
    for each in [*found, transcripts(spoken)]:
        assert {name: text.replace(", ", ",") for name, text in each.items()} == {
            name: text.replace(", ", ",") for name, text in SPOKEN.items()
        }


def test_a_folder_may_be_librispeechs_or_have_a_text_for_each_sound(spoken):
    for name, text in SPOKEN.items():
        (spoken / f"{name}.TXT").write_text("\ufeff" + text)
    assert transcripts(spoken) == SPOKEN
    for number, (name, text) in enumerate(SPOKEN.items()):
        chapter = spoken / f"{number}/7"
        chapter.mkdir(parents=True)
        (spoken / f"{name}.wav").rename(chapter / f"{number}-7-0000.wav")
        (chapter / f"{number}-7.trans.txt").write_text(f"{number}-7-0000 {text}\n")
    assert transcripts(spoken) == SPOKEN


def test_numbers_in_the_place_of_transcripts_are_classes(spoken):
    (spoken / "list.csv").write_text("path,label\na.wav,3\né.wav,0\n")
    assert list(read(spoken / "list.csv", WAVEFORM, sample_rate=16000).labels) == [3, 0]


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        (b"a.wav one\r\n\r\nb c.wav two\r\n", ["list.txt:3", "no sound 'b c.wav'"]),
        (b"a.wav one\ntake 2.wav\n", ["list.txt:2", "no transcript"]),
        (b"a.wav\t1.5\tone\n", ["list.txt:1", "name them in a first line"]),
        (b"a.wav,one,1.5\n", ["list.txt:1", "name them in a first line"]),
        (b"path,text,age\na.wav,one, two,20\n", ["list.txt:2", "quotes"]),
        (b"a.wav one\ntake 2.wav caf\xe9\n", ["list.txt:2", "UTF-8"]),
        (b'{"audio_filepath": "a.wav", "offset": 2.5, "text": "one"}', ["list.txt:1", "offset"]),
        (b"path,text\n", ["no sound files"]),
    ],
)
def test_a_faulty_list_is_refused_by_its_line(content, parts, spoken):
    (spoken / "list.txt").write_bytes(content)
    assert_mentions(refusal(spoken / "list.txt", WAVEFORM, sample_rate=16000), *parts)


def test_transcripts_that_are_missing_or_in_doubt_are_refused(spoken):
    (spoken / "a.txt").write_text("one")
    assert_mentions(refusal(spoken, WAVEFORM, sample_rate=16000), "take 2.wav", "no transcript")
    (spoken / "metadata.csv").write_text("a.wav,one\na.wav,two\n")
    assert_mentions(refusal(spoken, WAVEFORM, sample_rate=16000), "metadata.csv:2", "another")


def test_sounds_that_cannot_serve_are_refused_by_name(sounds):
    def refused(*parts, **options):
        assert_mentions(refusal(sounds, WAVEFORM, **({"sample_rate": 16000} | options)), *parts)

    path = sounds / "a.wav"
    path.write_bytes(b"not a sound at all")
    refused("a.wav", "cannot be read")
    soundfile.write(path, np.zeros(0), 16000)
    refused("a.wav", "no sound")
    soundfile.write(path, [0, np.nan], 16000, "FLOAT")
    refused("a.wav", "NaN")
    soundfile.write(path, np.zeros(181_000), 1000)
    refused("a.wav", "181 s", "limit is 180")
    soundfile.write(path, noisy_chirp(16500), 16000, format="FLAC")
    path.write_bytes(path.read_bytes()[:12000])
    refused("a.wav", "damaged")
    soundfile.write(path, noisy_chirp(500), 16000)
    soundfile.write(sounds / "b.wav", noisy_chirp(600), 16000)
    refused("b.wav", "batch_size to 1", batch_size=2)
    assert_mentions(refusal(sounds, WAVEFORM), "sample rate is not known", "sample_rate")
    assert_mentions(refusal(path, WAVEFORM, sample_rate=16000), "a single sound")


@pytest.mark.parametrize(
    ("keys", "options", "parts"),
    [
        ({"feature_extractor_type": "ClapFeatureExtractor"}, {}, ["Clap", ".npz"]),
        ({"hop_length": 0}, {}, ["hop_length"]),
        ({"n_fft": "many"}, {}, ["wrong type"]),
        ({}, {"sample_rate": 44100}, ["16000 Hz", "44100"]),
        ({}, {"normalize": True}, ["`normalize` is for waveforms"]),
        ({"feature_extractor_type": "ASTFeatureExtractor"}, {}, ["too short"]),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(keys, options, parts, sounds, references):
    soundfile.write(sounds / "a.wav", noisy_chirp(399), 16000)
    config = json.loads(str(references["whisper/config"])) | keys
    (sounds.parent / "my.json").write_text("\ufeff" + json.dumps(config))
    assert_mentions(refusal(sounds, "x:float32:-1,-1,-1", config="my.json", **options), *parts)
