"""The optimisation step: AdamW with a one-cycle schedule, and the state that is needed to resume it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.detector.layers import NORM_MOMENTUM
from engine.detector.network import PointPillars
from engine.detector.schema import DetectorConfig
from engine.training.config import RunConfig
from engine.training.distributed import DistributedContext
from engine.training.losses import DetectionLoss, TrainingSample
from engine.training.schema import OptimisationConfig

_PRIOR_SCORE, _BOX_WEIGHT_STD = 0.01, 0.001
_FINAL_LR_DIVISOR = 1e4
_LARGE_BLOCK_BYTES = 31 << 20
_NORM_WINDOW_DIVISOR = 10  # batch norm statistics average over about the last 1/10 of the steps so far


def compute_one_cycle_schedule(
    step: int, total_steps: int, settings: OptimisationConfig
) -> tuple[float, float]:
    """Return the learning rate and Adam's beta1 at the 0-based `step`."""
    warmup_steps, min_lr = int(settings.pct_start * total_steps), settings.lr / settings.div_factor
    if step < warmup_steps:
        distance_from_peak = 1 - step / warmup_steps
    else:
        distance_from_peak, min_lr = (
            (step - warmup_steps) / (total_steps - warmup_steps),
            min_lr / _FINAL_LR_DIVISOR,
        )
    cosine_factor = (1 + math.cos(math.pi * distance_from_peak)) / 2
    beta1_max, beta1_min = settings.moms
    return min_lr + cosine_factor * (settings.lr - min_lr), beta1_max + cosine_factor * (
        beta1_min - beta1_max
    )


def create_network(config: DetectorConfig, seed: int) -> PointPillars:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = PointPillars(config)
        for head in network.dense_head.predictors:
            nn.init.constant_(head.get_parameter("conv_cls.bias"), -math.log(1 / _PRIOR_SCORE - 1))
            nn.init.normal_(head.conv_box.weight, std=_BOX_WEIGHT_STD)
    return network


def raise_mmap_threshold() -> None:
    """Free one large block, so that glibc reuses heap memory instead of calling mmap at every step."""
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)


class Trainer:
    def __init__(
        self, config: RunConfig, total_steps: int, seed: int, precision: str, context: DistributedContext
    ) -> None:
        self._settings, self._total_steps, self._context = config.training.optimization, total_steps, context
        self._autocast_dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision)
        self.network = create_network(config.detector, seed)
        self.network.move_to_device(context.device)
        weights = config.training.model.dense_head.loss_config.loss_weights
        loss_module = DetectionLoss(self.network, config.detector, weights)
        self._loss_module = DistributedDataParallel(loss_module) if context.world_size > 1 else loss_module
        self._parameters = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        self._optimiser = torch.optim.AdamW(
            self._parameters, weight_decay=self._settings.weight_decay, fused=True
        )
        self._scaler = torch.GradScaler(context.device.type, enabled=precision == "float16")
        self._norms = [
            module for module in self.network.modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
        ]
        self.step = 0

    def train_step(self, batch: Sequence[TrainingSample]) -> list[float]:
        """Run one optimisation step, and return its losses averaged over the ranks."""
        learning_rate, beta1 = compute_one_cycle_schedule(self.step, self._total_steps, self._settings)
        self._optimiser.param_groups[0] |= {"lr": learning_rate, "betas": (beta1, self._settings.betas[1])}
        for norm in self._norms:
            # OpenPCDet's fixed momentum would leave a short run with the statistics of its early weights.
            norm.momentum = max(_NORM_WINDOW_DIVISOR / (_NORM_WINDOW_DIVISOR + self.step), NORM_MOMENTUM)

        self._optimiser.zero_grad()
        losses: Tensor = self._loss_module(batch, self._autocast_dtype)
        torch.autograd.backward(self._scaler.scale(losses.sum()))
        self._scaler.unscale_(self._optimiser)
        nn.utils.clip_grad_norm_(self._parameters, self._settings.grad_norm_clip, foreach=True)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self.step += 1
        self.network.get_buffer("global_step").fill_(self.step)
        return self._context.average_across_ranks(losses.detach()).tolist()

    def get_model_state(self) -> dict[str, Tensor]:
        return {key: value.cpu().contiguous() for key, value in self.network.state_dict().items()}

    def get_state(self) -> dict[str, Any]:
        return {
            "model_state": self.get_model_state(),
            "optimizer_state": self._optimiser.state_dict(),
            "scaler_state": self._scaler.state_dict(),
        }

    def restore_state(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["model_state"])
        self._optimiser.load_state_dict(state["optimizer_state"])
        self._scaler.load_state_dict(state["scaler_state"])
        self.step = int(self.network.get_buffer("global_step"))
