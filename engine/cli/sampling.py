"""The `engine sampling` command, and the sampler options that `engine train` shares."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from engine.cli.framework import PATH, CommandOutput, command, main, open_optional_workspace, open_workspace
from engine.cli.imports import drop_option, rename_option
from engine.cli.tables import print_table
from engine.structures.sampling import METHODS, Sampling

if TYPE_CHECKING:
    from engine.sampling.table import ClassTable

_DEFAULT_SAMPLING = Sampling()


def _parse_weights(context: click.Context, option: click.Parameter, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise click.BadParameter("expected three numbers separated by commas, such as 0.5,0.3,0.2.") from None


_option = functools.partial(click.option, show_default=True)
_SAMPLING_OPTIONS = (
    _option(
        "--sampler",
        type=click.Choice(METHODS),
        default=_DEFAULT_SAMPLING.method,
        help="Frame sampling method.",
    ),
    _option("--alpha", default=_DEFAULT_SAMPLING.alpha, help="Scale of the exponent in E-IRFS and GA-EIRFS."),
    _option("--beta", default=_DEFAULT_SAMPLING.beta, help="Weight of the geometry score; 0 gives E-IRFS."),
    _option(
        "--threshold", default=_DEFAULT_SAMPLING.threshold, help="Frequency below which a class is rare."
    ),
    _option(
        "--geometry-weights",
        default=",".join(map(str, _DEFAULT_SAMPLING.weights)),
        callback=_parse_weights,
        metavar="D,H,S",
        help="Weights of point scarcity, normal diversity and surface sparsity in the geometry score.",
    ),
)


def add_sampling_options(function: Callable[..., CommandOutput]) -> Callable[..., CommandOutput]:
    """Add the sampler options, and pass them as one `sampling` argument. Apply it below `@command`."""

    @functools.wraps(function)
    def with_sampling(
        *, sampler: Any, alpha: float, beta: float, threshold: float, geometry_weights: Any, **arguments: Any
    ) -> CommandOutput:
        return function(sampling=Sampling(sampler, alpha, beta, threshold, geometry_weights), **arguments)

    return functools.reduce(
        lambda wrapped, decorator: decorator(wrapped), reversed(_SAMPLING_OPTIONS), with_sampling
    )


def print_class_table(classes: "ClassTable") -> None:
    """Print the table without its notes, which `command` prints from the result."""
    click.echo(
        f"{classes.sampling.method} over {classes.frames:,} frames (effective sample size "
        f"{classes.effective_frames:,.0f}). Exposure is relative to uniform."
    )
    columns = [
        ("class", "name", ""), ("instances", "instances", ","), ("frames", "frames", ","),
        ("points", "mean_points", ",.1f"), ("D", "point_scarcity", ".2f"), ("H", "normal_diversity", ".2f"),
        ("S", "surface_sparsity", ".2f"), ("G", "geometry_score", ".2f"), ("q", "frequency_term", ".3f"),
        ("factor", "repeat_factor", "#.3g"), ("exposure", "exposure", ".2f"),
    ]  # fmt: skip
    if rows := classes.rows:
        present_columns = [
            (header, field, format_spec)
            for header, field, format_spec in columns
            if getattr(rows[0], field) is not None
        ]
        print_table(
            [header for header, _, _ in present_columns],
            (
                [
                    format(getattr(row, field), format_spec).rstrip(".")
                    for _, field, format_spec in present_columns
                ]
                for row in rows
            ),
        )


@command(main, "sampling")
@click.argument("datasets", metavar="[DATASET]...", nargs=-1)
@add_sampling_options
@rename_option
@drop_option
@_option("--points", type=click.IntRange(1), default=50_000, help="Maximum points per dataset frame.")
@click.option(
    "--infos", type=PATH, metavar="FILE.pkl", help="OpenPCDet infos file to read instead of datasets."
)
@click.option("--class", "classes", multiple=True, metavar="NAME", help="Class to count in the infos file.")
@click.option("--root", type=PATH, metavar="DIR", help="Data root. Default: the infos file's directory.")
@click.option(
    "--synthetic", is_flag=True, help="Declare the infos' frames synthetic to the workspace's gate."
)
@click.option("--plot", type=PATH, metavar="FILE.png", help="Also plot the table.")
def sampling_command(
    datasets: tuple[str, ...], sampling: Sampling, infos: Path | None, plot: Path | None, **options: Any
) -> CommandOutput:
    """Show each class's repeat factor and exposure.

    Exposure is how often training sees a class, relative to uniform sampling.

    \b
    engine sampling train --plot classes.png
    engine sampling --infos data/kitti/kitti_infos_train.pkl --class Car --class Cyclist
    """
    if bool(datasets) == bool(infos):
        raise click.UsageError("Give either datasets or --infos.")
    context = click.get_current_context()
    inapplicable = ("rename", "drop", "points") if infos else ("classes", "root", "synthetic")
    for option in context.command.params:
        if (
            option.name in inapplicable
            and context.get_parameter_source(option.name) != ParameterSource.DEFAULT
        ):
            raise click.UsageError(f"{option.opts[0]} goes only with {'datasets' if infos else '--infos'}.")
    options = {name: value for name, value in options.items() if name not in inapplicable}

    from engine.sampling.frame_weights import weigh_datasets
    from engine.sampling.openpcdet import weigh_infos
    from engine.workspace.outputs import OutputKind, check_png_path

    if plot:
        check_png_path(plot, OutputKind.SAMPLING_PLOT)
    if infos:
        result = weigh_infos(infos, sampling, workspace=open_optional_workspace(), **options)
    else:
        result = weigh_datasets(open_workspace(), datasets, sampling, **options)
    if plot:
        from engine.sampling.plot import plot_class_table

        plot_class_table(result.table, plot)
    return CommandOutput(result.table, print_class_table)
