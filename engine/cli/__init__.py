"""The `engine` command. Each command imports its implementation when it runs, to keep start-up fast."""

from engine.cli import (
    analysis,
    datasets,
    demo,
    imports,
    maintenance,
    planning,
    realism,
    records,
    report,
    sampling,
    simulation,
    site,
    standalone,
    submissions,
    training,
    visualization,
    workspace,
)
from engine.cli.framework import main

__all__ = [
    "analysis",
    "datasets",
    "demo",
    "imports",
    "main",
    "maintenance",
    "planning",
    "realism",
    "records",
    "report",
    "sampling",
    "simulation",
    "site",
    "standalone",
    "submissions",
    "training",
    "visualization",
    "workspace",
]
