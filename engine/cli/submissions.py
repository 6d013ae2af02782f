"""Commands that build, validate, forecast and record submissions."""

from datetime import datetime
from pathlib import Path

import click

from engine.cli.framework import (
    PATH,
    CommandOutput,
    command,
    device_option,
    main,
    open_optional_workspace,
    open_workspace,
)
from engine.cli.printers import (
    print_build_result,
    print_diff,
    print_forecast,
    print_record_result,
    print_validation,
)


@command(main)
@click.option(
    "--recipe", required=True, metavar="NAME_OR_FILE", help="final, recommended, paper or a TOML file."
)
@click.option("--out", type=PATH, metavar="ZIP", help="Default: submissions/NAME.zip in the workspace.")
@click.option("--name", help="Default: the stem of --out, or else of the recipe.")
@click.option("--exact", is_flag=True, help="Fail unless the server has measured every part.")
@device_option
def build(recipe: str, out: Path | None, name: str | None, exact: bool, device: str) -> CommandOutput:
    """Build a submission from a recipe.

    Also validates the zip and forecasts its scores.

    \b
    engine build --recipe final --exact
    engine build --recipe bigger-people.toml --out v23.zip
    """
    from engine.submission.build.run import build

    result = build(open_workspace(), recipe, out=out, name=name, exact=exact, device=device)
    return CommandOutput(result, print_build_result, flatten=("forecast", "scores"))


@command(main)
@click.argument("zip_path", metavar="ZIP", type=PATH)
@click.option("--kit", type=PATH, help="Read the track from this kit instead of a workspace.")
def validate(zip_path: Path, kit: Path | None) -> CommandOutput:
    """List what the server would reject or misread in a zip.

    \b
    engine validate v23.zip --kit starting_kit
    """
    from engine.submission.results.validate import validate

    result = validate(zip_path, workspace=None if kit else open_optional_workspace(), kit=kit)
    return CommandOutput(result, print_validation, ok=result.valid)


@command(main)
@click.argument("zip_or_name")
@click.argument("scores", nargs=-1, metavar="[SCORES_FILE | KEY=VALUE...]")
@click.option("--rejected", metavar="MESSAGE", help="Record a rejection with this server message.")
@click.option("--date", "day", type=click.DateTime(["%Y-%m-%d"]), help="Upload date. Default: today, in UTC.")
@click.option(
    "--decimals",
    type=click.IntRange(1, 8),
    help="Decimals that the values were rounded to. Default: as written.",
)
@click.option("--supersede", metavar="REASON", help="Replace this zip's last record.")
@click.option("--again", is_flag=True, help="Record another upload of the same zip.")
def record(
    zip_or_name: str,
    scores: tuple[str, ...],
    rejected: str | None,
    day: datetime | None,
    decimals: int | None,
    supersede: str | None,
    again: bool,
) -> CommandOutput:
    """Record the server's scores for an upload.

    Prints a verdict for each changed part.

    \b
    engine record v23.zip scoring_output.zip
    engine record v23 combined=0.4793 realism=0.9126 Car=0.6430 Person=0.1491
    engine record v24 --rejected "declaration missing"
    """
    from engine.submission.results.record import record

    if bool(scores) == (rejected is not None):
        raise click.UsageError("Give either the scores, or --rejected with the server's message.")
    is_file = len(scores) == 1 and ("=" not in scores[0] or Path(scores[0]).exists())
    result = record(
        open_workspace(),
        zip_or_name,
        Path(scores[0]) if is_file else scores or None,
        rejected=rejected,
        uploaded_on=day.date() if day else None,
        decimals=decimals,
        supersede=supersede,
        again=again,
    )
    return CommandOutput(result, print_record_result, flatten=("scores",))


@command(main)
@click.argument("zip_or_name")
def predict(zip_or_name: str) -> CommandOutput:
    """Forecast a submission's scores from recorded results.

    \b
    engine predict submissions/final-1.zip
    """
    from engine.submission.results.lookup import predict

    return CommandOutput(predict(open_workspace(), zip_or_name), print_forecast, flatten=("scores",))


@command(main)
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
def diff(first: str, second: str) -> CommandOutput:
    """Compare two submissions, class by class.

    \b
    engine diff v22 v23.zip
    """
    from engine.submission.results.diff import diff

    return CommandOutput(diff(open_workspace(), first, second), print_diff)


@command(main)
@click.argument("name")
@click.option("--out", type=PATH, metavar="ZIP", help="Default: submissions/NAME.zip in the workspace.")
def export(name: str, out: Path | None) -> CommandOutput:
    """Write a stored submission as a zip.

    \b
    engine export v22 --out v22.zip
    """
    from engine.submission.build.export import export

    return CommandOutput(
        export(open_workspace(), name, out=out), lambda result: click.echo(f"Wrote {result.zip}")
    )


@command(main, "export-detector")
@click.argument("name")
@click.option("--out", required=True, type=PATH, metavar="DIR", help="A new or empty directory.")
@click.option(
    "--data", type=PATH, metavar="DIR", help="Directory from `engine dataset export` to train or test on."
)
def export_detector(name: str, out: Path, data: Path | None) -> CommandOutput:
    """Export a detector's checkpoint and config for OpenPCDet.

    \b
    engine export-detector detector --out exported --data OpenPCDet/data/custom
    """
    from engine.operations.export_detector import export_detector

    result = export_detector(open_workspace(), name, out, data=data)
    return CommandOutput(result, lambda result: click.echo(f"Wrote {result.config} and {result.checkpoint}"))
