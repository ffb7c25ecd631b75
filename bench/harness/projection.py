"""From the trace of a job on one thread, to its time on many ranks of one thread each.

Batches and tasks are shared out whole. All other time is serial, and so is whatever a pass takes
beyond its count of batches at the pace of its quickest. A collective costs 2 log2(ranks) hops, up a
tree and down, and twice its bytes; it overlaps nothing. The time to start a job does not grow with
its ranks.
"""

import heapq
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

from harness.usage import measure_command

COLLECTIVES_OF_DEALING = 6  # the rounds of a pass, which its span hides
# A round's tasks come in waves as large as the ranks need, so they count as one lot.
IN_WAVES, BETWEEN_ROUNDS = "rounding", "running a segment"


@dataclass(frozen=True)
class Network:
    hop_seconds: float
    bytes_a_second: float


@dataclass(frozen=True)
class Span:
    """A line of the file that WRING_TRACE names."""

    kind: str
    seconds: float
    amount: int
    parts: list[float]
    name: str

    @staticmethod
    def parse(line: str) -> "Span":
        kind, seconds, amount, parts, name = line.split("\t")
        each = [float(part) for part in parts.split(",") if part]
        return Span(kind, float(seconds), int(amount), each, name)


def longest_share(tasks: list[float], ranks: int, in_turn: bool) -> float:
    if in_turn:
        return max((sum(tasks[rank::ranks]) for rank in range(ranks)), default=0)
    ends = [0.0] * ranks
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


@dataclass(frozen=True)
class Trace:
    spans: list[Span]
    seconds: float  # of the whole command

    @staticmethod
    def record(command: list[str], scratch: Path) -> "Trace":
        file = scratch / "trace.tsv"
        traced = ["env", f"WRING_TRACE={os.fspath(file)}", *command]
        seconds = measure_command(traced, scratch / "traced.log").seconds
        spans: list[Span] = []
        wave: int | None = None
        for span in map(Span.parse, file.read_text().splitlines()):
            if span.name == IN_WAVES and wave is not None:
                pooled = spans[wave].parts + span.parts
                spans[wave] = replace(span, seconds=sum(pooled), parts=pooled)
                continue
            if span.kind == "dealt tasks" and span.name == IN_WAVES:
                wave = len(spans)
            elif span.name == BETWEEN_ROUNDS:
                wave = None
            spans.append(span)
        return Trace(spans, seconds)

    def count(self, kinds: tuple[str, ...]) -> int:
        return sum(span.kind in kinds for span in self.spans)

    def seconds_on(self, ranks: int, network: Network, growth: dict[str, float]) -> float:
        """A pass that `growth` names has so many times its batches."""
        hops = 2 * math.ceil(math.log2(ranks)) * network.hop_seconds
        total = self.seconds
        for span in self.spans:
            if span.kind == "batches":
                each = min(span.parts) or span.seconds / span.amount
                batches = math.ceil(span.amount * growth.get(span.name, 1))
                total += each * (math.ceil(batches / ranks) - span.amount)
            elif span.kind.endswith("tasks"):
                total += longest_share(span.parts, ranks, span.kind != "tasks") - sum(span.parts)
            elif ranks > 1:
                total += hops + 2 * span.amount / network.bytes_a_second
            if span.kind in ("batches", "tasks") and any(span.parts):
                total += COLLECTIVES_OF_DEALING * hops
        return total

    def efficiency(self, ranks: int, network: Network, growth: dict[str, float]) -> float:
        alone, together = (self.seconds_on(count, network, growth) for count in (1, ranks))
        return alone / (ranks * together)
