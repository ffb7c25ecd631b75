"""Small sounds, and a recognizer of tones that spell letters."""

import json
from pathlib import Path

import numpy as np
import soundfile

REFERENCES = Path(__file__).parent / "speech/references.npz"
EXTRACTORS = {
    "wav2vec2": ("Wav2Vec2FeatureExtractor", {}),
    "whisper": ("WhisperFeatureExtractor", {"chunk_length": 1}),
    "whisper_v3": ("WhisperFeatureExtractor", {"chunk_length": 1, "feature_size": 128}),
    "ast": ("ASTFeatureExtractor", {"max_length": 20}),
    "speech2text": ("Speech2TextFeatureExtractor", {"num_mel_bins": 24, "feature_size": 24}),
    "seamless": ("SeamlessM4TFeatureExtractor", {"num_mel_bins": 24, "padding_value": 1.0}),
}
LENGTHS = (2011, 2170, 16500)  # an odd and an even number of frames, and more than a window
RATES = ((8000, 1), (22050, 2), (44100, 6))

TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEHLOTW'É"]
FRAME = 64


def chirp(rate, channels=1, seconds=0.1):
    time = np.arange(int(rate * seconds))[:, None] / rate
    return 0.3 * np.sin(2 * np.pi * (300 + 100 * np.arange(channels) + 4000 * time) * time)


def noisy_chirp(length):
    noise = np.random.RandomState(length).normal(0.01, 0.02, length)
    return (chirp(16000, seconds=2)[:length, 0] + noise).astype(np.float32)


def tone(number, samples=FRAME, rate=16000):
    return np.cos(2 * np.pi * (number + 2) * (16000 / FRAME) * np.arange(samples) / rate)


def speak(path, text, rate=16000):
    """Each letter is its tone for two frames, and then the blank's for one."""
    numbers = [TOKENS.index(letter) for letter in text.replace(" ", "|")]
    frames = [tone(each, FRAME * rate // 16000, rate) for n in numbers for each in (n, n, 0)]
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, 0.4 * np.concatenate(frames), rate)
    return path


def write_recognizer(write_model, folder, takes_mask=False):
    """With the files that wav2vec2-base-960h has beside it."""
    folder.mkdir()
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(TOKENS)}))
    config = {"do_normalize": True, "feature_size": 1, "sampling_rate": 16000}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    count = len(TOKENS)
    mask = ", int64[N, T] attention_mask" if takes_mask else ""
    filters = np.stack([tone(number) for number in range(count)])[:, None] / FRAME
    return write_model(
        f"""g (float[N, T] input_values{mask}) => (float[N, F, {count}] logits) {{
            a = Unsqueeze(input_values, one) [filters] b = Conv<strides = [{FRAME}]>(a, w)
            c = Transpose<perm = [0, 2, 1]>(b) [head] d = MatMul(c, same) logits = Add(d, bias)
        }}""",
        {"one": np.array([1]), "w": filters.astype(np.float32)}
        | {"same": np.eye(count, dtype=np.float32)}
        # Silence is heard as a letter, so padding that counted would show.
        | {"bias": 0.1 * (np.arange(count) == TOKENS.index("W")).astype(np.float32)},
        name=f"{folder.name}/model.onnx",
    )
