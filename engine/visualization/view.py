"""`engine view`: one frame with its ground truth and predictions, as a PNG or in a 3D window."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from engine.datasets.classes import ROAD_USER_KINDS, find_road_user_kind, find_track_class
from engine.utils.arguments import to_name_list
from engine.visualization.frame_lookup import ViewTarget, resolve_view_target
from engine.visualization.layers import list_prediction_names, load_stored_predictions, read_boxes, read_truth
from engine.visualization.scene import BoxLayer, FrameScene, SquareRegion
from engine.workspace.access_control import open_gate
from engine.workspace.outputs import OutputKind, check_png_path, write_output
from engine.workspace.workspace import Workspace
from guards.clouds import Cloud
from guards.errors import InputError, suggest_closest_match
from guards.frame_ids import FrameIds
from guards.gate import ForbiddenFrameError

_DEFAULT_REGION = SquareRegion((0.0, 0.0), 40.0)
_MIN_RADIUS_M, _MAX_RADIUS_M = 0.1, 1e5
_MAX_COORDINATE_M = 1e8


class ViewResult(msgspec.Struct, frozen=True):
    """The result of `view`. Counts cover only the displayed region."""

    title: str
    frame: str
    out: str | None  # None when only a window was requested
    points: int | None  # None for a test frame
    truth: dict[str, int] | None
    predictions: dict[str, int] | None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class _DisplayOptions:
    """The options of `view` that select what is displayed."""

    min_score: float | None
    classes: Sequence[str]
    centre: tuple[float, float] | None
    radius_m: float | None

    def __post_init__(self) -> None:
        if self.radius_m is not None and not _MIN_RADIUS_M <= self.radius_m <= _MAX_RADIUS_M:
            raise InputError(
                f"radius must be from {_MIN_RADIUS_M} to {_MAX_RADIUS_M:,.0f} metres, got {self.radius_m}."
            )
        if self.centre is not None and not all(abs(value) < _MAX_COORDINATE_M for value in self.centre):
            raise InputError(
                f"centre must be x and y in metres, of magnitude below {_MAX_COORDINATE_M:,.0f}, "
                f"got {self.centre}."
            )
        if self.min_score is not None and math.isnan(self.min_score):
            raise InputError("min_score must be a number, such as 0.3, got NaN.")


def view(
    target: str | Path,
    frame: str | None = None,
    *,
    truth: str | Path | None = None,
    predictions: str | Path | None = None,
    min_score: float | None = None,
    classes: Sequence[str] = (),
    centre: tuple[float, float] | None = None,
    radius: float | None = None,
    out: str | Path | None = None,
    window: bool = False,
    synthetic: bool = False,
    columns: int | None = None,
    workspace: Workspace | None = None,
) -> ViewResult:
    """Plot one frame of `target`: a cloud file, or a source or submission of `workspace`.

    If `workspace` is given, its gate checks every read. `centre` and `radius` are in metres.
    """
    options = _DisplayOptions(min_score=min_score, classes=classes, centre=centre, radius_m=radius)
    view_target = resolve_view_target(workspace, str(target), frame, synthetic=synthetic, columns=columns)
    output_path = None if window and out is None else _resolve_output_path(out, view_target)
    truth_layer = view_target.truth if truth is None else _load_truth(workspace, view_target, Path(truth))
    prediction_layer = _load_predictions(
        workspace, view_target, view_target.predictions if predictions is None else str(predictions)
    )
    notes = (
        []
        if view_target.cloud is not None
        else [_describe_test_frame(workspace, view_target, prediction_layer)]
    )
    if min_score is not None:
        if prediction_layer is None:
            raise InputError("There are no predictions for --min-score to filter. Add --predictions.")
        prediction_layer = prediction_layer.select_rows(prediction_layer.score >= min_score)

    region = _choose_region(workspace, view_target.cloud, options)
    truth_layer, prediction_layer = _filter_layers(
        [truth_layer, prediction_layer], workspace, to_name_list(options.classes), region
    )
    cloud = None if view_target.cloud is None else view_target.cloud[region.mask_positions(view_target.cloud)]
    if cloud is not None and not len(cloud):
        notes.append("No point is inside the displayed region. Check --centre and --radius.")
    scene = FrameScene(
        _format_title(workspace, view_target, cloud, options.min_score),
        region,
        cloud,
        truth_layer,
        prediction_layer,
    )
    _show_or_save_scene(scene, output_path, window)
    return ViewResult(
        scene.title,
        view_target.frame,
        str(output_path) if output_path else None,
        None if cloud is None else len(cloud),
        truth_layer.count_by_class() if truth_layer else None,
        prediction_layer.count_by_class() if prediction_layer else None,
        notes,
    )


def _show_or_save_scene(scene: FrameScene, path: Path | None, window: bool) -> None:
    if path:
        from engine.visualization.plot import render_scene_png  # loads Matplotlib

        write_output(path, render_scene_png(scene), OutputKind.FRAME_PLOT)
    if window:
        from engine.visualization.window import show_scene

        show_scene(scene)


def _resolve_output_path(out: str | Path | None, view_target: ViewTarget) -> Path:
    stem = (
        view_target.frame
        if Path(view_target.origin).stem == view_target.frame
        else f"{view_target.origin}-{view_target.frame}"
    )
    return check_png_path(
        re.sub(r"[^\w.-]+", "_", stem)[-100:] + ".png" if out is None else out, OutputKind.FRAME_PLOT
    )


def _load_truth(workspace: Workspace | None, view_target: ViewTarget, path: Path) -> BoxLayer:
    if workspace and view_target.is_real:
        with open_gate(workspace) as gate:
            # A label file's name gives its frame id, which may differ from the cloud's.
            label_frames = (
                [path.name] if path.suffix.lower() == ".txt" and gate.ids.try_parse(path.name) else []
            )
            for frame in (view_target.frame, *label_frames):
                gate.check_label_access(frame, str(path), "inspection")
    return read_truth(path, view_target.frame)


def _load_predictions(
    workspace: Workspace | None, view_target: ViewTarget, name_or_path: str | None
) -> BoxLayer | None:
    if name_or_path is None:
        return None
    stored_names = list_prediction_names(workspace) if workspace else set()
    if workspace and name_or_path in stored_names:
        if view_target.cloud is not None or not (
            test_id := FrameIds(workspace.track).find_test_id(view_target.frame)
        ):
            raise InputError(
                f"'{name_or_path}' contains predictions for the test frames only, and "
                f"{view_target.origin} is not one. "
                f"Give a file from `engine detect`, or run `engine view {name_or_path} TEST_ID`."
            )
        return load_stored_predictions(workspace, name_or_path, test_id)
    if not os.path.isfile(name_or_path):  # noqa: PTH113
        hint = suggest_closest_match(name_or_path, sorted(stored_names)) if workspace else "Check the path."
        raise InputError(f"'{name_or_path}' is neither a file nor a detections source or submission. {hint}")
    return read_boxes(Path(name_or_path), view_target.frame, scored=True)


def _describe_test_frame(
    workspace: Workspace | None, view_target: ViewTarget, prediction_layer: BoxLayer | None
) -> str:
    """Return the note for a test frame. Without predictions, the gate refuses and logs the read."""
    if workspace and prediction_layer is None:
        try:
            with open_gate(workspace) as gate:
                gate.check_label_access(view_target.frame, view_target.origin, "inspection")
        except ForbiddenFrameError as error:
            raise ForbiddenFrameError(f"{error} --predictions draws its boxes without the cloud.") from error
    return f"{view_target.frame} is a test frame. Its cloud is for inference only, so it is not drawn."


def _choose_region(
    workspace: Workspace | None, cloud: Cloud | None, options: _DisplayOptions
) -> SquareRegion:
    """Return the region to display.

    The default is the track's range, or the cloud's 2% to 98% quantiles if under half of it is in range.
    """
    default_region = (
        SquareRegion.from_point_range(workspace.track.point_range) if workspace else _DEFAULT_REGION
    )
    if cloud is not None and len(cloud) and default_region.mask_positions(cloud).mean() < 0.5:
        low, high = np.quantile(cloud[:, :2].astype(np.float64), (0.02, 0.98), axis=0)
        x, y = ((low + high) / 2).tolist()
        default_region = SquareRegion((x, y), max(0.55 * float((high - low).max()), 1.0))
    return SquareRegion(options.centre or default_region.centre, options.radius_m or default_region.radius_m)


def _filter_layers(
    layers: list[BoxLayer | None],
    workspace: Workspace | None,
    requested_classes: Sequence[str],
    region: SquareRegion,
) -> list[BoxLayer | None]:
    """Keep the boxes of the requested classes that overlap `region`, under the track's class names."""
    classes = workspace.track.classes if workspace else ()
    mapped_layers = [layer and layer.map_class_names(classes) for layer in layers]
    present = sorted({name for layer in mapped_layers if layer for name in layer.count_by_class()})
    known = [*present, *(classes or map(str.capitalize, ROAD_USER_KINDS))]
    if unknown := [name for name in requested_classes if find_track_class(name, known) is None]:
        raise InputError(f"'{unknown[0]}' is not a known class. {suggest_closest_match(unknown[0], known)}")
    requested_keys = {_get_class_key(find_track_class(name, classes) or name) for name in requested_classes}
    kept_names = [name for name in present if not requested_classes or _get_class_key(name) in requested_keys]
    return [
        layer and layer.select_rows(np.isin(layer.name, kept_names) & region.mask_overlapping_boxes(layer))
        for layer in mapped_layers
    ]


def _get_class_key(name: str) -> str:
    return find_road_user_kind(name) or name.lower()


def _format_title(
    workspace: Workspace | None, view_target: ViewTarget, cloud: Cloud | None, min_score: float | None
) -> str:
    simulated = view_target.simulated or (workspace is not None and workspace.track.simulated)
    return (
        ("[simulated] " if simulated else "")
        + view_target.origin
        + ("" if Path(view_target.origin).stem == view_target.frame else f", frame {view_target.frame}")
        + (": test frame, cloud not shown" if cloud is None else f": {len(cloud):,} points in view")
        + ("" if min_score is None else f", scores >= {min_score:g}")
    )
