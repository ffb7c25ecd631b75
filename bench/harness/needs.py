"""What `wring check` says that a job will take."""

import re
import subprocess

from harness.results import Results
from harness.usage import Usage
from harness.wring import WringError

MOST_ERROR = 0.3
UNITS = {"B": 1e-6, "kB": 1e-3, "MB": 1, "GB": 1e3, "TB": 1e6, "s": 1, "min": 60, "h": 3600}


def foretell(command: list[str], ranks: int) -> Usage:
    """For all the `ranks` of a command that runs a recipe."""
    checking = ["check" if word == "run" else word for word in command]
    done = subprocess.run(checking, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise WringError(done.stderr)
    lines = "\n".join(re.findall(r"^(?:memory|disk|time) .*", done.stdout, re.MULTILINE))
    amounts = re.findall(rf"([\d.]+) ({'|'.join(UNITS)})\b", lines)
    memory, output, temporary, seconds = (float(amount) * UNITS[unit] for amount, unit in amounts)
    return Usage(seconds, memory * ranks, peak_disk_mb=output + temporary * ranks)


def compare(foretold: Usage, measured: Usage, results: Results) -> None:
    for name in ("peak_private_mb", "peak_disk_mb", "seconds"):
        said, was = getattr(foretold, name), getattr(measured, name)
        results.rows.append({"figure": name, "foretold": said, "measured": was})
        results.at_most(f"error in {name}", abs(said / was - 1), MOST_ERROR)
