"""What the benchmarks' workloads have in common."""

import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# Runs our benchmark binary with these arguments, and gives the lines that it prints.
Ours = Callable[..., list[dict[str, Any]]]

# Shares of the largest value. f16 keeps 11 bits and bf16 8, and a model rounds to them many times.
TOLERANCES = {"f32": 2e-4, "f16": 1e-2, "bf16": 3e-2}
WARMUP = 10
# The threads of each side on the CPU.
THREADS = int(os.environ.get("STREAM_EXECUTOR_CPU_THREADS") or len(os.sched_getaffinity(0)))


def error_of(found: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest expected value."""
    if found.shape != expected.shape:
        return float("inf")
    return float(np.abs(found - expected).max() / np.abs(expected).max())


def agrees(name: str, found: Array, expected: Array, tolerance: float) -> bool:
    """Prints how far the answer of `name` is off, and returns whether that is allowed."""
    error = error_of(found, expected)
    verdict = "agrees" if error <= tolerance else "DIFFERS"
    print(
        f"  {name} {verdict}: off by {error:.1e} of the largest value; {tolerance:.0e} is allowed"
    )
    return error <= tolerance


class Rival(Protocol):
    """What a comparison needs of a peer."""

    name: str
    answer: Array

    def median_ms(self, runs: int) -> float: ...


@dataclass
class Peer:
    """Another way to run a workload. `run` waits for its result, which `read` brings to the host."""

    name: str
    run: Callable[[], Any]
    read: Callable[[Any], Array] = np.asarray
    first_ms: float = field(init=False)
    answer: Array = field(init=False)

    def __post_init__(self) -> None:
        start = time.perf_counter()
        result = self.run()
        self.first_ms = (time.perf_counter() - start) * 1e3
        self.answer = self.read(result)

    def median_ms(self, runs: int) -> float:
        times = []
        for _ in range(WARMUP + runs):
            start = time.perf_counter()
            self.run()
            times.append(time.perf_counter() - start)
        return statistics.median(times[WARMUP:]) * 1e3


@dataclass
class Case:
    """A workload as each side runs it."""

    arguments: list[str]
    inputs: dict[str, Array]
    peers: Sequence[Rival]
    dtype: str = "f32"
    # The right answer, where it comes from elsewhere than the first peer.
    expected: Array | None = None
    timed: bool = True
    # In place of the name that our binary gives the work.
    name: str | None = None
    # In place of the tolerance of `dtype`.
    tolerance: float | None = None
    # Other arguments for our own binary, which is then a peer too.
    baseline: list[str] | None = None
