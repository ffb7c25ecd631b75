"""Two hosts that are network namespaces, joined by a link with a set delay and rate.

It needs root and iproute2. This process carries the frames, since not every kernel has netem.
"""

import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from harness import REPOSITORY
from harness.projection import Network

TUNSETIFF, IFF_TAP_NO_PI = 0x400454CA, 0x1002
MTU = 60000  # few frames leave the cores to the ranks
ADDRESSES = ("10.78.0.1", "10.78.0.2")

# Stands in for ssh, and enters the second host.
SSH = """#!/bin/sh
while [ "${{1#-}}" != "$1" ]; do shift; done
shift
exec ip netns exec {host} unshare --uts sh -c "echo far >/proc/sys/kernel/hostname; $*"
"""


def carry(ends: list[int], network: Network, is_over: threading.Event) -> None:
    queues: list[deque[tuple[float, bytes]]] = [deque(), deque()]  # by the end that receives
    free_at = [0.0, 0.0]
    while not is_over.is_set():
        due = min((queue[0][0] for queue in queues if queue), default=time.monotonic() + 0.1)
        for end in select.select(ends, [], [], max(due - time.monotonic(), 0))[0]:
            frame, far = os.read(end, MTU + 100), 1 - ends.index(end)
            free_at[far] = max(free_at[far], time.monotonic()) + len(frame) / network.bytes_a_second
            queues[far].append((free_at[far] + network.hop_seconds, frame))
        for end, queue in zip(ends, queues, strict=True):
            while queue and queue[0][0] <= time.monotonic():
                os.write(end, queue.popleft()[1])


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def two_hosts(network: Network, scratch: Path) -> Iterator[list[str]]:
    """Gives the start of a command that runs wring with a rank on each."""
    hosts = [f"wring{os.getpid()}{side}" for side in "ab"]
    with ExitStack() as stack:
        ends = []
        for host, address in zip(hosts, ADDRESSES, strict=True):
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            stack.callback(os.close, ends[-1])
            fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH", host.encode(), IFF_TAP_NO_PI))
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
            ip(f"link set {host} netns {host}")
            ip(f"-netns {host} address add {address}/24 dev {host}")
            ip(f"-netns {host} link set {host} up mtu {MTU}")
            ip(f"-netns {host} link set lo up")
        is_over = threading.Event()
        carrier = threading.Thread(target=carry, args=(ends, network, is_over))
        carrier.start()
        stack.callback(carrier.join)
        stack.callback(is_over.set)

        (scratch / "hosts").write_text("\n".join(ADDRESSES))
        (scratch / "ssh").write_text(SSH.format(host=hosts[1]))
        (scratch / "ssh").chmod(0o755)
        tcp = ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp"]
        launcher = [str(REPOSITORY / "launch/hosts"), str(scratch / "hosts"), *tcp, "--"]
        path = f"PATH={scratch}:{os.environ['PATH']}"
        yield ["env", path, "ip", "netns", "exec", hosts[0], *launcher]
