"""Speech recognizers, listening to the Piper voice."""

import csv
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime
import soundfile
import torch
from harness.data import Arrays
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from piper import PiperVoice, SynthesisConfig
from scipy.signal import resample_poly
from transformers import Wav2Vec2ForCTC, WhisperForConditionalGeneration, WhisperProcessor

from zoo.common import BATCH, Builder, Named, Sources, export, save_batches
from zoo.speech import VOICE, VOICE_RATE, piper

RATE = 16000
SENTENCES = 8  # of each split
SPLITS = ("calibration", "eval")
WAV2VEC2 = "facebook/wav2vec2-base-960h"
WHISPER = "openai/whisper-tiny"
WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def spoken(sources: Sources, split: str) -> Iterator[NDArray[np.float32]]:
    folder = sources.build_once("piper", piper)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for file in sorted((folder / split).iterdir())[:SENTENCES]:
        yield resample_poly(session.run(None, dict(np.load(file)))[0].ravel(), RATE, VOICE_RATE)


def write_waveforms(sources: Sources, folder: Path, split: str) -> None:
    waveforms = ((audio - audio.mean()) / audio.std() for audio in spoken(sources, split))
    save_batches(
        folder / split, ({"input_values": each[None].astype(np.float32)} for each in waveforms)
    )


def wav2vec2(sources: Sources, folder: Path) -> None:
    for split in SPLITS:
        write_waveforms(sources, folder, split)
    model = Wav2Vec2ForCTC.from_pretrained(WAV2VEC2)
    inputs = {"input_values": (torch.randn(1, RATE), BATCH | {1: "samples"})}
    export(Named(model, inputs, ["logits"]), folder, inputs, {"logits": BATCH | {1: "frames"}})


def wav2vec2_files(sources: Sources, folder: Path) -> None:
    """The same model with its published files, and sentences as FLAC files at the voice's rate."""
    exported = sources.build_once("wav2vec2", wav2vec2)
    (folder / "model.onnx").symlink_to(Path("..") / exported.name / "model.onnx")
    for name in ("preprocessor_config.json", "tokenizer_config.json", "vocab.json", "config.json"):
        shutil.copyfile(hf_hub_download(WAV2VEC2, name), folder / name)
    voice = PiperVoice.load(
        *(hf_hub_download("rhasspy/piper-voices", VOICE + ending) for ending in ("", ".json"))
    )
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def record(split: str, source: Literal["train", "dev"], count: int) -> None:
        # SST-2 has "it 's" and "do n't", which nobody says.
        texts = [
            each for each in sources.sst2(source)[0] if 40 < len(each) < 90 and "'" not in each
        ]
        (folder / split).mkdir()
        with (folder / split / "metadata.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["file_name", "transcription"])
            for index, text in enumerate(texts[:count]):
                parts = [part.audio_float_array for part in voice.synthesize(text, steady)]
                soundfile.write(
                    folder / split / f"{index:03}.flac", np.concatenate(parts), VOICE_RATE
                )
                table.writerow([f"{index:03}.flac", text])

    record("calibration", "train", SENTENCES)
    record("eval", "dev", 40)


def whisper_encoder(sources: Sources, folder: Path) -> None:
    processor: Any = WhisperProcessor.from_pretrained(WHISPER)
    for split in SPLITS:
        spectra = (
            processor(audio, sampling_rate=RATE, return_tensors="np")["input_features"]
            for audio in spoken(sources, split)
        )
        save_batches(folder / split, ({"input_features": each} for each in spectra))
    encoder = WhisperForConditionalGeneration.from_pretrained(WHISPER).get_encoder()
    inputs = {"input_features": (torch.zeros(1, 80, 3000), BATCH)}
    outputs = {"last_hidden_state": BATCH}
    export(Named(encoder, inputs, outputs), folder, inputs, outputs)


def whisper_decoder(sources: Sources, folder: Path) -> None:
    """As Optimum exports it: an If chooses between the first call and those with a cache.

    The data holds the model's own transcripts, and no cache.
    """
    merged = hf_hub_download("Xenova/whisper-tiny", "onnx/decoder_model_merged.onnx")
    shutil.copyfile(merged, folder / "model.onnx")
    processor: Any = WhisperProcessor.from_pretrained(WHISPER)
    model: Any = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    model.requires_grad_(False)
    prompt = processor.tokenizer.convert_tokens_to_ids(WHISPER_PROMPT)

    def transcribe(file: Path) -> Arrays:
        heard = model.get_encoder()(torch.tensor(np.load(file)["input_features"]))
        tokens = model.generate(encoder_outputs=heard, language="en", task="transcribe")[0]
        words = [token for token in tokens.tolist() if token < processor.tokenizer.eos_token_id]
        return {
            "input_ids": np.array([prompt + words], np.int64),
            "encoder_hidden_states": heard.last_hidden_state.numpy(),
        }

    encoder = sources.build_once("whisper_encoder", whisper_encoder)
    for split in SPLITS:
        save_batches(folder / split, map(transcribe, sorted((encoder / split).glob("*.npz"))))


BUILDERS: dict[str, Builder] = {
    "wav2vec2": wav2vec2,
    "wav2vec2_files": wav2vec2_files,
    "whisper_encoder": whisper_encoder,
    "whisper_decoder": whisper_decoder,
}
