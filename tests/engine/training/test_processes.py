"""Training in subprocesses: termination, resuming and distributed runs."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine import api
from engine.detector.checkpoint import read_checkpoint
from engine.training.trainer import Trainer
from tests.engine.training import toys
from tests.support import toy

INSTRUMENTED_CLI = Path(__file__).with_name("instrumented_cli.py")


def run_train_command(workspace_fixture, name, *options, kill_step=-1, processes=1):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [
        sys.executable,
        *torchrun * (processes > 1),
        INSTRUMENTED_CLI,
        str(kill_step),
        "train",
        "town",
        "--name",
        name,
    ]
    command += ["--config", workspace_fixture.directory / "small.yaml", "--device", "cpu", "--json", *options]
    return subprocess.run(command, cwd=workspace_fixture.ws.root, capture_output=True, text=True, timeout=300)


def parse_epochs(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)["epochs"]


def test_killed_run_resumes_to_identical_checkpoints(workspace_fixture):
    uninterrupted = parse_epochs(run_train_command(workspace_fixture, "complete"))
    assert run_train_command(workspace_fixture, "killed", kill_step=11).returncode == -signal.SIGKILL
    assert workspace_fixture.run_sql("SELECT name FROM sources WHERE kind = 'detector'") == [
        {"name": "complete"}
    ]
    resumed = run_train_command(workspace_fixture, "killed")
    assert "Resuming after step 11 of 16" in resumed.stderr
    assert parse_epochs(resumed) == uninterrupted


def test_two_ranks_partition_epoch_keep_equal_weights_and_resume(workspace_fixture):
    uninterrupted = parse_epochs(
        run_train_command(workspace_fixture, "complete", "--sampler", "uniform", processes=2)
    )
    (first, first_digest), (second, second_digest) = (
        json.loads((workspace_fixture.ws.root / f"rank-{rank}.json").read_text()) for rank in (0, 1)
    )
    assert (len(first), len(second), first_digest) == (16, 16, second_digest)
    assert set(first[:8] + second[:8]) == set(range(15))

    assert (
        run_train_command(
            workspace_fixture, "killed", "--sampler", "uniform", kill_step=6, processes=2
        ).returncode
        != 0
    )
    resumed = run_train_command(workspace_fixture, "killed", "--sampler", "uniform", processes=2)
    assert "Resuming after step" in resumed.stderr
    assert parse_epochs(resumed) == uninterrupted


def test_error_under_torchrun_prints_no_duplicate_json_document(workspace_fixture):
    api.import_real(
        workspace_fixture.ws,
        toy.write_clouds(workspace_fixture.directory / "exposed", [toys.make_frame(7)[0]]),
        "exposed",
    )
    process = run_train_command(workspace_fixture, "net", processes=2)
    assert process.returncode != 0
    assert process.stdout.count('"error"') <= 1  # torchrun may terminate rank 0 before it prints
    assert "is not synthetic" in process.stderr
    assert "training/distributed.py" not in process.stderr


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each process")
def test_two_gpus_keep_equal_weights(workspace_fixture):
    assert (
        len(parse_epochs(run_train_command(workspace_fixture, "net", "--device", "cuda", processes=2))) == 2
    )
    first, second = (
        json.loads((workspace_fixture.ws.root / f"rank-{rank}.json").read_text())[1] for rank in (0, 1)
    )
    assert first == second


def interrupt_training(train, monkeypatch, step, **options):
    train_step = Trainer.train_step

    def run_step_or_interrupt(self, batch):
        if self.step == step:
            raise KeyboardInterrupt
        return train_step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", run_step_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(**options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_interrupted_run_resumes_from_last_epoch(train, monkeypatch, device, dtype):
    monkeypatch.setattr("engine.training.run.choose_precision", lambda *_: dtype)
    interrupt_training(train, monkeypatch, 11, device=device)
    resumed, uninterrupted = (
        read_checkpoint(Path(train(name, device=device).checkpoint))[1] for name in ("net", "complete")
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_resume_rejects_changed_settings_corrupt_state_and_unrelated_directory(
    workspace_fixture, train, monkeypatch
):
    interrupt_training(train, monkeypatch, 9)
    with pytest.raises(api.InputError, match=r"differs in: config .*, seed"):
        train(seed=1, epochs=3)
    state = workspace_fixture.ws.root / "runs/net/resume.bin"
    data = bytearray(state.read_bytes())
    data[len(data) // 2] ^= 1
    state.write_bytes(data)
    with pytest.raises(api.InputError, match=r"resume\.bin is damaged"):
        train()
    (workspace_fixture.ws.root / "runs/net/plan.json").unlink()
    with pytest.raises(api.InputError, match="already holds other files"):
        train()


def test_train_command_exits_without_a_leak_report(workspace_fixture):
    command = [sys.executable, "-m", "engine", "train", "town", "--name", "net", "--device", "cpu"]
    result = subprocess.run(
        [*command, "--config", workspace_fixture.directory / "small.yaml"],
        cwd=workspace_fixture.ws.root,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "leaked" not in result.stderr
