"""A Piper voice, and silero-vad listening to that voice."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import onnxruntime
from harness.data import Arrays
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from piper import PiperVoice
from scipy.signal import resample_poly

from zoo.common import Builder, Sources, copy_packaged_model, save_batches

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
VOICE_RATE, VAD_RATE = 22050, 16000
RECORDINGS = {"calibration": 12, "eval": 6}
WINDOW, CONTEXT = 512, 64  # silero-vad reads each window with the end of the one before


def piper(sources: Sources, folder: Path) -> None:
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", VOICE), folder / "model.onnx")
    voice = PiperVoice.load(
        folder / "model.onnx", hf_hub_download("rhasspy/piper-voices", VOICE + ".json")
    )

    def sentences(split: Literal["train", "dev"], count: int) -> Iterator[Arrays]:
        for sentence in [text for text in sources.sst2(split)[0] if 15 < len(text) < 70][:count]:
            phonemes = voice.phonemes_to_ids(voice.phonemize(sentence)[0])
            yield {
                "input": np.array([phonemes], np.int64),
                "input_lengths": np.array([len(phonemes)], np.int64),
                "scales": np.array([0, 1, 0], np.float32),  # noise, length, duration noise
            }

    save_batches(folder / "calibration", sentences("train", 12))
    save_batches(folder / "eval", sentences("dev", 20))


def recordings(piper_folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Two seconds of noise around one second of each sentence, and which samples are speech."""
    session = onnxruntime.InferenceSession(piper_folder / "model.onnx")
    files = sorted((piper_folder / split).iterdir())[: RECORDINGS[split]]
    random = np.random.default_rng(len(files))
    audio = random.normal(size=(len(files), 2 * VAD_RATE)) * random.uniform(
        0.002, 0.05, (len(files), 1)
    )
    is_speech = np.zeros(audio.shape, bool)
    for row, file in enumerate(files):
        spoken = session.run(None, dict(np.load(file)))[0].ravel()
        speech = resample_poly(spoken, VAD_RATE, VOICE_RATE)[:VAD_RATE]
        start = random.integers(VAD_RATE // 4, 3 * VAD_RATE // 4)
        audio[row, start : start + len(speech)] += speech
        is_speech[row, start : start + len(speech)] = True
    return audio.astype(np.float32), is_speech


def silero_vad(sources: Sources, folder: Path) -> None:
    copy_packaged_model("silero-vad", "silero_vad/data/silero_vad.onnx", folder)
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def windows(split: str) -> Iterator[Arrays]:
        """One batch a time step, with the recurrent state that the float model had there."""
        audio, is_speech = recordings(sources.build_once("piper", piper), split)
        state = np.zeros((2, len(audio), 128), np.float32)
        for start in range(CONTEXT, audio.shape[1] - WINDOW, WINDOW):
            batch = {"input": audio[:, start - CONTEXT : start + WINDOW], "state": state}
            yield batch | {"labels": is_speech[:, start + WINDOW // 2].astype(np.int64)}
            _, state = session.run(None, batch | {"sr": np.array(VAD_RATE)})

    for split in ("calibration", "eval"):
        save_batches(folder / split, windows(split))


BUILDERS: dict[str, Builder] = {"piper": piper, "silero_vad": silero_vad}
