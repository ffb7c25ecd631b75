"""Four ranks on four hosts, which are network namespaces joined by a switch, over TCP."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest
from checkout import PROGRAM, ROOT, TOOLCHAIN
from held_job import LIMIT, errors_of, held_recipe, processes_in, ranks_in, wait_until_held
from job import Job

IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")
ADDRESSES = [f"10.77.0.{number}" for number in range(1, 5)]

# Enters the host with that address, where it has a name, a /dev/shm and an environment of its own.
SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
host=host${{1##*.}}
shift
exec {ip} netns exec {prefix}$host unshare --uts env -i PATH=/usr/bin:/bin HOME=/ {kept} \\
  sh -c "echo $host >/proc/sys/kernel/hostname; mount -t tmpfs shm /dev/shm; $*"
"""


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.prefix = f"wring-test-{os.getpid()}-"
        self.namespaces = []

    def ip(self, namespace, command):
        words = [IP, "-netns", self.prefix + namespace, *command.split()]
        subprocess.run(words, check=True)

    def add(self, namespace, address=None):
        subprocess.run([IP, "netns", "add", self.prefix + namespace], check=True)
        self.namespaces.append(self.prefix + namespace)
        if address:
            peer = f"peer name eth0 netns {self.prefix}{namespace}"
            self.ip("switch", f"link add {namespace} up master ports type veth {peer}")
            self.ip(namespace, f"address add {address}/24 dev eth0")
            self.ip(namespace, "link set eth0 up")
            self.ip(namespace, "link set lo up")

    def start(self, *arguments):
        """Runs launch/hosts on a fifth host."""
        (self.folder / "hosts").write_text("\n".join(ADDRESSES))
        ssh = self.folder / "bin/ssh"
        ssh.parent.mkdir()
        names = [name for name in os.environ if name.endswith(("SAN_OPTIONS", "MCA_memory"))]
        kept = shlex.join(f"{name}={os.environ[name]}" for name in names)  # for launch/sanitize
        ssh.write_text(SSH.format(ip=IP, prefix=self.prefix, kept=kept))
        ssh.chmod(0o755)
        tcp = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
        launcher = [ROOT / "launch/hosts", "hosts", *tcp, "--"]
        return Job(
            [IP, "netns", "exec", self.prefix + "login", *launcher, *arguments],
            cwd=self.folder,
            env=os.environ | {"PATH": f"{ssh.parent}:{os.environ['PATH']}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


@pytest.fixture
def network(tmp_path):
    if IP is None or os.geteuid() != 0:
        pytest.skip("network namespaces need root, and iproute2's `ip`")
    network = Network(tmp_path)
    try:
        try:
            network.add("switch")
            network.ip("switch", "link add ports up type bridge")
        except subprocess.CalledProcessError:
            pytest.skip("this machine does not let root make a network namespace with a bridge")
        network.add("login", "10.77.0.100")
        for number, address in enumerate(ADDRESSES, 1):
            network.add(f"host{number}", address)
        yield network
    finally:
        for process in processes_in(tmp_path):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(process.name), signal.SIGKILL)
        for namespace in network.namespaces:
            subprocess.run([IP, "netns", "delete", namespace], check=True)


def test_four_hosts_write_the_bytes_of_one_rank(network, wring, write_recipe, classifier):
    recipe = write_recipe(classifier.recipe)
    output = """it's "$HOME" * ;x"""
    job = network.start("run", recipe, "--output", output)
    _, stderr = job.communicate(timeout=120)
    assert job.returncode == 0, stderr
    wring("run", recipe)
    assert classifier.result(output)["model.onnx"] == classifier.result()["model.onnx"]
    assert classifier.report(output)["hosts"] == ["host1", "host2", "host3", "host4"]


def test_ranks_on_one_host_use_no_network(network, write_recipe, classifier):
    """On some hosts Open MPI's TCP finds no route between the ranks, and says so on each."""
    mpirun = [TOOLCHAIN / "bin/mpirun", "-n", "2", "--oversubscribe", "--allow-run-as-root"]
    command = [IP, "netns", "exec", network.prefix + "host1", *mpirun]
    command += ["--mca", "btl_base_verbose", "10", PROGRAM, "run", write_recipe(classifier.recipe)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert set(re.findall(r"initializing btl component (\w+)", done.stderr)) == {"self", "sm"}
    assert classifier.report()["ranks"] == 2


def test_a_cut_link_ends_the_job(tmp_path, network, write_recipe, classifier):
    job = network.start("run", write_recipe(held_recipe(classifier)))
    wait_until_held(tmp_path, job)
    network.ip("switch", "link set host3 nomaster")
    assert (
        f"rank 3 on host4 has heard nothing from rank 2 on host3 for {LIMIT} s "
        "(communication.timeout)"
    ) in errors_of(job, tmp_path, remaining=ranks_in)  # Open MPI's daemon on host3 outlives them


def test_a_cut_that_the_heartbeats_do_not_cross_ends_it(
    tmp_path, network, write_recipe, classifier
):
    job = network.start("run", write_recipe(held_recipe(classifier)))
    wait_until_held(tmp_path, job)
    network.ip("host1", f"neighbour replace {ADDRESSES[2]} dev eth0 lladdr 02:00:00:00:00:01")
    (tmp_path / "released").touch()
    assert errors_of(job, tmp_path) == [
        "rank 0 on host1 and all the other ranks are alive, but have waited for one message "
        f"for {LIMIT} s (communication.timeout)"
    ]
