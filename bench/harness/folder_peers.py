"""Runs the peers that quantize a Hugging Face folder, and measures them from outside."""

import json
from pathlib import Path
from typing import Any

from harness.language import kept
from harness.llm_compressor import peer_python
from harness.texts import CALIBRATION_CHUNKS, TOKENS_OF_CHUNK
from harness.usage import measure_command
from harness.wring import children_cpu_seconds


def usage_of(command: list[Any], log: Path) -> dict[str, float]:
    before = children_cpu_seconds()
    megabytes = measure_command(command, log).peak_private_mb
    return {"CPU seconds": children_cpu_seconds() - before, "private MB": megabytes}


def run_peer(job: dict[str, Any], model: Path, text: Path, output: Path) -> dict[str, float]:
    """On one thread, unless `output` holds its result already. peer_jobs.py reads the job."""
    output.mkdir(parents=True, exist_ok=True)
    files = {"model": str(model), "text": str(text), "output": str(output)}
    sizes = {"chunks": CALIBRATION_CHUNKS, "tokens": TOKENS_OF_CHUNK}
    script = Path(__file__).with_name("peer_jobs.py")
    command = [*peer_python(1), script, json.dumps(job | files | sizes)]
    return kept(output / "usage.json", lambda: usage_of(command, output / "peer.log"))
