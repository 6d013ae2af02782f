"""Bird's-eye-view rendering of a scene as a PNG."""

import io
import zlib
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import IdentityTransform
from numpy.typing import NDArray
from PIL import Image

from engine.visualization.colours import (
    BACKGROUND,
    compute_height_range,
    get_class_colours,
    get_height_colours,
)
from engine.visualization.scene import BoxLayer, FrameScene, SquareRegion
from guards.clouds import Cloud

MAP_PIXELS, MAP_LEFT, MAP_BOTTOM = 1200, 80, 60
_WIDTH, _HEIGHT, _DPI = 1560, 1310, 100
_SIDEBAR_LEFT = MAP_LEFT + MAP_PIXELS + 20
_POINT_SIZE_M, _MAX_POINT_SIZE_PX = 0.05, 4
_MAX_LEGEND_ROWS = 14
_TEXT_COLOUR = "0.88"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # titles and class names are user input
    "text.usetex": False,
    "font.size": 11,
    "axes.edgecolor": "0.5",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOUR),
}


def render_scene_png(scene: FrameScene) -> bytes:
    """Return a PNG of the scene with its title, axes, colour bar and legends."""
    with rc_context(_STYLE):
        figure = Figure((_WIDTH / _DPI, _HEIGHT / _DPI), _DPI, frameon=False)
        background = Image.new(
            "RGB", (_WIDTH, _HEIGHT), tuple(round(255 * channel) for channel in BACKGROUND)
        )
        axes = _add_map_axes(figure, scene)
        if scene.cloud is not None and len(scene.cloud):
            height_range = compute_height_range(scene.cloud[:, 2])
            corner = (MAP_LEFT, _HEIGHT - MAP_BOTTOM - MAP_PIXELS)
            background.paste(_render_points(scene.cloud, scene.region, height_range, MAP_PIXELS), corner)
            _draw_colour_bar(figure, background, height_range)
        _draw_boxes(axes, scene)
        _draw_legends(figure, scene)
        return _encode_png(background, figure)


def render_map_png(scene: FrameScene, size_px: int) -> bytes:
    """Return a PNG of the scene's region without text, for a page that supplies its own captions."""
    figure = Figure((size_px / _DPI, size_px / _DPI), _DPI, frameon=False)
    axes = _add_region_axes(figure, (0, 0, 1, 1), scene.region)
    axes.set_axis_off()
    _draw_boxes(axes, scene)
    if scene.cloud is None or not len(scene.cloud):
        background = _apply_palette(np.zeros((size_px, size_px), np.uint8))
    else:
        background = _render_points(
            scene.cloud, scene.region, compute_height_range(scene.cloud[:, 2]), size_px
        )
    return _encode_png(background.convert("RGB"), figure)


