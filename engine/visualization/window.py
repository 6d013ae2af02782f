"""The Open3D viewer."""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.io.open3d_extra import load_open3d
from engine.visualization.colours import (
    BACKGROUND,
    compute_height_range,
    get_class_colours,
    get_height_colours,
)
from engine.visualization.scene import BoxLayer, FrameScene
from guards.errors import InputError

# Corner indices of a box: 0 to 3 on the bottom face and 4 to 7 on the top, in footprint order.
_EDGES = [(i, (i + 1) % 4) for i in range(4)] + [(i, i + 4) for i in range(4)]
_EDGES += [(4 + i, 4 + (i + 1) % 4) for i in range(4)]
_FRONT_CROSS = [(0, 7), (3, 4)]
_BOTTOM_TRIANGLES = [(0, 1, 2), (0, 2, 3)]
_NO_WINDOW_HINT = "Run it on a desktop, or omit --3d to write a PNG."


def show_scene(scene: FrameScene) -> None:
    """Open a window that displays `scene`, and block until it is closed."""
    if sys.platform == "linux" and not _has_display():
        raise InputError(
            f"The 3D window needs a display, and DISPLAY is unset or unreachable. {_NO_WINDOW_HINT}"
        )
    open3d = load_open3d("The 3D window")
    # Open3D writes its warnings to standard output, which would corrupt the --json output.
    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        window = open3d.visualization.Visualizer()
        if not window.create_window(f"{scene.title} (ground truth has a filled bottom face)", 1400, 900):
            raise InputError(f"Open3D could not open an OpenGL window on this display. {_NO_WINDOW_HINT}")
        try:
            for geometry in build_geometries(open3d, scene):
                window.add_geometry(geometry)
            options, camera = window.get_render_option(), window.get_view_control()
            options.background_color, options.point_size = BACKGROUND, 2.0
            options.light_on, options.mesh_show_back_face = False, True
            camera.set_front((0.0, -0.7, 0.7))
            camera.set_up((0.0, 0.0, 1.0))
            camera.set_zoom(0.5)
            window.run()
        finally:
            window.destroy_window()


def _has_display() -> bool:
    """Return whether a display server is reachable.

    Open3D does not report an unreachable display: it renders off screen and blocks indefinitely.
    """
    wayland = os.environ.get("WAYLAND_DISPLAY")
    if wayland and Path(os.environ.get("XDG_RUNTIME_DIR", ""), wayland).is_socket():
        return True
    if not os.environ.get("DISPLAY"):
        return False
    try:
        x11 = ctypes.CDLL("libX11.so.6")
    except OSError as error:
        raise InputError(f"The 3D window needs the X11 library ({error}). {_NO_WINDOW_HINT}") from error
    x11.XOpenDisplay.restype = ctypes.c_void_p
    if connection := x11.XOpenDisplay(None):
        x11.XCloseDisplay(ctypes.c_void_p(connection))
    return bool(connection)


def build_geometries(open3d: Any, scene: FrameScene) -> list[Any]:
    """Return the point cloud, wireframes with a cross on the front face, and ground-truth bottom faces."""
    to_vector3d, shapes = open3d.utility.Vector3dVector, []
    if scene.cloud is not None and len(scene.cloud):
        points = open3d.geometry.PointCloud(to_vector3d(scene.cloud[:, :3].astype(np.float64)))
        points.colors = to_vector3d(
            get_height_colours(scene.cloud[:, 2], compute_height_range(scene.cloud[:, 2]))
        )
        shapes.append(points)
    for layer in (scene.truth, scene.predictions):
        if layer is None or not len(layer.box):
            continue
        corners, colours, edges = (
            to_vector3d(_compute_corners(layer)),
            get_class_colours(layer.name),
            _EDGES + _FRONT_CROSS,
        )
        wireframes = open3d.geometry.LineSet(
            corners, open3d.utility.Vector2iVector(_repeat_indices(edges, layer))
        )
        wireframes.colors = to_vector3d(np.repeat(colours, len(edges), axis=0))
        shapes.append(wireframes)
        if layer is scene.truth:
            triangles = open3d.utility.Vector3iVector(_repeat_indices(_BOTTOM_TRIANGLES, layer))
            bottom_faces = open3d.geometry.TriangleMesh(corners, triangles)
            bottom_faces.vertex_colors = to_vector3d(np.repeat(0.6 * colours, 8, axis=0))
            shapes.append(bottom_faces)
    return shapes


def _compute_corners(layer: BoxLayer) -> NDArray[np.float64]:
    """Return the `(8N, 3)` corners of N boxes."""
    z = layer.box[:, 2:3] + np.repeat((-0.5, 0.5), 4) * layer.box[:, 5:6]
    return np.dstack([np.tile(layer.compute_footprints(), (1, 2, 1)), z]).reshape(-1, 3)


def _repeat_indices(pattern: list[Any], layer: BoxLayer) -> NDArray[np.int32]:
    """Repeat the corner indices in `pattern` for every box, offset to that box's corners."""
    indices = np.array(pattern) + 8 * np.arange(len(layer.box))[:, None, None]
    return np.asarray(indices, np.int32).reshape(-1, len(pattern[0]))
