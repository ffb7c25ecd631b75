"""llama.cpp's programs, from the PATH: the peer that quantizes GGUF files, and their judge."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import PROGRAM
from harness.language import Divergences, download, kept
from harness.texts import (
    CALIBRATION_CHUNKS,
    HELD_OUT_CHUNKS,
    TOKENS_OF_CHUNK,
    cut_text,
    write_texts,
)
from harness.wring import Recipe


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


@dataclass(frozen=True)
class Judge:
    """One model, with what llama.cpp has made of it. Delete `cache` to make that again."""

    folder: Path
    cache: Path

    @staticmethod
    def prepare(name: str, data: Path, cache: Path) -> "Judge":
        judge = Judge(download(name), cache)
        if not judge.original.exists():
            write_texts(data, cache)
            cut_text(judge.text("calibration"), judge.folder, CALIBRATION_CHUNKS)
            for text, chunks in HELD_OUT_CHUNKS.items():
                cut_text(judge.text(text), judge.folder, chunks)
            run(PROGRAM, "convert", judge.folder, judge.original)
        return judge

    @property
    def original(self) -> Path:
        return self.cache / "original.gguf"

    def text(self, name: str) -> Path:
        return self.cache / f"{name}.txt"

    def recipe(self, steps: list[Recipe]) -> Recipe:
        data = {"calibration": str(self.text("calibration"))}
        return {"model": str(self.folder), "format": "gguf", "data": data, "steps": steps}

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
        return kept(self.cache / f"{mix}.json", lambda: self.divergences(self.quantize(mix)))
