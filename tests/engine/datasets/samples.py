"""Small datasets in each layout, written without the engine's own writers."""

import numpy as np

from engine.datasets.dataset import open_dataset
from tests.support import toy

CAR = "10.5 -2 -1 4.4 1.9 1.6 0.25 Car 7"
PEDESTRIAN = "-3 4 -1.2 0.8 0.7 1.8 -1.5 Pedestrian 8"
FAR_VAN = "55 0 -1 5.2 2.1 2.2 0 Van 9"
LUMPI_HEADER = (
    "time,object id, 2d box: left,top, width,height,score,class_id,visibility,"
    "3D box: center x, y ,z ,length, width ,height, heading,[optional values]"
)


def write_twin(directory, frames, seed=0, clouds="pcd", labels="lbl"):
    """Write a twin from `frames`, which holds the label rows by frame id."""
    for subdirectory in (clouds, labels):
        (directory / subdirectory).mkdir(parents=True)
    for index, (frame, rows) in enumerate(frames.items()):
        np.save(directory / clouds / f"{frame}.npy", toy.make_cloud([20, seed, index]))
        (directory / labels / f"{frame}.txt").write_text("".join(row + "\n" for row in rows))
    return directory


def make_numbered_frames(frame_count, rows=(CAR, PEDESTRIAN, FAR_VAN)):
    return {f"{number:06d}": rows for number in range(frame_count)}


def encode_lumpi_ply(points):
    dtypes = {"float": "<f4", "uint": "<u4", "uchar": "u1", "ushort": "<u2"}
    fields = dict.fromkeys("xyz", "float") | {"time": "uint", "id": "uchar", "intensity": "uchar"}
    fields |= {"ray": "uchar", "azimuth": "ushort", "distance": "ushort"}
    rows = np.zeros(len(points), [(name, dtypes[ply_type]) for name, ply_type in fields.items()])
    rows["x"], rows["y"], rows["z"] = points.T
    properties = "".join(f"property {ply_type} {name}\n" for name, ply_type in fields.items())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    return header.encode() + rows.tobytes()


def format_lumpi_row(time, actor=1, class_id=1, x=5.5):
    return f"{time},{actor},0,0,0,0,1,{class_id},1,{x},2,-1,4.5,1.8,1.5,0.3"


def write_lumpi(directory, numbers, rows):
    (directory / "lidar").mkdir(parents=True)
    for number in numbers:
        (directory / f"lidar/{number:06d}.ply").write_bytes(encode_lumpi_ply(toy.make_cloud([21, number])))
    (directory / "Label.csv").write_text("\n".join([LUMPI_HEADER, *rows]) + "\n")
    return directory


def to_label_rows(labels):
    """Return each label as a tuple of its box values, class and actor id, or None if `labels` is None."""
    if labels is None:
        return None
    return [
        (*box, name, actor) for box, name, actor in zip(labels.box, labels.name, labels.actor, strict=True)
    ]


def load_all_labels(workspace, name):
    with open_dataset(workspace, name, "inspection") as dataset:
        return {frame: to_label_rows(dataset.load_labels(frame)) for frame in dataset.frames}


def load_all_clouds(workspace, name):
    with open_dataset(workspace, name, "inspection") as dataset:
        return {frame: dataset.load_cloud(frame) for frame in dataset.frames}
