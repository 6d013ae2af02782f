"""The `engine site` commands."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine.cli.framework import PATH, CommandOutput, command, main, open_workspace
from engine.cli.tables import print_table

if TYPE_CHECKING:
    from engine.simulation.site.model import ClassPrior
    from engine.simulation.site.results import SensorFit, SiteResult
    from engine.structures.rig import Sensor

_SENSOR_HEADER = (
    "sensor", "origin (m)", "tilt", "beams", "steps", "noise", "range", "residual", "inliers", "origin error"
)  # fmt: skip


@main.group()
def site() -> None:
    """Fit a site's sensors and traffic for the simulator."""


@command(site)
@click.argument("dataset")
@click.option("--name", required=True, help="Name for the site.")
@click.option(
    "--rig", metavar="NAME_OR_FILE", help="Use this rig instead of fitting one: lumpi, hdl64 or a .toml file."
)
@click.option(
    "--frames",
    type=click.IntRange(1),
    default=500,
    show_default=True,
    help="Maximum number of labelled frames to read. A longer dataset is sampled evenly.",
)
def fit(dataset: str, name: str, rig: str | None, frames: int) -> CommandOutput:
    """Fit and store the sensor rig and class priors of a dataset.

    Fitting the rig requires per-point ranges, as in LUMPI's PLY files. Fitting the priors requires labels.

    \b
    engine site fit measurement4 --name crossing
    engine site fit kitti --name streets --rig hdl64
    """
    from engine.simulation.site.fitting import fit_site

    return CommandOutput(fit_site(open_workspace(), dataset, name, rig=rig, frames=frames), _print_fit_result)


@command(site)
@click.argument("name")
@click.option("--out", type=PATH, metavar="TOML", help="Write the site as an editable file.")
@click.option("--rig-out", type=PATH, metavar="TOML", help="Write only the sensor rig.")
def show(name: str, out: Path | None, rig_out: Path | None) -> CommandOutput:
    """Show a stored site and its disclosure.

    \b
    engine site show crossing
    engine site show crossing --out crossing.toml --rig-out rig.toml
    """
    from engine.simulation.site.site_export import show_site

    return CommandOutput(show_site(open_workspace(), name, out=out, rig_out=rig_out), _print_site)


def _print_fit_result(result: "SiteResult") -> None:
    click.echo(f"{'Stored' if result.new else 'Already had'} '{result.name}' (site).")
    _print_site(result)


def _print_site(result: "SiteResult") -> None:
    fit, rig = result.fit, result.site.rig
    click.echo(
        f"From '{fit.dataset}'{' (simulated)' if result.simulated else ''}: of {fit.frames:,} frames, "
        f"{fit.rig_frames:,} for the rig and {fit.label_frames:,} for the classes."
    )
    if rig:
        click.echo(f"\nGround at z = {rig.ground_z:.2f} m")
        fits = {sensor_fit.name: sensor_fit for sensor_fit in fit.sensors}
        print_table(
            _SENSOR_HEADER, (_format_sensor_row(sensor, fits.get(sensor.name)) for sensor in rig.sensors)
        )
    if result.site.classes:
        click.echo()
        print_table(
            ("class", "min objects", "per frame", "sizes (m)", "median points at range"),
            (
                (name, fit.objects[name], *_format_prior_cells(prior))
                for name, prior in result.site.classes.items()
            ),
        )
    click.echo(f"\nTo disclose: {' '.join(result.disclosure) or 'nothing; no real frame was used.'}")
    for path in result.written:
        click.echo(f"Wrote {path}")


def _format_sensor_row(sensor: "Sensor", fit: "SensorFit | None") -> list[str | None]:
    x, y, z = sensor.up
    cells = [
        sensor.name,
        " ".join(f"{coordinate:.3f}" for coordinate in sensor.origin),
        f"{math.degrees(math.atan2(math.hypot(x, y), z)):.2f} deg",
        str(len(sensor.elevations_deg)),
        str(sensor.azimuth_steps),
        f"{100 * sensor.noise_m:.1f} cm",
        f"{sensor.max_range_m:g} m",
    ]
    if fit is None:
        return [*cells, None, None, None]
    residual, error = (f"{100 * error_m:.2f} cm" for error_m in (fit.range_residual_m, fit.standard_error_m))
    return [*cells, residual, f"{fit.inlier_share:.0%}", error]


def _format_prior_cells(prior: "ClassPrior") -> tuple[str, str, str]:
    sizes = (
        " x ".join(f"{size_m:.2f}" for size_m in mode.size_m) + f" ({mode.share:.0%})" for mode in prior.sizes
    )
    knots = zip(prior.curve.range_m, prior.curve.points, strict=True) if prior.curve else ()
    return (
        f"{prior.per_frame:g}",
        ", ".join(sizes),
        ", ".join(f"{point_count:g} at {range_m:g} m" for range_m, point_count in knots),
    )
