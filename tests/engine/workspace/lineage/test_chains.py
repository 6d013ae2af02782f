"""Property: after any chain of derivations, a result is refused exactly if a refused root is its ancestor."""

import random
import shutil
from functools import partial

import pytest

from engine import api
from tests.engine.training import toys
from tests.engine.workspace.lineage import scenario
from tests.engine.workspace.lineage.scenario import AFFINE, PICK, format_recipe
from tests.support import toy


class ChainGenerator:
    """Generator of random derivations. The oracle is `roots`: the imports that each result derives from."""

    def __init__(self, workspace_fixture, seed):
        self.fixture, self.workspace, self.random = (
            workspace_fixture,
            workspace_fixture.ws,
            random.Random(seed),
        )
        for index, name in enumerate(("town", "city")):
            scenario.import_twin(workspace_fixture, name, 10 * index)
        self.roots = {name: {name} for name in ("town", "city", "model")}
        self.datasets, self.generated, self.boxes, self.zips = ["town", "city"], [], ["model"], {}
        self.unaligned, self.box_roots, self.frame_roots = ["town", "city"], {}, {}

    def choose_name(self, names):
        """Choose a name at random, weighted towards the latest so that chains grow long."""
        return self.random.choices(names, [2**index for index in range(len(names))])[0]

    def add_dataset(self, name, parent, *other_roots):
        self.roots[name] = self.roots[parent] | set(other_roots)
        self.datasets.append(name)

    def add_zip(self, name, path, box_roots, frame_roots):
        self.zips[name], self.box_roots[name], self.frame_roots[name] = path, box_roots, frame_roots
        self.roots[name] = box_roots | frame_roots

    def align_dataset(self, name):
        scenario.align_dataset(self.fixture, parent := self.random.choice(self.unaligned), name)
        self.add_dataset(name, parent, "real")
        self.generated.append(name)

    def split_dataset(self, name):
        api.split_dataset(
            self.workspace, parent := self.choose_name(self.datasets), name, seed=len(self.roots)
        )
        self.add_dataset(name, parent)

    def export_and_import(self, name):
        api.export_dataset(
            self.workspace,
            directory := self.fixture.make_path(""),
            train=(parent := self.choose_name(self.datasets)),
        )
        api.import_synthetic(self.workspace, directory, name)
        self.add_dataset(name, parent)

    def copy_without_provenance(self, name):
        parent, directory = self.choose_name(self.generated), self.fixture.make_path("")
        for subdirectory in ("pcd", "lbl"):
            shutil.copytree(
                self.workspace.root / "datasets" / parent / subdirectory, directory / subdirectory
            )
        api.import_synthetic(self.workspace, directory, name)
        self.add_dataset(name, parent)

    def train_and_detect(self, name):
        trained = scenario.train_detector(self.fixture, parent := self.choose_name(self.datasets), name)
        scenario.import_boxes(self.fixture, scenario.detect_boxes(self.fixture, trained), f"{name}-boxes")
        for source in (name, f"{name}-boxes"):
            self.roots[source] = self.roots[parent]
            self.boxes.append(source)

    def build_zip(self, name):
        boxes, frames = self.choose_name(self.boxes), self.random.choice(self.datasets)
        built = self.fixture.build_recipe(format_recipe(boxes, frames, [PICK]), name=name)
        self.add_zip(name, built.zip, self.roots[boxes], self.roots[frames])

    def apply_stages(self, name):
        base, is_fitted = self.choose_name([*self.zips]), self.random.random() < 0.5
        stage = (
            AFFINE.replace(" }", ", again = true }") % "real"
            if is_fitted
            else '{ op = "thin", max_points = 900 }'
        )
        resize = '{ op = "resize", length = 1.1, again = true }'
        built = self.fixture.build_recipe(
            f'base = "{base}"\nframes.stages = [{stage}]\nclasses.Car.stages = [{resize}]', name=name
        )
        self.add_zip(
            name, built.zip, self.box_roots[base], self.frame_roots[base] | ({"real"} if is_fitted else set())
        )

    def import_zip(self, name):
        api.import_submission(self.workspace, self.zips[parent := self.choose_name([*self.zips])], name)
        self.add_zip(name, self.zips[parent], self.box_roots[parent], self.frame_roots[parent])

    def extract_and_build(self, name):
        directory = scenario.extract_zip(self.fixture, self.zips[parent := self.choose_name([*self.zips])])
        api.import_detections(self.workspace, directory / "predictions.json", f"{name}-boxes")
        api.import_synthetic(self.workspace, directory / "synthetic", f"{name}-frames")
        recipe = format_recipe(f"{name}-boxes", f"{name}-frames", ['{ op = "thin", max_points = 700 }'])
        self.add_zip(
            name,
            self.fixture.build_recipe(recipe, name=name).zip,
            self.box_roots[parent],
            self.frame_roots[parent],
        )

    def derive_results(self):
        dataset_steps = [
            self.split_dataset,
            self.export_and_import,
            self.copy_without_provenance,
            self.train_and_detect,
        ]
        zip_steps = [self.build_zip, self.apply_stages, self.import_zip, self.extract_and_build]
        for steps in (dataset_steps, zip_steps):
            self.random.shuffle(steps)
        for index, step in enumerate([self.align_dataset, *dataset_steps, self.build_zip, *zip_steps]):
            step(f"{step.__name__}{index}")

    def get_commands(self):
        """Return every command to run, keyed by the result's name and the command's."""
        workspace, make_path, commands = self.workspace, self.fixture.make_path, {}
        for name in self.datasets:
            commands[name, "export"] = partial(api.export_dataset, workspace, make_path(""), train=name)
        for name in self.boxes:
            commands[name, "build"] = partial(self.fixture.build_recipe, format_recipe(name))
        for name, zip_path in self.zips.items():
            commands[name, "base"] = partial(self.fixture.build_recipe, f'base = "{name}"')
            commands[name, "export"] = partial(api.export, workspace, name, out=make_path(".zip"))
            commands[name, "validate"] = partial(self.require_valid, zip_path)
        return commands

    def require_valid(self, zip_path):
        if problems := api.validate(zip_path, workspace=self.workspace).problems:
            raise api.GuardError(str(problems))


@pytest.mark.parametrize(("seed", "refused"), [(0, "twin"), (1, "twin"), (2, "reference")])
def test_commands_are_refused_exactly_for_descendants_of_a_refused_root(workspace_fixture, seed, refused):
    chains = ChainGenerator(workspace_fixture, seed)
    chains.derive_results()
    (twin,) = chains.roots[chains.generated[0]] - {"real"}
    root = twin if refused == "twin" else "real"
    points_by_root = {
        "town": toys.make_frame(0)[0],
        "city": toys.make_frame(10)[0],
        "real": toy.make_cloud([8, 2]),
    }
    scenario.fingerprint_as_forbidden(workspace_fixture, points_by_root[root])

    errors = scenario.find_errors(chains.get_commands())
    expected = {key for key in errors if root in chains.roots[key[0]]}
    assert {key for key, error in errors.items() if error} == expected
    assert len({name for name, _ in expected}) > 3
    assert len(expected) < len(errors)
