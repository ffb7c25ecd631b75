"""Measures a command's time and memory from outside."""

import itertools
import shutil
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
    peak_disk_mb: float = 0  # of the files in the log's folder, plus that of the rest of its disk


def private_bytes(process: psutil.Process) -> int:
    """Resident memory that is neither a mapped file nor shared: Linux's RssAnon."""
    with suppress(psutil.NoSuchProcess):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0


def disk_bytes(folder: Path) -> tuple[int, int]:
    """Used by its files, and by the rest of its file system, which has the nameless ones."""
    own = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):
            own += file.stat().st_blocks * 512
    return own, shutil.disk_usage(folder).used - own


def measure_command(
    command: list[Any], log: Path, also_allowed: int = 0, watches_disk: bool = False
) -> Usage:
    """The memory is the sum of each process's own peak, over the command and its descendants."""
    peaks: dict[int, int] = {}
    disk = [disk_bytes(log.parent)] if watches_disk else []
    with log.open("w") as file:
        start = time.perf_counter()
        root = psutil.Popen([str(word) for word in command], stdout=file, stderr=subprocess.STDOUT)
        for sample in itertools.takewhile(lambda _: root.poll() is None, itertools.count()):
            if sample % SAMPLES_A_LISTING == 0:
                family = [root, *root.children(recursive=True)]
                disk += [disk_bytes(log.parent)] if watches_disk else []
            for process in family:
                peaks[process.pid] = max(peaks.get(process.pid, 0), private_bytes(process))
            time.sleep(SAMPLING_SECONDS)
        seconds = time.perf_counter() - start
    if root.returncode not in (0, also_allowed):
        raise WringError(f"exit status {root.returncode}; see {log}")
    growth = sum(max(each) - each[0] for each in zip(*disk, strict=True))
    return Usage(seconds, sum(peaks.values()) / 1e6, root.returncode, growth / 1e6)
