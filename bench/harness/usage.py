"""Measures a command's time and memory from outside."""

import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

SAMPLING_SECONDS = 0.02


@dataclass(frozen=True)
class Usage:
    status: int
    seconds: float
    peak_private_mb: float


def private_bytes(process: psutil.Process) -> int:
    """Resident memory that is neither a mapped file nor shared: Linux's RssAnon."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0


def measure_command(command: list[str], log: Path) -> Usage:
    """The memory is the sum of each process's own peak, over the command and its descendants."""
    peaks: dict[int, int] = {}
    with log.open("w") as file:
        start = time.perf_counter()
        root = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT)
        while root.poll() is None:
            for process in (root, *root.children(recursive=True)):
                peaks[process.pid] = max(peaks.get(process.pid, 0), private_bytes(process))
            time.sleep(SAMPLING_SECONDS)
        return Usage(root.returncode, time.perf_counter() - start, sum(peaks.values()) / 1e6)
