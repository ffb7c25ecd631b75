"""llama.cpp's programs, from the PATH: the peer that quantizes GGUF files, and their judge."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from harness import REPOSITORY
from harness.texts import CALIBRATION_CHUNKS, HELD_OUT_CHUNKS, TOKENS_OF_CHUNK, write_texts

MODELS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2": "openai-community/gpt2",
}

type Divergences = dict[str, list[float]]  # by text: the mean KL of each chunk


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def mean_of(divergences: Divergences, texts: tuple[str, ...]) -> float:
    return float(np.mean([chunk for text in texts for chunk in divergences[text]]))


def paired_ratio(own: Divergences, peer: Divergences, texts: tuple[str, ...]) -> tuple[float, str]:
    """The ratio of the means, and its 95% interval from resampling the chunks in pairs."""
    a, b = (np.concatenate([each[text] for text in texts]) for each in (own, peer))
    draws = np.random.default_rng(0).integers(len(a), size=(2000, len(a)))
    low, high = np.percentile(a[draws].sum(1) / b[draws].sum(1), [2.5, 97.5])
    return float(a.sum() / b.sum()), f"{low:.2f} to {high:.2f}"


@dataclass(frozen=True)
class Judge:
    """One model, with what llama.cpp has made of it. Delete `cache` to make that again."""

    folder: Path
    cache: Path

    @staticmethod
    def prepare(name: str, data: Path, cache: Path) -> "Judge":
        patterns = ["*.json", "model.safetensors"]
        judge = Judge(Path(snapshot_download(MODELS[name], allow_patterns=patterns)), cache)
        if not judge.original.exists():
            write_texts(data, cache)
            judge.cut("calibration", CALIBRATION_CHUNKS)
            for text, chunks in HELD_OUT_CHUNKS.items():
                judge.cut(text, chunks)
            run(REPOSITORY / "build/wring", "convert", judge.folder, judge.original)
        return judge

    @property
    def original(self) -> Path:
        return self.cache / "original.gguf"

    def text(self, name: str) -> Path:
        return self.cache / f"{name}.txt"

    def cut(self, name: str, chunks: int) -> None:
        """So that every program reads the same chunks, with no option to say how many."""
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        whole = self.text(name).read_text()
        spare = 16
        end = tokenizer.encode(whole).offsets[chunks * TOKENS_OF_CHUNK + spare][1]
        self.text(name).write_text(whole[:end])

    def reading(self, program: str, model: Path, text: str) -> list[object]:
        sizes = ["--ctx-size", TOKENS_OF_CHUNK, "--batch-size", TOKENS_OF_CHUNK]
        return [program, "--model", model, "--file", self.text(text), "--no-escape", *sizes]

    def quantize(self, mix: str) -> Path:
        """By `llama-quantize`, with an importance matrix from the calibration text."""
        matrix, result = self.cache / "imatrix.gguf", self.cache / f"{mix}.gguf"
        if not matrix.exists():
            reading = self.reading("llama-imatrix", self.original, "calibration")
            run(*reading, "--process-output", "--no-ppl", "--output", matrix)
        if not result.exists():
            run("llama-quantize", "--imatrix", matrix, self.original, result, mix)
        return result

    def chunks_of(self, model: Path, text: str) -> list[float]:
        logits = self.cache / f"{text}.logits"
        if not logits.exists():
            reading = self.reading("llama-perplexity", self.original, text)
            run(*reading, "--kl-divergence-base", logits)
        reading = self.reading("llama-perplexity", model, text)
        printed = run(*reading, "--kl-divergence-base", logits, "--kl-divergence")
        # A row for each chunk has running means: of perplexity, of its log ratio, and then of KL.
        rows = re.findall(r"^ *\d+ +(?:\S+ +± +\S+ +){2}(\S+) +±", printed, re.MULTILINE)
        totals = np.array(rows, float) * np.arange(1, HELD_OUT_CHUNKS[text] + 1)
        return [float(chunk) for chunk in np.diff(totals, prepend=0)]

    def divergences(self, model: Path) -> Divergences:
        return {text: self.chunks_of(model, text) for text in HELD_OUT_CHUNKS}

    def peer_divergences(self, mix: str) -> Divergences:
        kept = self.cache / f"{mix}.npz"
        if not kept.exists():
            np.savez(kept, allow_pickle=False, **self.divergences(self.quantize(mix)))
        return {text: chunks.tolist() for text, chunks in np.load(kept).items()}
