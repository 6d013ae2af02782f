"""`engine simulate scenes`."""

from collections.abc import Mapping
from pathlib import Path

from engine.simulation.output import GeneratedFrame, GenerationJob, GenerationResult, generate_dataset
from engine.simulation.scenes import SceneGenerator, get_layout
from engine.simulation.site.class_priors import resolve_priors
from engine.simulation.site.loading import load_site_and_rig
from engine.simulation.site.simulation_settings import MAX_FRAMES, build_settings, has_lumpi_rig
from engine.structures.rig import load_rig_presets
from engine.workspace.workspace import Workspace
from guards.errors import require_in_range


def simulate_scenes(
    workspace: Workspace,
    name: str,
    frames: int,
    *,
    layout: str = "junction",
    rig: str | Path | None = None,
    site: str | Path | None = None,
    counts: Mapping[str, float] | None = None,
    points: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    jobs: int | None = None,
) -> GenerationResult:
    """Simulate junctions or streets without a twin.

    `points` crops and subsamples frames like the test frames.
    """
    require_in_range("frames", frames, 1, MAX_FRAMES)
    require_in_range("seed", seed, 0)
    require_in_range("points", 1 if points is None else points, 1)
    track, loaded = workspace.track, load_site_and_rig(workspace, site, rig)
    selected_rig = loaded.site.rig or load_rig_presets()["lumpi"]
    priors = resolve_priors(track.classes, loaded.site, counts=counts, defaults=get_layout(layout).defaults)
    generator = SceneGenerator(
        selected_rig, priors, track.classes, track.point_range, seed=seed, points=points, layout=layout
    )

    def generate_frame(frame: str) -> GeneratedFrame:
        scene = generator.generate_frame(int(frame))
        return GeneratedFrame(scene.points, scene.labels, {})

    settings = build_settings("scenes", seed, layout=layout, rig=rig, site=site, counts=counts, points=points)
    job = GenerationJob(
        [f"{index:06d}" for index in range(frames)],
        generate_frame,
        settings,
        selected_rig,
        priors,
        loaded.inputs,
        loaded.disclosure,
    )
    result = generate_dataset(workspace, name, job, out=out, jobs=jobs)
    if any(prior.placement or prior.curve for prior in priors.values()):
        result.notes.append(
            "A site's placement and curves apply only to insertion. Scenes use the layout's roads and rays."
        )
    if not loaded.site.rig and not has_lumpi_rig(workspace):
        result.notes.append(f"The rig is LUMPI's, not {track.name}'s. --rig gives another.")
    return result
