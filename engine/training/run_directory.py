"""A run's directory: its plan, config, checkpoints and resume state."""

import io
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from engine.detector.checkpoint import serialize_checkpoint
from engine.detector.origin import ORIGIN_KEY, TrainingOrigin, TrainingPlan
from engine.training.trainer import Trainer
from engine.workspace.outputs import OutputKind, check_output_file, check_output_location, write_output
from guards.bundle import contains_files, encode_pretty_json
from guards.digests import compute_digest
from guards.errors import InputError, format_truncated_list
from ledger.names import to_directory_name
from ledger.store import write_durably

_DIGEST_BYTES = 64
_logger = logging.getLogger(__name__)


class EpochResult(msgspec.Struct, frozen=True):
    epoch: int
    losses: dict[str, float]  # means over the epoch's steps
    validation: dict[str, float | None]
    checkpoint: str  # SHA-256 of the checkpoint file


class TrainingProgress(NamedTuple):
    """The losses and epoch results of a run so far."""

    losses: list[list[float]]  # one row per step
    epochs: list[EpochResult]


class RunDirectory:
    def __init__(self, root: Path, name: str) -> None:
        self.path = root / "runs" / to_directory_name(name)
        self.config_path, self.curves_path = self.path / "config.yaml", self.path / "curves.png"
        self._plan_path, self._state_path = self.path / "plan.json", self.path / "resume.bin"

    def get_checkpoint_path(self, epoch: int) -> Path:
        return self.path / f"epoch_{epoch}.pth"

    def initialize_run(self, plan: TrainingPlan, config_text: str) -> None:
        """Write the plan and config. Raise if the directory holds a different run or unrelated files."""
        check_output_location(self.path)
        if self._plan_path.exists():
            try:
                stored_plan = msgspec.json.decode(self._plan_path.read_bytes(), type=TrainingPlan)
            except msgspec.DecodeError as error:
                raise InputError(
                    f"{self._plan_path}: {error}. Restore it, or choose another name."
                ) from error
            if differences := stored_plan.list_differences(plan):
                raise InputError(
                    f"{self.path} holds a run that differs in: {format_truncated_list(differences, 10)}. "
                    f"Repeat what {self._plan_path.name} records to resume it, choose another name, or "
                    "delete the directory."
                )
        elif contains_files(self.path):
            raise InputError(
                f"{self.path} already holds other files. Move them away, or choose another name."
            )
        else:
            write_output(self._plan_path, encode_pretty_json(plan), OutputKind.TRAINING_FILE)
        write_output(self.config_path, config_text.encode(), OutputKind.TRAINING_FILE)

    def check_checkpoint_paths(self, epochs: Iterable[int]) -> None:
        for epoch in epochs:
            check_output_file(self.get_checkpoint_path(epoch), OutputKind.TRAINING_FILE)

    def save_curves(self, png: bytes) -> None:
        try:
            write_output(self.curves_path, png, OutputKind.TRAINING_FILE)
        except InputError as error:  # a failed plot must not stop training
            _logger.warning("The training curves were not updated: %s", error)

    def save_checkpoint(self, trainer: Trainer, origin: TrainingOrigin) -> str:
        """Write the checkpoint of `origin.epoch`, and return its SHA-256."""
        contents = {
            "epoch": origin.epoch,
            "it": trainer.step,
            "model_state": trainer.get_model_state(),
            "version": origin.code_version,
            ORIGIN_KEY: msgspec.json.encode(origin).decode(),
        }
        write_output(
            self.get_checkpoint_path(origin.epoch),
            data := serialize_checkpoint(contents),
            OutputKind.TRAINING_FILE,
        )
        return compute_digest(data)

    def save_state(self, trainer: Trainer, progress: TrainingProgress) -> None:
        progress_state = {
            "losses": torch.tensor(progress.losses),
            "epochs": msgspec.json.encode(progress.epochs).decode(),
        }
        data = serialize_checkpoint(trainer.get_state() | progress_state)
        # torch.load does not detect corrupt tensors, so the file starts with a digest.
        write_durably(self._state_path, compute_digest(data).encode() + data)

    def load_state(self) -> tuple[dict[str, Any], TrainingProgress] | None:
        if not self._state_path.exists():
            return None
        data = self._state_path.read_bytes()
        if data[:_DIGEST_BYTES] != compute_digest(data[_DIGEST_BYTES:]).encode():
            raise InputError(
                f"{self._state_path} is damaged. Restore it, or delete it to train from the start."
            )
        state = torch.load(io.BytesIO(data[_DIGEST_BYTES:]), map_location="cpu", weights_only=True)
        epochs = msgspec.json.decode(state.pop("epochs"), type=list[EpochResult])
        return state, TrainingProgress(state.pop("losses").tolist(), epochs)
