"""Shared command infrastructure: the root group, `--json`, workspace lookup and error reporting."""

import functools
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from guards.errors import Refusal

if TYPE_CHECKING:
    from engine.workspace.workspace import Workspace

COMMAND_SECTIONS = {
    "Set up a workspace": ("init", "import", "bind", "guard"),
    "Practise on a simulated track": ("demo", "practice"),
    "Prepare data": ("dataset", "site", "simulate", "align", "inspect", "view"),
    "Train and run a detector": ("sampling", "train", "detect", "export-detector"),
    "Build a submission": ("stages", "build", "validate", "predict", "diff", "export"),
    "Record and review uploads": ("record", "status", "history", "findings", "ledger"),
    "Evaluate locally": ("score", "diagnose", "calibrate", "audit", "realism", "measure", "analyses"),
    "Tune and plan uploads": ("tune", "queue", "plan", "transfer", "freeze", "unfreeze"),
    "Write up results": ("report", "disclosure"),
}
_SIMULATED_KEY = "simulated"
PATH = click.Path(path_type=Path)
device_option = click.option(
    "--device",
    type=click.Choice(["cpu", "cuda", "auto"]),
    default="auto",
    show_default=True,
    help="Device for the detector and box geometry.",
)
columns_option = click.option(
    "--columns", type=click.IntRange(3, 16), help="Floats per point in .bin files. Default: inferred."
)


@dataclass(frozen=True)
class CommandOutput:
    """A command's result and how to report it."""

    result: Any
    printer: Callable[[Any], None]  # prints `result` as text; not called with --json
    flatten: tuple[str, ...] = ()  # fields whose contents move to the top level of the JSON document
    ok: bool = True  # False sets exit status 1


class _SectionedGroup(click.Group):
    """A group whose help lists its commands under the headings of `COMMAND_SECTIONS`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, self.commands))  # aligns the summaries across sections
        for heading, names in COMMAND_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl(
                    [
                        (name.ljust(name_width), self.commands[name].get_short_help_str(sys.maxsize))
                        for name in names
                    ]
                )


@click.group(cls=_SectionedGroup)
@click.version_option(package_name="urbantwin-engine")
@click.option(
    "-C", "--workspace", "start", type=PATH, help="Search for the workspace from this directory upwards."
)
def main(start: Path | None) -> None:
    """Build, validate and forecast submissions to the UrbanTwin Sim2Real LiDAR Challenge.

    \b
    engine init ws --kit starting_kit.zip --team "My team"
    engine import submission v22.zip --name v22
    engine record v22 scores.json
    engine build --recipe final
    """


def open_workspace() -> "Workspace":
    from engine.workspace.workspace import Workspace

    return _record_simulated_flag(Workspace.find(_get_start_directory() or "."))


def open_optional_workspace() -> "Workspace | None":
    """Return the enclosing workspace, or None if there is none and `--workspace` was not given."""
    from engine.workspace.workspace import Workspace

    if _get_start_directory():
        return open_workspace()
    workspace = Workspace.find_enclosing()
    return _record_simulated_flag(workspace) if workspace else None


def _record_simulated_flag(workspace: "Workspace") -> "Workspace":
    """Store `track.simulated` in the Click context, so that practice-track output is labelled."""
    click.get_current_context().meta[_SIMULATED_KEY] = workspace.track.simulated
    return workspace


def _is_simulated() -> bool:
    return bool(click.get_current_context().meta.get(_SIMULATED_KEY))


def _get_start_directory() -> Path | None:
    start: Path | None = click.get_current_context().find_root().params["start"]
    return start


def command(
    group: click.Group, name: str | None = None
) -> Callable[[Callable[..., CommandOutput]], click.Command]:
    """Return a decorator that registers a function in `group`, with `--json` and error reporting.

    The command takes the function's name unless `name` is given.
    """

    def register_command(function: Callable[..., CommandOutput]) -> click.Command:
        @functools.wraps(function)
        def run_command(as_json: bool, **arguments: Any) -> None:
            _configure_logging()
            try:
                output = function(**arguments)
            except (Refusal, OSError, UnicodeEncodeError) as error:
                message = _format_error(error)
                if as_json:
                    _print_json({"error": message}, ())
                raise click.ClickException(message) from error
            if as_json:
                _print_json(output.result, output.flatten)
            else:
                output.printer(output.result)
            for note in getattr(output.result, "notes", ()):
                click.echo(f"Note: {note}", err=True)
            if _is_simulated():
                click.echo("Note: This is the practice track. Its data and scores are simulated.", err=True)
            if not output.ok:
                raise click.exceptions.Exit(1)

        click_command = group.command(name or function.__name__)(run_command)
        click_command.params.append(
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document.")
        )
        return click_command

    return register_command


class _ProgressHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


@functools.cache
def _configure_logging() -> None:
    logger = logging.getLogger("engine")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ProgressHandler())


def _format_error(error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return f"{error.object!a} is not valid {error.encoding} text. Rename or retype it."
    if not isinstance(error, OSError):
        return str(error)
    is_path_error = isinstance(
        error, FileNotFoundError | IsADirectoryError | NotADirectoryError | FileExistsError
    )
    fix = "Check the path." if is_path_error else "Check the disk's free space and your permissions."
    return f"{error.filename or 'A file could not be used'}: {error.strerror or error}. {fix}"


def _print_json(result: Any, flatten: tuple[str, ...]) -> None:
    import msgspec

    document = msgspec.to_builtins(result)
    for field in flatten:
        document = document.pop(field) | document
    if _is_simulated() and isinstance(document, dict):
        document.setdefault(_SIMULATED_KEY, True)
    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def parse_key_values(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> dict[str, str]:
    """Parse a repeated KEY=VALUE option."""
    parsed = dict(value.partition("=")[::2] for value in values)
    if len(parsed) < len(values) or not all(key and value for key, value in parsed.items()):
        raise click.BadParameter(f"expected {str(option.metavar).strip('[].')}, once for each key.")
    return parsed
