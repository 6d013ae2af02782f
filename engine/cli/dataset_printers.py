"""Terminal output for datasets, splits and exports."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from click import echo

from engine.cli.tables import print_table
from guards.errors import format_truncated_list

if TYPE_CHECKING:
    from engine.datasets.catalogue import DatasetSummary
    from engine.datasets.export_common import DatasetExportResult
    from engine.datasets.splits import DatasetSplitResult

_MAX_COUNTS_PRINTED = 20


def print_datasets(datasets: list["DatasetSummary"]) -> None:
    if not datasets:
        echo("There are no datasets yet. See `engine import synthetic --help`.")
        return
    print_table(
        ("name", "kind", "layout", "frames", "labelled", "labels", "made from"),
        (
            (dataset.name, _format_kind(dataset), dataset.layout, f"{dataset.frames:,}",
             f"{dataset.labelled_frames:,}", f"{sum(dataset.classes.values()):,}",
             format_truncated_list(list(dataset.made_from)) or None)
            for dataset in datasets
        ),
    )  # fmt: skip


def print_dataset(dataset: "DatasetSummary") -> None:
    storage = "read in place" if dataset.in_place else "in the store"
    lines = {
        "Name": dataset.name,
        "Kind": _format_kind(dataset),
        "Layout": dataset.layout,
        "Frames": f"{dataset.frames:,}, {dataset.first} to {dataset.last}, {storage}",
        "Scenarios": _format_counts(dataset.scenarios),
        "Sets": _format_counts(dataset.sets),
        "Labelled frames": f"{dataset.labelled_frames:,}",
        "Labels": _format_counts(dataset.classes),
        "Split": _format_settings(dataset.split or {}),
        "Made from": ", ".join(dataset.made_from),
        "Made by": _format_settings(dataset.made_by or {}),
        "Disclosure": " ".join(dataset.disclosure),
    }
    echo("\n".join(f"{heading}: {text}" for heading, text in lines.items() if text))


def print_split_result(result: "DatasetSplitResult") -> None:
    echo(
        f"{'Made' if result.new else 'Already had'} '{result.name}' ({result.kind}): "
        f"{result.frames:,} frames, {result.first} to {result.last}."
    )
    echo(f"Labels in range: {_format_counts(result.classes) or 'none'}")


def print_export_result(result: "DatasetExportResult") -> None:
    echo(f"Exported to {result.out}")
    print_table(
        ("part", "frames", "labels"),
        (
            (part, f"{count:,}", _format_counts(result.classes[part]) or None)
            for part, count in result.frames.items()
        ),
    )


def _format_kind(dataset: "DatasetSummary") -> str:
    return f"{dataset.kind} (simulated)" if dataset.simulated else dataset.kind


def _format_counts(counts: Mapping[str, int]) -> str:
    return format_truncated_list(
        [f"{name} ({count:,})" for name, count in counts.items()], _MAX_COUNTS_PRINTED
    )


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in settings.items())
