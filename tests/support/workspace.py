"""A toy workspace, with shortcuts for common API calls."""

import itertools
import shutil
from pathlib import Path

import numpy as np

from engine import api
from tests.support import toy

MINIMAL_RECIPE = '[other_classes]\nsource = "model"\n[frames]\nsource = "twin"\n'
MULTI_STAGE_RECIPE = """
[classes.Person]
source = "model"
stages = [{ op = "fuse", views = ["id"] }, { op = "recentre" }, { op = "rerank", beta = 1.5 }]
[classes.Car]
source = "model"
stages = [{ op = "keep_both", donor = "Van" }, { op = "append", donor = "person" }, { op = "rescale" }]
[other_classes]
source = "model"
[frames]
source = "twin"
stages = [{ op = "affine", reference = "real" }]
"""


class WorkspaceFixture:
    """A workspace in `directory / "ws"`, with its input files beside it."""

    def __init__(self, directory):
        self.directory, self.ws = directory, api.Workspace(directory / "ws")
        self._file_counter = itertools.count()

    @classmethod
    def create(cls, directory, clouds=True):
        """Create a workspace with the sources `model`, `twin` and `real`."""
        ws = api.init(directory / "ws", toy.write_kit(directory / "kit", clouds), "Toy team")
        api.import_detections(
            ws, toy.write_json(directory / "model.json", toy.make_predictions(decimals=1)), "model"
        )
        api.import_synthetic(ws, toy.write_clouds(directory / "twin", toy.make_synthetic_frames()), "twin")
        api.import_real(
            ws, toy.write_clouds(directory / "real", [toy.make_cloud([8, n]) for n in range(3)]), "real"
        )
        return cls(directory)

    def copy_to(self, directory):
        shutil.copytree(self.directory, directory, dirs_exist_ok=True)
        return WorkspaceFixture(directory)

    def make_path(self, suffix):
        """Return an unused file path that ends in `suffix`."""
        return self.directory / f"file{next(self._file_counter)}{suffix}"

    def build_recipe(self, text=MINIMAL_RECIPE, **options):
        recipe_path = self.directory / "recipe.toml"
        recipe_path.write_text(text)
        return api.build(self.ws, recipe_path, device="cpu", **options)

    def import_submission(self, name, boxes=None, frames=None, **options):
        """Write a submission zip without the engine, import it as `name` and return its path."""
        path = toy.write_zip(self.make_path(".zip"), toy.make_zip_members(boxes, frames))
        api.import_submission(self.ws, path, name, **options)
        return path

    def record_scores(self, name, scores, **options):
        return api.record(self.ws, name, toy.write_json(self.make_path(".json"), scores), **options)

    def upload_zip(self, zip_path):
        """Score `zip_path` on the toy server and record the scores."""
        return self.record_scores(Path(zip_path), toy.score_submission(zip_path))

    def run_sql(self, query):
        return api.sql(self.ws, query)

    def count_rows(self, table):
        return self.run_sql(f"SELECT count(*) AS n FROM {table}")[0]["n"]


def make_scores(person=0.2, car=0.6, van=0.1, decimals=6, distances=(2.5, 0.001, 1.6, 0.9)):
    aps = {"Person": person, "Car": car, "Van": van, "Unknown": None}
    means = dict.fromkeys(("mAP_3d_0.5_R11", "mAP_3d_0.7_R40", "mAP_bev_0.5_R40"), 0.312345)
    return toy.round_scores(toy.summarise_scores(aps, distances) | means, decimals)


def create_stand_in_workspace(data_directory, directory):
    """Create a LUMPI workspace, and return it with its test clouds by frame id.

    Real frames 0001 to 0020 replace the test clouds, and 0021 to 0030 are the reference.
    """
    real_clouds = [
        np.fromfile(path, "<f4").reshape(-1, 3) for path in sorted((data_directory / "real").iterdir())
    ]
    workspace = api.init(directory / "ws", data_directory / "kit", "Team")
    clouds = {frame: real_clouds[index % 20] for index, frame in enumerate(workspace.track.test_ids)}
    api.import_test_clouds(workspace, toy.write_clouds(directory / "test", clouds))
    api.import_real(workspace, toy.write_clouds(directory / "real", real_clouds[20:]), "real")
    api.import_synthetic(workspace, data_directory / "synthetic", "twin")
    return workspace, clouds


def import_entry_detections(workspace, data_directory):
    directory = data_directory / "detections"
    views = {view: directory / f"tta_{view}.json" for view in ("id", "fx", "fy", "fxy")}
    api.import_detections(workspace, directory / "run7.json", "detector", views=views)
    api.import_detections(workspace, directory / "dens1.json", "dens1")
    for name in ("Bicycle", "Motorcycle"):
        workspace.bind("detector", "dens1", name)


def write_stand_in_paper_recipe(workspace):
    (path := workspace.root / "stand-ins.toml").write_text('extends = "paper"\nstand_in_clouds = true')
    return path
