"""Helpers that run the engine in child processes: API calls through a fork server, commands in a new one."""

import ctypes
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time

from engine import api

FORK_CONTEXT = multiprocessing.get_context("forkserver")
FORK_CONTEXT.set_forkserver_preload(["tests.faults.processes", "numpy.ma"])
_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE = 24, 1


def run_worker(root, pipe, calls):
    """Run the API `calls`. Send "started" on `pipe`, then the name of each call after it returns."""
    workspace = api.Workspace(root)
    pipe.send("started")
    for name, *arguments in calls:
        getattr(api, name)(workspace, *arguments)
        pipe.send(name)


def start_worker(root, calls):
    receiver, sender = FORK_CONTEXT.Pipe(duplex=False)
    process = FORK_CONTEXT.Process(target=run_worker, args=(root, sender, calls))
    process.start()
    sender.close()
    assert receiver.recv() == "started"
    return process, receiver


def read_acknowledgements(pipe):
    """Read `pipe` until it closes, and return the names of the completed calls."""
    names = []
    while True:
        try:
            names.append(pipe.recv())
        except EOFError:
            return names


def start_command(*arguments, max_file_bytes=None, max_memory_bytes=None, output=subprocess.PIPE):
    """Start `engine` with resource limits. File permissions are enforced even for root."""

    def apply_limits():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # shells ignore SIGINT in background jobs
        if os.geteuid() == 0:
            ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, _CAP_DAC_OVERRIDE, 0, 0, 0)
        for limit, maximum in (
            (resource.RLIMIT_FSIZE, max_file_bytes),
            (resource.RLIMIT_DATA, max_memory_bytes),
        ):
            if maximum is not None:
                resource.setrlimit(limit, (maximum, maximum))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    # Without -B, a file size limit makes Python cache truncated bytecode, which breaks later runs.
    argv = [sys.executable, "-B", "-m", "engine", *map(str, arguments)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": ""}
    return subprocess.Popen(
        argv, stdout=output, stderr=subprocess.PIPE, text=True, preexec_fn=apply_limits, env=environment
    )


def wait_until(process, is_ready):
    while not is_ready():
        assert process.poll() is None, (
            f"The process exited before the condition was met: {process.communicate()}"
        )
        time.sleep(0.005)


def assert_refused(process):
    """Assert that `process` exits with status 1 and a single error message, and return its stderr."""
    _, stderr = process.communicate()
    assert process.returncode == 1, stderr
    assert "Traceback" not in stderr
    assert stderr.count("Error: ") <= 2, stderr  # DuckDB's own cause may be quoted
    return stderr
