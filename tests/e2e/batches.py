"""Runs tests/support/dump_batches.cpp, to see what a data set delivers to a model."""

import subprocess
from dataclasses import dataclass

import numpy as np
from checkout import BUILD

PROGRAM = BUILD / "tests/dump_batches"


@dataclass
class Batches:
    arrays: dict
    output: str  # the log, then where each label is written

    def each(self, name):
        """One array a batch, for "inputs/x", "labels/labels", "mask" or "counts"."""
        count = sum(key.endswith("/counts") for key in self.arrays)
        return [self.arrays[f"{batch}/{name}"] for batch in range(count)]

    def joined(self, name):
        return np.concatenate(self.each(name))

    @property
    def x(self):
        return self.joined("inputs/x")

    @property
    def labels(self):
        return self.joined("labels/labels")


def run(path, inputs, options, status):
    """Runs in the folder of `path`. A tuple is a list of numbers; a list repeats the key."""
    arguments = [PROGRAM, ".batches.npz", f"path={path.name}"]
    for key, values in {"input": inputs, **options}.items():
        for value in values if isinstance(values, list) else [values]:
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            arguments.append(f"{key}={text}")
    done = subprocess.run(
        arguments, cwd=path.parent, capture_output=True, errors="replace", timeout=60
    )
    assert done.returncode == status, done.stderr
    return done


def read(path, inputs, **options):
    done = run(path, inputs, options, 0)
    with np.load(path.parent / ".batches.npz") as arrays:
        return Batches(dict(arrays), done.stdout)


def refusal(path, inputs, **options):
    """The one line of an InputError."""
    (message,) = run(path, inputs, options, 2).stderr.splitlines()
    return message


def assert_mentions(message, *parts):
    for part in parts:
        assert part in message
