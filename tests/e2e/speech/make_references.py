"""Writes references.npz: what `transformers` and librosa make of the sounds of sounds.py.

Run it from tests/e2e, as `python -m speech.make_references`, with torch, transformers and librosa.
"""

import json
import tempfile
from pathlib import Path

import librosa
import numpy as np
import soundfile
import transformers
from sounds import EXTRACTORS, LENGTHS, RATES, REFERENCES, chirp, noisy_chirp


def warped_distance(original, other):
    """As docs/results.md defines `mel_distance`, without its cost of a changed length."""
    keys = {"sr": 22050, "n_fft": 1024, "hop_length": 256, "n_mels": 40, "pad_mode": "reflect"}
    spectra = [librosa.feature.melspectrogram(y=sound, **keys) for sound in (original, other)]
    first, second = (10 * np.log10(np.maximum(each, 1e-6 * spectra[0].max())) for each in spectra)
    costs = np.sqrt(((first[:, :, None] - second[:, None]) ** 2).mean(axis=0))
    totals = librosa.sequence.dtw(C=costs, weights_mul=np.array([2, 1, 1]), backtrack=False)
    return (totals[-1, -1] + costs[0, 0]) / sum(costs.shape)


def main():
    arrays = {"librosa/warped": warped_distance(noisy_chirp(16500), noisy_chirp(16500)[1500:] / 2)}
    for case, (kind, keys) in EXTRACTORS.items():
        extractor = getattr(transformers, kind)(**keys)
        arrays[f"{case}/config"] = np.array(json.dumps(json.loads(extractor.to_json_string())))
        for length in LENGTHS:
            asks = {} if kind.startswith("AST") else {"return_attention_mask": True}
            result = extractor(
                noisy_chirp(length), sampling_rate=16000, return_tensors="np", **asks
            )
            arrays[f"{case}/{length}"] = result[extractor.model_input_names[0]]
            if asks:
                arrays[f"{case}/{length}/mask"] = result["attention_mask"]
    with tempfile.TemporaryDirectory() as folder:
        for rate, channels in RATES:
            soundfile.write(Path(folder) / "a.wav", chirp(rate, channels), rate, "FLOAT")
            arrays[f"librosa/{rate}"] = librosa.load(Path(folder) / "a.wav", sr=16000)[0]
    np.savez_compressed(REFERENCES, **arrays)


if __name__ == "__main__":
    main()
