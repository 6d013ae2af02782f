"""A fake of the pcdet calls that the engine makes.

Like pcdet, it prints, shuffles with the global generator, uses `np.int`, and requires every source column.
"""

import numpy as np
import torch


class EasyDict(dict):
    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return EasyDict(self[key]) if isinstance(self[key], dict) else self[key]


class DatasetTemplate:
    """A dataset that keeps one point in each of the first four occupied cells of a 2 x 4 x 1 grid."""

    def __init__(self, dataset_cfg, class_names, training, root_path, logger):
        assert not training
        self.point_cloud_range = np.array(dataset_cfg.POINT_CLOUD_RANGE, np.float32)
        self.voxel_size, self.grid_size = [40, 20, 10], np.array([2, 4, 1])
        self.column_count = len(dataset_cfg.POINT_FEATURE_ENCODING.src_feature_list)

    def prepare_data(self, frame):
        assert frame["points"].shape[1] == self.column_count
        cells = np.unique((frame["points"][:, :3] - self.point_cloud_range[:3]) // self.voxel_size, axis=0)
        cells = cells[((cells >= 0) & (cells < self.grid_size)).all(axis=1)][:4, ::-1].astype(np.int32)
        points = np.random.permutation(frame["points"])  # noqa: NPY002
        return {"points": points, "voxel_coords": cells, "voxel_num_points": np.ones(len(cells))}

    def collate_batch(self, frames):
        return frames[0]


class Network(torch.nn.Module):
    """A network that predicts a box with velocities at each of the first six points, cycling the classes."""

    def __init__(self, class_count):
        super().__init__()
        self.class_count = class_count
        self.size = torch.nn.Parameter(torch.ones(3))
        self.kernel = torch.nn.Parameter(torch.zeros(4, 3, 3, 3, 2))

    def forward(self, batch):
        assert not self.training
        print("forward")
        centres = batch["points"][:6, :3]
        box_count = len(centres)
        boxes = torch.cat([centres, self.size.exp().expand(box_count, 3), torch.zeros(box_count, 3)], dim=1)
        labels = torch.arange(box_count) % self.class_count + 1
        return [{"pred_boxes": boxes, "pred_scores": torch.rand(box_count), "pred_labels": labels}], {}


def build_network(model_cfg, num_class, dataset):
    print("building")
    return {"CenterPoint": Network}[model_cfg.NAME](np.int(num_class))  # noqa: NPY001


def load_data_to_gpu(batch):
    batch["points"] = torch.from_numpy(batch["points"]).cuda()
