"""The plot of a run's losses and validation scores."""

import io

import numpy as np
from matplotlib.figure import Figure

from engine.training.losses import LOSS_NAMES
from engine.training.run_directory import TrainingProgress
from guards.score_formula import MEAN_AP, get_ap_key

_POINTS_PER_EPOCH = 10


def draw_curves(progress: TrainingProgress, title: str) -> bytes:
    """Return the plot as a PNG."""
    figure = Figure((11, 4))
    figure.subplots_adjust(left=0.08, right=0.88, bottom=0.12, top=0.9)
    figure.suptitle(title, parse_math=False)
    loss_axes, score_axes = figure.subplots(1, 2)
    epoch_count = len(progress.epochs)
    loss_chunks = np.array_split(progress.losses, min(epoch_count * _POINTS_PER_EPOCH, len(progress.losses)))
    mean_losses = np.array([chunk.mean(axis=0) for chunk in loss_chunks])
    loss_axes.plot(
        np.arange(1, len(loss_chunks) + 1) * epoch_count / len(loss_chunks), mean_losses, label=LOSS_NAMES
    )
    loss_axes.set(xlabel="epoch", ylabel="training loss", yscale="log")
    for key in progress.epochs[-1].validation:
        scores = np.array([epoch.validation.get(key) for epoch in progress.epochs], float)
        style = {"color": "black", "linewidth": 2.5} if key == MEAN_AP else {}
        score_axes.plot(
            range(1, epoch_count + 1),
            scores,
            ".-",
            label="mAP" if key == MEAN_AP else key.removeprefix(get_ap_key("")).replace("$", r"\$"),
            **style,
        )
    score_axes.set(xlabel="epoch", ylabel="validation AP (3D IoU 0.5, R40)", ylim=(0, 1))
    loss_axes.legend()
    if score_axes.lines:
        score_axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    for axes in (loss_axes, score_axes):
        axes.grid(alpha=0.3)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()
