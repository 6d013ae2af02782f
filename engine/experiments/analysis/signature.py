"""Separate hashes of the inputs that determine a component's geometry and its ranking."""

from typing import Any

import msgspec
import numpy as np

from engine.stages import STAGES
from engine.workspace.components import load_boxes
from engine.workspace.workspace import Workspace
from guards.digests import compute_digest
from ledger.components import Component, get_component, get_lineages
from ledger.sources import COMPONENT_PREFIX
from ledger.transaction import Transaction
from recipes.loader import load_step
from recipes.writer import build_stage_table


def compute_signature(workspace: Workspace, ledger: Transaction, component: Component) -> tuple[str, str]:
    """Return the geometry and ranking hashes. A resize changes only the first, even before a rerank."""
    geometry, ranking = _collect_hash_inputs(workspace, ledger, component)
    return compute_digest(msgspec.json.encode(geometry)), compute_digest(msgspec.json.encode(ranking))


def _collect_hash_inputs(
    workspace: Workspace, ledger: Transaction, component: Component
) -> tuple[list[Any], list[Any]]:
    lineage = get_lineages(ledger, component.id)[0]  # the first lineage refers only to earlier components
    if lineage.recipe is None:
        boxes = load_boxes(workspace, component.object)
        geometry_rows = np.column_stack([boxes.frame, boxes.box + 0.0])
        ranking_rows = np.column_stack([boxes.frame, boxes.compute_score_ranks()])
        return [compute_digest(np.unique(geometry_rows, axis=0).tobytes())], [
            compute_digest(ranking_rows.tobytes())
        ]
    if parent := lineage.inputs.get(f"{COMPONENT_PREFIX}{lineage.source}/{component.part}"):
        geometry, ranking = _collect_hash_inputs(workspace, ledger, get_component(ledger, parent))
    else:
        source = [lineage.inputs.get(f"{kind}:{lineage.source}") for kind in ("detections", "detector")]
        geometry, ranking = [source], [source]
    for stage in lineage.stages:
        if (changes := STAGES[stage["op"]].changes) != "nothing":
            table = build_stage_table(load_step(stage, "the ledger", workspace.track, STAGES), STAGES)
            geometry += [table] * (changes != "score")
            ranking += [table] * (changes != "geometry")
    return geometry, ranking
