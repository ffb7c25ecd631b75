"""A dead or stuck rank ends the job with a message, and no wait of a healthy job does."""

import fcntl
import os
import signal
import socket
import time

import numpy as np
import pytest
from checkout import PROGRAM
from held_job import (
    LIMIT,
    errors_of,
    held_recipe,
    processes_in,
    ranks_in,
    wait_until,
    wait_until_held,
)
from PIL import Image

HOST = socket.gethostname()
FOR_THE_LIMIT = f"for {LIMIT} s (communication.timeout)"


@pytest.fixture
def start_held(tmp_path, start_wring, write_recipe, classifier):
    def start(ranks):
        job = start_wring("run", write_recipe(held_recipe(classifier)), ranks=ranks)
        wait_until_held(tmp_path, job)
        return job

    return start


@pytest.mark.parametrize(("frozen", "witness"), [(0, 1), (2, 0)])
def test_a_frozen_rank_is_named(tmp_path, start_held, frozen, witness):
    job = start_held(3)
    os.kill(ranks_in(tmp_path)[frozen], signal.SIGSTOP)
    assert errors_of(job, tmp_path) == [
        f"rank {witness} on {HOST} has heard nothing from rank {frozen} on {HOST} {FOR_THE_LIMIT}"
    ]


def test_a_killed_rank_ends_the_job(tmp_path, start_held):
    job = start_held(3)
    os.kill(ranks_in(tmp_path)[1], signal.SIGKILL)
    _, stderr = job.communicate(timeout=90)
    assert job.returncode == 128 + signal.SIGKILL
    assert "rank 1" in stderr
    wait_until(lambda: not processes_in(tmp_path))


@pytest.mark.parametrize("ranks", [None, 3])
def test_long_waits_and_a_suspension_end_nothing(tmp_path, start_held, ranks):
    job = start_held(ranks)
    time.sleep(1.5 * LIMIT)
    suspended = [int(process.name) for process in processes_in(tmp_path)]
    for signal_number, seconds in [(signal.SIGSTOP, 1.5 * LIMIT), (signal.SIGCONT, 0.5)]:
        for process in suspended:
            try:
                os.kill(process, signal_number)
            except ProcessLookupError:
                continue  # one of the metric's `sleep`s
        time.sleep(seconds)
    (tmp_path / "released").touch()
    _, stderr = job.communicate(timeout=90)
    assert job.returncode == 0, stderr


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_read_that_never_returns_is_named(tmp_path, start_wring, write_recipe, classifier, ranks):
    for number in range(8):
        Image.fromarray(np.full((8, 8, 3), number, np.uint8)).save(tmp_path / f"{number}.png")
    (tmp_path / "list.txt").write_text("".join(f"{number}.png 0\n" for number in range(8)))
    data = {"calibration": {"path": "list.txt", "batch_size": 1}}
    recipe = write_recipe(classifier.recipe | {"data": data, "communication": {"timeout": LIMIT}})
    # Whoever opens a leased file waits, by default for 45 s, as on a file system that has hung.
    with (tmp_path / "5.png").open("rb") as image:
        try:
            fcntl.fcntl(image, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end this process
            fcntl.fcntl(image, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError:
            pytest.skip("this file system has no leases")
        message = errors_of(start_wring("run", recipe, ranks=ranks), tmp_path)[0]
    assert f"on {HOST} has been blocked on " in message
    assert message.endswith(f"5.png {FOR_THE_LIMIT}")


def test_a_rank_that_never_starts_ends_the_job(tmp_path, start_wring, monkeypatch):
    program = tmp_path / "wring"
    program.write_text(f'#!/bin/sh\n[ $PMIX_RANK = 0 ] || exec sleep 99\nexec "{PROGRAM}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("WRING_PROGRAM", str(program))
    monkeypatch.setenv("WRING_START_TIMEOUT", str(LIMIT))
    assert errors_of(start_wring("--version", ranks=2), tmp_path) == [
        f"rank 0 on {HOST} has waited for the other ranks to start for {LIMIT} s "
        "(WRING_START_TIMEOUT)"
    ]


def test_a_shutdown_that_never_ends_is_cut_short(tmp_path, start_held):
    job = start_held(2)
    job.send_signal(signal.SIGSTOP)  # ranks take their leave through mpirun
    (tmp_path / "released").touch()
    try:
        wait_until(lambda: len(ranks_in(tmp_path)) < 2)
    finally:
        job.send_signal(signal.SIGCONT)
    assert errors_of(job, tmp_path)[0].endswith(f"to shut MPI down {FOR_THE_LIMIT}")


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_bad_start_limit_is_refused(wring, monkeypatch, value):
    monkeypatch.setenv("WRING_START_TIMEOUT", value)
    assert f"and not '{value}'" in wring("--version", ranks=1, status=2).stderr
