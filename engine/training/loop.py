"""The training loop, which resumes from the last saved step."""

import logging
import math
import time
from collections.abc import Iterator
from typing import cast

import msgspec
import numpy as np
import torch

from engine.detector.inference import NonFiniteOutputError
from engine.detector.origin import TrainingOrigin
from engine.sampling.frame_weights import FrameWeights
from engine.sampling.sampler import RepeatFactorSampler
from engine.training.config import RunConfig
from engine.training.curves import draw_curves
from engine.training.data import RunData
from engine.training.distributed import DistributedContext
from engine.training.losses import LOSS_NAMES, TrainingSample
from engine.training.run_directory import EpochResult, RunDirectory, TrainingProgress
from engine.training.samples import SampleBuilder
from engine.training.trainer import Trainer, raise_mmap_threshold
from engine.training.validation import CheckpointValidator
from engine.utils.parallel import map_parallel, with_progress
from guards.errors import InputError
from guards.score_formula import MEAN_AP

_SAVE_INTERVAL_S = 60.0
_logger = logging.getLogger(__name__)


class TrainingLoop:
    def __init__(
        self,
        data: RunData,
        config: RunConfig,
        frame_weights: FrameWeights,
        origin: TrainingOrigin,
        context: DistributedContext,
        directory: RunDirectory,
    ) -> None:
        settings, plan = config.training.optimization, origin.plan
        self._validator = data.validator
        self._origin = origin
        self._context = context
        self._directory = directory
        self._sampler = RepeatFactorSampler(frame_weights.probabilities, seed=plan.seed)
        self._build_sample = SampleBuilder(data.examples, config, plan.seed)
        self._epoch_count, self._batch_size = settings.num_epochs, settings.batch_size_per_gpu
        self._steps_per_epoch = math.ceil(len(self._sampler) / self._batch_size)
        self._total_steps = self._epoch_count * self._steps_per_epoch
        self._trainer = Trainer(config, self._total_steps, plan.seed, plan.precision, context)

    def run_epochs(self) -> list[EpochResult]:
        raise_mmap_threshold()
        progress = TrainingProgress([], [])
        if saved_state := self._context.run_and_broadcast(self._directory.load_state):
            state, progress = saved_state
            self._trainer.restore_state(state)
            _logger.info("Resuming after step %d of %d", self._trainer.step, self._total_steps)
            if len(progress.epochs) == self._epoch_count:  # rewrite the last checkpoint, which may be missing
                progress.epochs.pop()
        remaining_epochs = range(len(progress.epochs) + 1, self._epoch_count + 1)
        self._context.run_on_main_rank(lambda: self._directory.check_checkpoint_paths(remaining_epochs))
        for epoch in remaining_epochs:
            self._train_epoch(epoch, progress)
            progress.epochs[:] = self._context.run_and_broadcast(lambda: self._finish_epoch(progress))
        return progress.epochs

    def _train_epoch(self, epoch: int, progress: TrainingProgress) -> None:
        saved_at = time.monotonic()
        for batch in self._iter_batches(epoch):
            try:
                losses = self._trainer.train_step(batch)
            except torch.OutOfMemoryError as error:
                raise InputError(
                    f"The GPU is out of memory at batch size {self._batch_size}. Free memory and run "
                    "this again, or train under a new name with a smaller --batch-size."
                ) from error
            if not math.isfinite(sum(losses)):
                raise self._make_divergence_error("its loss is not finite")
            progress.losses.append(losses)
            if self._context.rank == 0 and time.monotonic() - saved_at >= _SAVE_INTERVAL_S:
                self._directory.save_state(self._trainer, progress)
                saved_at = time.monotonic()

    def _iter_batches(self, epoch: int) -> Iterator[list[TrainingSample]]:
        """Iterate over this rank's remaining batches of the epoch. The last one may be smaller."""
        self._sampler.set_epoch(epoch)
        frame_indices, batch_size, context = list(self._sampler), self._batch_size, self._context

        def build_batch(step: int) -> list[TrainingSample]:
            draw_indices = range(step * batch_size, min((step + 1) * batch_size, len(frame_indices)))
            return [
                self._build_sample(
                    frame_indices[draw_index], (epoch, draw_index * context.world_size + context.rank)
                )
                for draw_index in draw_indices
            ]

        steps = range(self._trainer.step - (epoch - 1) * self._steps_per_epoch, self._steps_per_epoch)
        description = f"Epoch {epoch} of {self._epoch_count}" if context.rank == 0 else None
        if context.device.type == "cpu":  # the network already uses every core
            return with_progress(map(build_batch, steps), len(steps), description)
        return map_parallel(build_batch, steps, description)

    def _finish_epoch(self, progress: TrainingProgress) -> list[EpochResult]:
        """Save the checkpoint, validate it, and save the curves and the resume state."""
        epoch = len(progress.epochs) + 1
        sha256 = self._directory.save_checkpoint(
            self._trainer, msgspec.structs.replace(self._origin, epoch=epoch)
        )
        mean_losses = np.mean(progress.losses[-self._steps_per_epoch :], axis=0).tolist()
        losses = {"total": sum(mean_losses), **dict(zip(LOSS_NAMES, mean_losses, strict=True))}
        scores = self._validate_checkpoint(epoch)
        progress.epochs.append(EpochResult(epoch, losses, scores, sha256))
        title = self._directory.path.name + (" (simulated)" if self._origin.simulated else "")
        self._directory.save_curves(draw_curves(progress, title))
        self._directory.save_state(self._trainer, progress)
        mean_ap = "none" if (score := scores.get(MEAN_AP)) is None else f"{score:.3f}"
        _logger.info("Epoch %d: loss %.3f, validation mAP %s", epoch, losses["total"], mean_ap)
        return progress.epochs

    def _validate_checkpoint(self, epoch: int) -> dict[str, float | None]:
        """Return the validation scores.

        Before the last epoch, return {} if the batch norm statistics still give non-finite boxes.
        """
        validator = cast(CheckpointValidator, self._validator)
        try:
            return validator(
                self._directory.config_path,
                self._directory.get_checkpoint_path(epoch),
                self._context.geometry_device,
            )
        except NonFiniteOutputError as error:
            if epoch == self._epoch_count:
                raise self._make_divergence_error(f"it gives {error.description}") from error
            return {}

    def _make_divergence_error(self, cause: str) -> InputError:
        return InputError(
            f"Training diverged at step {self._trainer.step}: {cause}. Lower LR in the config, give it more "
            "steps or use --precision float32, and train under a new name."
        )
