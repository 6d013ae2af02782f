"""Timing helpers that tolerate variation in machine speed."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

# A child's peak memory starts at its parent's, so a small launcher process spawns the command.
_LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[2:]], os.environ), 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, file=open(sys.argv[1], "w"), flush=True)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ProcessResult(NamedTuple):
    seconds: float
    peak_mb: float
    output: bytes


def measure_median_seconds(functions: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Return each function's median seconds. Runs are interleaved, so that a slowdown affects all equally."""
    seconds: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds):
        for times, run in zip(seconds, functions, strict=True):
            times.append(time_call(run)[0])
    return list(map(statistics.median, seconds))


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def run_python(*arguments: object) -> ProcessResult:
    """Run Python in a subprocess, and measure its time and peak memory. Requires Linux."""
    _compile_bytecode()
    with tempfile.NamedTemporaryFile("r") as measurement_file:
        argv = [sys.executable, "-Sc", _LAUNCHER, measurement_file.name, *map(str, arguments)]
        if (process := subprocess.run(argv, capture_output=True, check=False)).returncode:
            raise SystemExit(f"{arguments} failed:\n{process.stderr.decode()}")
        seconds, peak_mb = map(float, measurement_file.read().split())
    return ProcessResult(seconds, peak_mb, process.stdout)


def run_engine(*arguments: object) -> ProcessResult:
    return run_python("-m", "engine", *arguments)


def measure_median_run(run: Callable[[], ProcessResult], rounds: int) -> ProcessResult:
    return sorted(run() for _ in range(rounds))[rounds // 2]


@cache
def _compile_bytecode() -> None:
    """Compile the packages to bytecode, as pip does on installation."""
    for package in ("engine", "ledger", "recipes", "guards"):
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
