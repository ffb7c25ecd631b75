"""Catches a run's checkpoints, and puts any one of them back as if the run had died there."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

# The final evaluation runs this, before a finished run deletes its checkpoints.
KEEP_A_COPY = {"metric": "command", "command": ["sh", "-c", "cp -r out/checkpoints kept; echo 1"]}
AT_EVERY_CHANCE = {"every": 0, "keep": 1000}


def result_in(folder):
    """What must be the same however often a run was stopped."""
    report = json.loads((folder / "report.json").read_text())
    steps = [step | {"seconds": 0, "reused": False} for step in report["steps"]]
    metrics = [metric for metric in report["metrics"] if metric["name"] != "command"]
    return next(folder.glob("model.*")).read_bytes(), steps, metrics


def reused_in(folder):
    return [step["reused"] for step in json.loads((folder / "report.json").read_text())["steps"]]


@dataclass
class Caught:
    kept: Path
    log: str

    @classmethod
    def after_run(cls, folder):
        return cls(folder / "kept", (folder / "out/wring.log").read_text())

    @property
    def names(self):
        """In the order written."""
        return re.findall(r"wrote .*/(\S+\.checkpoint)", self.log)

    def last_before(self, words):
        """The place of the last checkpoint before the log's last line with those."""
        return len(Caught(self.kept, self.log.rpartition(words)[0]).names) - 1

    def spread(self, count, step=None):
        """The places of up to `count` checkpoints within steps, or within that one."""
        names = self.names
        places = [
            place
            for place, name in enumerate(names)
            if name.startswith("progress")
            and step in (None, 1 + sum(other.startswith("step") for other in names[:place]))
        ]
        return sorted({places[(2 * at + 1) * len(places) // (2 * count)] for at in range(count)})

    def put_back(self, place, output):
        """Leaves `output` with the steps' files before `place`, and the last two others."""
        shutil.rmtree(output)
        (output / "checkpoints").mkdir(parents=True)
        names = self.names[: place + 1]
        progress = [name for name in names if name.startswith("progress")]
        for name in set(names) - set(progress[:-2]):
            shutil.copy(self.kept / name, output / "checkpoints")
