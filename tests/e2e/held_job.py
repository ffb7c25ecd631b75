"""A job that stays in its `command` metric until it is let go, and ways to find its processes."""

import time
from pathlib import Path

LIMIT = 3  # seconds; a healthy rank on a loaded machine must get its turn within it
METRIC = "touch held; until [ -e released ]; do sleep 0.1; done; echo 1"


def held_recipe(classifier, **keys):
    metric = {"metric": "command", "command": ["sh", "-c", METRIC]}
    return classifier.recipe | {"evaluate": metric, "communication": {"timeout": LIMIT}} | keys


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.05)


def wait_until_held(folder, job):
    wait_until(lambda: (folder / "held").exists() or job.poll() is not None)
    assert job.poll() is None, job.communicate()


def processes_in(folder):
    """The /proc folders of the living processes that work in `folder`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink() == folder:
                found.append(process)
        except OSError:
            continue
    return found


def ranks_in(folder):
    """Process ids, by rank."""
    ranks = {}
    for process in processes_in(folder):
        try:
            variables = (process / "environ").read_bytes().split(b"\0")
        except OSError:
            continue
        for variable in variables:
            if variable.startswith(b"PMIX_RANK="):
                ranks[int(variable.split(b"=")[1])] = int(process.name)
    return ranks


def errors_of(job, folder, remaining=processes_in):
    """Waits for the job to fail with status 1, leaving no process, and gives its messages."""
    _, stderr = job.communicate(timeout=90)
    assert job.returncode == 1, stderr
    wait_until(lambda: not remaining(folder), 30)
    return [line.removeprefix("error: ") for line in stderr.splitlines() if "error: " in line]