def _encode_png(background: Image.Image, figure: Figure) -> bytes:
    """Composite `figure` over `background` and encode it.

    The points bypass Matplotlib, whose image resampling is slow.
    """
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    overlay = Image.fromarray(np.asarray(canvas.buffer_rgba()))  # type: ignore[no-untyped-call]
    background.paste(overlay, mask=overlay)
    file = io.BytesIO()
    background.save(file, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return file.getvalue()


def _add_region_axes(
    figure: Figure, rectangle: tuple[float, float, float, float], region: SquareRegion
) -> Axes:
    (x, y), radius = region.centre, region.radius_m
    axes = figure.add_axes(rectangle)
    axes.set(xlim=(x - radius, x + radius), ylim=(y - radius, y + radius), facecolor="none")
    return axes


def _add_map_axes(figure: Figure, scene: FrameScene) -> Axes:
    rectangle = (MAP_LEFT / _WIDTH, MAP_BOTTOM / _HEIGHT, MAP_PIXELS / _WIDTH, MAP_PIXELS / _HEIGHT)
    axes = _add_region_axes(figure, rectangle, scene.region)
    axes.set(xlabel="x (m)", ylabel="y (m)")
    axes.ticklabel_format(useOffset=False, style="plain")
    axes.set_title(scene.title, loc="left", y=1.01, fontsize=14)
    return axes


def _render_points(
    cloud: Cloud, region: SquareRegion, height_range: tuple[float, float], size_px: int
) -> Image.Image:
    """Rasterise `cloud`, colouring each pixel by its highest point."""
    pixel_m = 2 * region.radius_m / size_px
    point_size_px = int(np.clip(np.ceil(_POINT_SIZE_M / pixel_m), 1, _MAX_POINT_SIZE_PX))
    column = np.floor((cloud[:, 0] - region.centre[0]) / pixel_m + (size_px - point_size_px + 1) / 2).astype(
        int
    )
    row = np.floor((region.centre[1] - cloud[:, 1]) / pixel_m + (size_px - point_size_px + 1) / 2).astype(int)
    level = np.interp(cloud[:, 2], height_range, (1, 255)).astype(np.uint8)
    levels = np.zeros((size_px, size_px), np.uint8)
    for row_offset, column_offset in np.ndindex(point_size_px, point_size_px):
        pixel_indices = (
            (row + row_offset).clip(0, size_px - 1),
            (column + column_offset).clip(0, size_px - 1),
        )
        np.maximum.at(levels, pixel_indices, level)
    return _apply_palette(levels)


def _apply_palette(levels: NDArray[np.uint8]) -> Image.Image:
    """Return a palette image in which level 0 is the background and 1 to 255 are the height ramp."""
    palette = np.vstack([BACKGROUND, get_height_colours(np.linspace(0, 1, 255), (0, 1))])
    image = Image.fromarray(levels)
    image.putpalette(np.rint(255 * palette).astype(np.uint8).tobytes())
    return image


def _draw_colour_bar(figure: Figure, background: Image.Image, height_range: tuple[float, float]) -> None:
    ramp = np.repeat(np.arange(255, 0, -1, dtype=np.uint8)[:, None], 20, axis=1)
    background.paste(_apply_palette(ramp), (_SIDEBAR_LEFT, _HEIGHT - MAP_BOTTOM - len(ramp)))
    figure.text(_SIDEBAR_LEFT, MAP_BOTTOM + len(ramp) + 20, "Height z", transform=IdentityTransform())
    for fraction in (0, 0.5, 1):
        label = f"{np.interp(fraction, (0, 1), height_range):.1f} m"
        figure.text(
            _SIDEBAR_LEFT + 28,
            MAP_BOTTOM + fraction * len(ramp),
            label,
            va="center",
            transform=IdentityTransform(),
        )


def _draw_boxes(axes: Axes, scene: FrameScene) -> None:
    if scene.truth:
        _draw_truth(axes, scene.truth)
    if scene.predictions:
        _draw_predictions(axes, scene.predictions, scene.region)


def _draw_truth(axes: Axes, truth: BoxLayer) -> None:
    """Draw filled boxes, with a brighter triangle that shows the heading."""
    corners, colours = truth.compute_footprints(), get_class_colours(truth.name)
    front, back = corners[:, [0, 3]], corners[:, [1, 2]]
    wedges = np.concatenate([0.8 * front + 0.2 * back, front.mean(axis=1, keepdims=True)], axis=1)
    for shapes, alpha in ((corners, 0.33), (wedges, 0.7)):
        filled = PolyCollection(list(shapes), facecolors=colours, alpha=alpha, linewidths=0)
        axes.add_collection(filled, autolim=False)


def _draw_predictions(axes: Axes, predictions: BoxLayer, region: SquareRegion) -> None:
    """Draw box outlines with a heading line. Opacity increases with the score within a class."""
    ranked = predictions.select_rows(np.argsort(predictions.score, kind="stable"))
    corners = ranked.compute_footprints()
    front = corners[:, [0, 3]].mean(axis=1, keepdims=True)
    outlines = np.concatenate([ranked.box[:, None, :2], front, corners, front], axis=1)
    # Scores are ascending, so the last entry of a class is its maximum.
    max_score_by_class = dict(zip(ranked.name.tolist(), ranked.score.tolist(), strict=True))
    relative_score = (
        ranked.score / [max(max_score_by_class[name], 1e-300) for name in ranked.name.tolist()]
    ).clip(0, 1)
    colours = np.column_stack([get_class_colours(ranked.name), 0.4 + 0.6 * relative_score])
    width = 1.0 if region.radius_m > 20 else 1.5
    lines = LineCollection(list(outlines), colors=colours, linewidths=width, snap=False, joinstyle="miter")
    axes.add_collection(lines, autolim=False)


def _draw_legends(figure: Figure, scene: FrameScene) -> None:
    top = _HEIGHT - 45
    for heading, layer in (("Truth, filled", scene.truth), ("Predictions, outlined", scene.predictions)):
        if layer is None:
            continue
        counts = sorted(layer.count_by_class().items(), key=lambda entry: -entry[1])
        shown, omitted = counts[:_MAX_LEGEND_ROWS], counts[_MAX_LEGEND_ROWS:]
        colours = get_class_colours(np.array([name for name, _ in shown], np.str_))
        handles = [
            Patch(facecolor=colour, alpha=0.6)
            if layer is scene.truth
            else Patch(fill=False, edgecolor=colour)
            for colour in colours
        ]
        labels = [f"{_truncate_text(name, 16)}: {count:,}" for name, count in shown]
        if omitted or not shown:
            handles.append(Patch(visible=False))
            labels.append(f"{len(omitted)} more classes" if omitted else "none")
        figure.legend(
            handles,
            labels,
            title=f"{heading}\n{_truncate_text(layer.origin, 26)}",
            alignment="left",
            loc="upper left",
            bbox_to_anchor=(_SIDEBAR_LEFT / _WIDTH, top / _HEIGHT),
            borderaxespad=0,
            frameon=False,
        )
        top -= 70 + 23 * len(labels)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
