"""Labels and cloud paths from OpenPCDet's KITTI, nuScenes and custom infos files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.io.pickles import read_pickle
from engine.structures.labels import Labels
from guards.bin_layout import WIDTHS
from guards.errors import InputError

# KITTI's unlabelled regions, and the nuScenes classes outside its benchmark.
_IGNORED_CLASSES = ("DontCare", "ignore")
_FILE_HINT = "Give a training infos file of OpenPCDet's KITTI, nuScenes or custom dataset."


@dataclass(frozen=True, eq=False)
class InfoFrame:
    cloud: str  # path relative to the data root
    columns: int | None  # floats per point of a .bin file; None to infer it from the content
    labels: Labels


def read_infos(path: Path) -> list[InfoFrame]:
    """Return the frames in file order, which is the order of OpenPCDet's dataset."""
    infos = read_pickle(path)
    if not isinstance(infos, list) or not infos:
        raise InputError(f"{path} holds no list of frames. {_FILE_HINT}")
    frames = []
    for index, info in enumerate(infos):
        try:
            frames.append(_parse_frame(info))
        except KeyError as error:
            raise InputError(f"{path}: entry {index} has no {error}. {_FILE_HINT}") from error
        except (TypeError, ValueError, IndexError, OverflowError) as error:
            raise InputError(
                f"{path}: entry {index} is not usable: {error}. Regenerate the infos."
            ) from error
    return frames


def _parse_frame(info: Any) -> InfoFrame:
    if not isinstance(info, dict):
        raise TypeError(f"it is of type {type(info).__name__}, not a mapping")
    if "lidar_path" in info:
        path = str(info["lidar_path"])
        is_nuscenes = "sweeps" in info or path.endswith(".pcd.bin")
        columns = _get_column_count(info, 5 if is_nuscenes else None)
        return InfoFrame(path, columns, _parse_labels(info["gt_names"], info["gt_boxes"]))
    frame = info["point_cloud"]["lidar_idx"]
    labels = _parse_labels(info["annos"]["name"], info["annos"]["gt_boxes_lidar"])
    if "calib" in info:
        return InfoFrame(f"training/velodyne/{frame}.bin", _get_column_count(info, 4), labels)
    return InfoFrame(f"points/{frame}.npy", None, labels)


def _get_column_count(info: dict[str, Any], default: int | None) -> int | None:
    """Return the entry's declared floats per point. The GA-EIRFS authors' adapter adds the first key."""
    column_count = info.get(
        "num_point_features", dict(info.get("point_cloud", {})).get("num_features", default)
    )
    if column_count is not None and column_count not in WIDTHS:
        raise ValueError(f"it declares {column_count!r} features per point, not {WIDTHS[0]} to {WIDTHS[-1]}")
    return None if column_count is None else int(column_count)


def _parse_labels(raw_names: Any, raw_boxes: Any) -> Labels:
    names, boxes = np.asarray(raw_names, np.str_), np.asarray(raw_boxes, np.float64)
    if not boxes.size:
        boxes = np.empty((0, 7))
    if names.ndim == 1 and len(names) != len(boxes):
        names = names[names != "DontCare"]  # KITTI names these regions, and gives them no box
    if names.ndim != 1 or boxes.ndim != 2 or boxes.shape[1] < 7 or len(names) != len(boxes):
        raise ValueError(f"it has {names.size} names and boxes of shape {boxes.shape}, not a row of 7 each")
    # Further columns are velocities, which nuScenes leaves NaN where it has none.
    labels = Labels.from_arrays(boxes[:, :7], names).select_rows(~np.isin(names, _IGNORED_CLASSES))
    if not np.isfinite(labels.box).all() or (labels.box[:, 3:6] <= 0).any():
        raise ValueError("a box has a value that is not finite, or a size that is not above 0")
    return labels
