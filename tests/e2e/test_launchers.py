"""launch/slurm and launch/hosts, among stand-ins that record how they were called."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from checkout import ROOT
from held_job import wait_until
from job import Job

AWKWARD = ["run", "my recipe.yaml", "--set", """a='b' "$c" `d` *\n\\""", ""]
RECORD = """#!/bin/bash
printf '%s\\0' "$@" >"$(basename "$0").words"
"""
# Each goes on to run its program, as the real one would.
STAND_INS = {
    "sbatch": 'until [[ $1 == */slurm-job ]]; do shift; done; cp "$1" copy; exec ./copy "${@:2}"',
    "srun": """[[ $1 != --mpi=list ]] || exec echo "${PLUGINS:-pmi2 pmix}"
        while [[ $1 == -* ]]; do shift; done; exec "$@" """,
    "mpirun": 'until [[ $1 == */wring ]]; do shift; done; exec "$@"',
    "scontrol": 'echo "JobId=7 ${JOB:-JobState=RUNNING PreemptTime=None} Partition=a"',
    "wring": """[[ $1 != --version ]] || exec echo "${MPI:-Open MPI v5}"
        [[ $STATUS == wait ]] || exit "$STATUS"
        trap 'exit ${ON_SIGNAL:-75}' USR1; echo $PPID >started; while :; do sleep 0.05; done""",
}


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.programs = folder / "stand ins"
        self.programs.mkdir()
        for name, text in STAND_INS.items():
            (self.programs / name).write_text(RECORD + text)
            (self.programs / name).chmod(0o755)

    def start(self, launcher, *arguments, **variables):
        environment = {
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "WRING_PROGRAM": self.programs / "wring",
            "WRING_MPIRUN": self.programs / "mpirun",
            "SLURM_JOB_ID": 7,
            "STATUS": 0,
        }
        return Job(
            [ROOT / "launch" / launcher, *arguments],
            cwd=self.folder,
            env={name: str(value) for name, value in (environment | variables).items()},
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, status=0, **variables):
        job = self.start(*arguments, **variables)
        _, stderr = job.communicate(timeout=60)
        assert job.returncode == status, stderr
        return stderr

    def start_waiting(self, *arguments, **variables):
        """Gives the job, and the id of the parent of its rank, once that is running."""
        job = self.start(*arguments, STATUS="wait", **variables)
        started = self.folder / "started"
        wait_until(lambda: started.exists() and started.read_text())
        return job, int(started.read_text())

    def words(self, program):
        """The arguments of its last call."""
        record = self.folder / f"{program}.words"
        return record.read_text().split("\0")[:-1] if record.exists() else []

    def requeued(self):
        return self.words("scontrol") == ["requeue", "7"]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_slurm_passes_every_word_on_and_the_users_options_last(cluster):
    cluster.run("slurm", "-N", "2", "--job-name=my job", "--", *AWKWARD)
    assert cluster.words("wring") == AWKWARD
    assert cluster.words("sbatch")[:8] == [
        *["--job-name=wring", "--requeue", "--open-mode=append", "--signal=B:USR1@120"],
        *["--exclusive", "-N", "2", "--job-name=my job"],
    ]


@pytest.mark.parametrize("option", ["-n4", "-c8", "--gres=gpu:2", "--ntasks-per-node=2"])
def test_slurm_takes_no_whole_node_if_less_is_asked_for(cluster, option):
    cluster.run("slurm", option, "--", "run")
    assert "--exclusive" not in cluster.words("sbatch")


@pytest.mark.parametrize(
    ("allocation", "options"),
    [
        ({}, "--ntasks-per-node=1 --overcommit --whole --cpu-bind=none"),
        ({"SLURM_GPUS_ON_NODE": 4}, "--ntasks-per-node=4 --overcommit --whole --cpu-bind=none"),
        ({"SLURM_NTASKS": 3, "SLURM_GPUS_ON_NODE": 4}, "--whole --cpu-bind=none"),
        ({"SLURM_NTASKS": 3, "SLURM_CPUS_PER_TASK": 8}, "--cpus-per-task=8 --cpu-bind=cores"),
    ],
)
def test_the_ranks_follow_the_allocation(cluster, allocation, options):
    cluster.run("slurm", "run", **allocation)
    assert cluster.words("srun")[:-3] == ["--mpi=pmix", "--wait=10", *options.split()]


def test_another_mpi_gets_pmi2_and_a_slurm_without_pmix_gets_mpirun(cluster):
    cluster.run("slurm", "run", MPI="MPICH Version: 4.3")
    assert cluster.words("srun")[0] == "--mpi=pmi2"
    assert not cluster.words("mpirun")
    cluster.run("slurm", *AWKWARD, PLUGINS="pmi2")
    assert cluster.words("mpirun")[-len(AWKWARD) :] == AWKWARD


def test_only_the_first_start_is_fresh(cluster):
    cluster.run("slurm", "run", "--fresh", "a.yaml")
    assert cluster.words("wring") == ["run", "--fresh", "a.yaml"]
    cluster.run("slurm", "run", "--fresh", "a.yaml", SLURM_RESTART_COUNT=1)
    assert cluster.words("wring") == ["run", "a.yaml"]


@pytest.mark.parametrize(
    ("status", "job", "ending", "requeued"),
    [
        *[(status, "JobState=RUNNING PreemptTime=None", status, False) for status in range(4)],
        (137, "JobState=RUNNING PreemptTime=None", 1, False),
        (75, "JobState=RUNNING PreemptTime=None", 75, True),
        (1, "JobState=RUNNING PreemptTime=2030-01-02T03:04:05", 75, True),
        (0, "JobState=RUNNING PreemptTime=2030-01-02T03:04:05", 0, False),
        (75, "JobState=COMPLETING PreemptTime=None", 75, False),
    ],
)
def test_only_an_interrupted_job_is_requeued(cluster, status, job, ending, requeued):
    cluster.run("slurm", "run", STATUS=status, JOB=job, status=ending)
    assert cluster.requeued() == requeued


@pytest.mark.parametrize("on_signal", [75, 1])
def test_the_warning_of_the_time_limit_reaches_the_rank(cluster, on_signal):
    job, _ = cluster.start_waiting("slurm", "run", ON_SIGNAL=on_signal)
    job.send_signal(signal.SIGUSR1)
    assert "Requeueing job 7" in job.communicate(timeout=60)[1]
    assert cluster.requeued()


def test_a_job_that_keeps_failing_at_the_warning_is_given_up(cluster):
    job, _ = cluster.start_waiting("slurm", "run", ON_SIGNAL=1, SLURM_RESTART_COUNT=5)
    job.send_signal(signal.SIGUSR1)
    job.communicate(timeout=60)
    assert job.returncode == 1
    assert not cluster.requeued()


def test_the_sigterm_of_a_preemption_asks_for_a_checkpoint(cluster):
    job, task = cluster.start_waiting("slurm", "run")
    rank = int(Path(f"/proc/{task}/task/{task}/children").read_text())
    for process in (rank, task):
        os.kill(process, signal.SIGTERM)
    job.communicate(timeout=60)
    assert job.returncode == 75
    assert cluster.requeued()


def test_hosts_have_one_rank_unless_they_have_slots(cluster):
    (cluster.folder / "my hosts").write_text("# ours\na\r\n\n  b.example\tslots=8 # GPUs\nc")
    cluster.run("hosts", "my hosts", *AWKWARD, STATUS=3, status=3, NCCL_DEBUG="INFO")
    assert cluster.words("wring") == AWKWARD
    command = " ".join(cluster.words("mpirun"))
    assert command.startswith("--host a:1,b.example:8,c:1 --bind-to none ")
    assert " -x PATH -x NCCL_DEBUG " in command

    cluster.run("hosts", "my hosts", "--bind-to", "numa", "--", "run")
    assert "none" not in cluster.words("mpirun")


def test_hosts_passes_sigusr1_on(cluster):
    (cluster.folder / "hosts").write_text("a")
    job, _ = cluster.start_waiting("hosts", "hosts", "run")
    job.send_signal(signal.SIGUSR1)
    job.communicate(timeout=60)
    assert job.returncode == 75


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        ("", ["slurm"], "usage:"),
        ("", ["slurm", "-N", "2", "run"], "usage:"),
        ("a", ["hosts", "hosts"], "usage:"),
        ("a", ["hosts", "missing", "run"], "cannot read the host file missing"),
        ("# none", ["hosts", "hosts", "run"], "names no host"),
        ("a\nb slots=0", ["hosts", "hosts", "run"], "hosts:2: expected HOST"),
        ("-v", ["hosts", "hosts", "run"], "hosts:1: expected HOST"),
    ],
)
def test_mistakes_start_nothing(cluster, content, arguments, message):
    (cluster.folder / "hosts").write_text(content)
    assert message in cluster.run(*arguments, status=2)
    assert not list(cluster.folder.glob("*.words"))
