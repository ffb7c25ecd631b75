"""Measures a command's time and memory from outside."""

import itertools
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from harness.wring import WringError

SAMPLING_SECONDS = 0.02
SAMPLES_A_LISTING = 16  # listing processes takes CPU time from the command


@dataclass(frozen=True)
class Usage:
    seconds: float
    peak_private_mb: float
    status: int = 0


def private_bytes(process: psutil.Process) -> int:
    """Resident memory that is neither a mapped file nor shared: Linux's RssAnon."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0


def measure_command(command: list[Any], log: Path, also_allowed: int = 0) -> Usage:
    """The memory is the sum of each process's own peak, over the command and its descendants."""
    peaks: dict[int, int] = {}
    with log.open("w") as file:
        start = time.perf_counter()
        root = psutil.Popen([str(word) for word in command], stdout=file, stderr=subprocess.STDOUT)
        for sample in itertools.takewhile(lambda _: root.poll() is None, itertools.count()):
            if sample % SAMPLES_A_LISTING == 0:
                family = [root, *root.children(recursive=True)]
            for process in family:
                peaks[process.pid] = max(peaks.get(process.pid, 0), private_bytes(process))
            time.sleep(SAMPLING_SECONDS)
        seconds = time.perf_counter() - start
    if root.returncode not in (0, also_allowed):
        raise WringError(f"exit status {root.returncode}; see {log}")
    return Usage(seconds, sum(peaks.values()) / 1e6, root.returncode)
