"""Runs libraries that are too large to install for the tests, in the Python that has them."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

PYTHON = os.environ.get("TRANSFORMERS_PYTHON", sys.executable)


@cache
def has_module(name):
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec('{name}'))"
    return subprocess.run([PYTHON, "-c", probe], check=False).returncode == 0


def needs(module):
    reason = f"TRANSFORMERS_PYTHON names no Python with {module}"
    return pytest.mark.skipif(not has_module(module), reason=reason)


def run_peer(script, scratch, ids, folders):
    """Runs a script of language/ on these tokens and folders, and gives its standard error."""
    np.save(scratch / "ids.npy", ids)
    command = [PYTHON, Path(__file__).parent / "language" / script, scratch / "ids.npy", *folders]
    quiet = os.environ | {"TQDM_DISABLE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=quiet)
    assert done.returncode == 0, done.stderr
    return done.stderr
