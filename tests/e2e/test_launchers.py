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
        [[ $1 != --version ]] || exec echo "slurm ${SLURM:-24.05.4}"
        while [[ $1 == -* ]]; do shift; done; exec "$@" """,
    "mpirun": 'until [[ $1 == */wring ]]; do shift; done; exec "$@"',
    "scontrol": """[[ $2 != hostnames ]] || exec tr , '\\n' <<<"$3"
        [[ $1 != --details ]] || exec echo "$DETAILS"
        echo "JobId=7 ${JOB:-JobState=RUNNING PreemptTime=None} Partition=a" """,
    "wring": """[[ $1 != --version ]] || exec echo "${MPI:-Open MPI v5}"
        env -0 >environment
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

    def variables(self, prefix):
        """Those of the last rank's environment whose names start so."""
        entries = (self.folder / "environment").read_text().split("\0")
        return dict(entry.split("=", 1) for entry in entries if entry.startswith(prefix))

    def requeued(self):
        return self.words("scontrol") == ["requeue", "7"]


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_slurm_passes_every_word_on_and_the_users_options_last(cluster):
    cluster.run("slurm", "-N", "2", "--job-name=my job", "--", *AWKWARD)
    assert cluster.words("wring") == AWKWARD
    assert cluster.words("sbatch")[:9] == [
        *["--job-name=wring", "--requeue", "--open-mode=append", "--signal=B:USR1@120"],
        *["--exclusive", "--mem=0", "-N", "2", "--job-name=my job"],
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


@pytest.mark.parametrize(
    ("options", "variables", "memory"),
    [
        (["-N2"], {}, ["--mem=0"]),
        (["-n2", "--exclusive"], {}, ["--mem=0"]),
        (["-N2", "--mem-bind=local"], {}, ["--mem=0", "--mem-bind=local"]),
        (["-N2", "--mem", "8G"], {}, ["--mem"]),
        (["-N2", "--mem-per-cpu=1G"], {}, ["--mem-per-cpu=1G"]),
        (["-N2"], {"SBATCH_MEM_PER_GPU": "8G"}, []),
        (["-n2"], {}, []),
    ],
)
def test_a_whole_node_comes_with_its_memory(cluster, options, variables, memory):
    cluster.run("slurm", *options, "--", "run", **variables)
    assert [word for word in cluster.words("sbatch") if word.startswith("--mem")] == memory


def allocation_of(*nodes):
    """The variables of a job on (hosts, GRES), with the lines that scontrol prints for them."""
    lines = [f"     Nodes={hosts} CPU_IDs=0-3 Mem=8000 GRES={gres}" for hosts, gres in nodes]
    details = "\n".join(["JobId=7", "   NumNodes=3 NumCPUs=12", "   JOB_GRES=gpu:9", *lines])
    return {"SLURM_JOB_NUM_NODES": 3, "SLURM_GPUS_ON_NODE": 1, "DETAILS": details}


@pytest.mark.parametrize(
    "gres",
    [
        "gpu:3(IDX:0-2)",
        "gpu:a100:3(IDX:0,2-3)",
        "nic:1(IDX:0),gpu:a:2(IDX:0,2),gpu:1g.5gb:1(IDX:3)",
    ],
)
def test_each_node_gets_a_rank_for_each_of_its_own_gpus(cluster, gres):
    allocation = allocation_of(("a,b", "gpu:1(IDX:0)"), ("c", gres))
    cluster.run("slurm", "run", **allocation)
    placing = ["--ntasks=5", "--distribution=arbitrary", "--nodelist=a,b,c,c,c"]
    assert cluster.words("srun")[2:5] == placing
    assert cluster.variables("SLURM_GPUS=") == {"SLURM_GPUS": "5"}
    cluster.run("slurm", "run", SLURM_MPI_TYPE="none", **allocation)
    assert cluster.words("mpirun")[2:6] == ["-n", "5", "--host", "a,b,c,c,c"]


@pytest.mark.parametrize(("gres", "asked"), [("gpu:1(IDX:0)", {"SLURM_GPUS": "3"}), ("", {})])
def test_like_nodes_get_as_many_ranks_each(cluster, gres, asked):
    cluster.run("slurm", "run", **allocation_of(("a,b,c", gres)))
    assert cluster.words("srun")[2] == "--ntasks-per-node=1"
    assert cluster.variables("SLURM_GPUS=") == asked


@pytest.mark.parametrize(("version", "binding"), [("22.05.8", []), ("24.05.4", ["none"])])
@pytest.mark.parametrize(
    "asked",
    [
        {"SLURM_GPUS_PER_TASK": 1},
        {"SLURM_NTASKS_PER_GPU": 1},
        {"SLURM_TRES_PER_TASK": "gres/gpu=1", "SLURM_TRES_BIND": "gres/gpu:per_task:1"},
    ],
)
def test_ranks_see_all_the_gpus_of_their_node(cluster, asked, version, binding):
    cluster.run("slurm", "run", SLURM=version, SLURM_NTASKS=2, SLURM_GPUS_ON_NODE=2, **asked)
    options = dict(
        word.split("=", 1)
        for word in cluster.words("srun")
        if word.startswith("--") and "=" in word
    )
    assert options.get("--gpu-bind", "").split() == binding
    assert cluster.variables(("SLURM_GPUS", "SLURM_NTASKS", "SLURM_TRES")) == {
        "SLURM_NTASKS": "2",
        "SLURM_GPUS": "2",
        "SLURM_GPUS_ON_NODE": "2",
    }


def test_the_users_own_binding_of_gpus_stays(cluster):
    asked = {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "closest", "SLURM_GPUS_ON_NODE": "2"}
    cluster.run("slurm", "run", SLURM_NTASKS=2, **asked)
    assert cluster.words("srun")[:-3] == ["--mpi=pmix", "--wait=10", "--whole", "--cpu-bind=none"]
    assert cluster.variables("SLURM_GPU") == asked


@pytest.mark.parametrize(("visible", "own"), [("MIG-a,MIG-b,MIG-c", "MIG-b"), ("0,1", "0,1")])
def test_a_rank_takes_its_own_mig_slice(cluster, visible, own):
    cluster.run("slurm", "run", CUDA_VISIBLE_DEVICES=visible, SLURM_LOCALID=1)
    assert cluster.variables("CUDA_VISIBLE") == {"CUDA_VISIBLE_DEVICES": own}


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "4"},
        {"SLURM_STEP_NUM_TASKS": "4", "PMI_RANK": "0"},
        {"PMI_RANK": "0", "PMI_SIZE": "4"},
        {"PMI_RANK": "3"},
    ],
)
def test_processes_that_mpi_did_not_join_do_no_work(wring, write_recipe, classifier, variables):
    done = wring("run", write_recipe(classifier.recipe), status=2, env=os.environ | variables)
    assert "4 processes were started that cannot reach each other" in done.stderr
    assert "srun --mpi=pmix" in done.stderr
    assert not (classifier.folder / "out").exists()


def test_one_rank_of_mpirun_inside_a_larger_step_is_a_job(wring, write_recipe, classifier):
    step = {"SLURM_STEP_NUM_TASKS": "4", "PMI_RANK": "2", "PMI_SIZE": "4"}
    done = wring("check", write_recipe(classifier.recipe), ranks=1, env=os.environ | step)
    assert "1 rank of" in done.stdout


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
