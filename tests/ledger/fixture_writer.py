"""Writer of workspace fixtures. An existing fixture is never changed.

    PYTHONPATH=CHECKOUT python tests/ledger/fixture_writer.py OUTPUT.zip

For an earlier release as CHECKOUT, use this file as of that release: it depends on internal names.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import zipfile
from importlib.resources import files
from pathlib import Path

import numpy as np

from engine import api
from engine.stages import STAGES
from tests.support import toy
from tests.support.workspace import WorkspaceFixture, make_scores

SCHEMA_VERSION = len([*files("ledger").joinpath("migrations").iterdir()])
INPUT_DIRECTORY = Path("inputs")
BOX_STAGES = {
    "fuse": 'views = ["id", "fx"]',
    "blend": 'models = ["second"], weights = [2.0, 1.0]',
    "threshold": "min_score = 0.3",
    "nms": "iou = 0.01",
    "resize": "length = 1.1, dz = 0.05",
    "recentre": "pad = 0.1",
    "rerank": "beta = 1.5",
    "background": 'frames = "static"',
    "demote_points": "min_points = 20",
    "demote_size": "max_length = 4.4",
    "keep_both": 'donor = "Van"',
    "append": 'donor = "Person"',
    "rescale": "low = 0.2",
}
REFERENCE = 'reference = "real"'
FRAME_RECIPES = {
    "affine": {"pick": "", "crop": "", "thin": "max_points = 300, seed = 1", "affine": REFERENCE},
    "warped": {"select": REFERENCE, "covariance": REFERENCE, "quantiles": REFERENCE},
    "matched": {"match": REFERENCE},
}


def format_stages(stages):
    tables = (", ".join(filter(None, [f'op = "{op}"', keys])) for op, keys in stages.items())
    return "[" + ", ".join(f"{{ {table} }}" for table in tables) + "]"


def write_input(name, document):
    return toy.write_json(INPUT_DIRECTORY / f"{name}.json", document)


def import_common_sources(workspace):
    flipped = toy.make_predictions(1)
    for detection in (detection for detections in flipped.values() for detection in detections):
        detection["box"][0], detection["box"][6] = -detection["box"][0], np.pi - detection["box"][6]
    api.import_test_clouds(workspace, toy.write_kit(INPUT_DIRECTORY / "kit"))
    views = {"fx": write_input("fx", flipped)}
    api.import_detections(workspace, write_input("model", toy.make_predictions()), "model", views=views)
    api.import_detections(workspace, write_input("second", toy.make_predictions(2)), "second")
    clouds = [toy.make_cloud([7, number], 400, (6, 5, 0.6)) for number in range(4)]
    api.import_synthetic(workspace, toy.write_clouds(INPUT_DIRECTORY / "twin", clouds), "twin")
    null_returns = np.zeros((50, 3), "<f4")
    clouds = [
        np.concatenate([toy.make_cloud([8, number], 400, (7, 7, 0.8)), null_returns]) for number in range(3)
    ]
    api.import_real(workspace, toy.write_clouds(INPUT_DIRECTORY / "real", clouds), "real")
    workspace.bind("detector", "model")


def add_training_sources(workspace):
    """Add a labelled dataset, a labelled real split with local detections, and a site."""
    from tests.engine.training import toys
    from tests.support import labelled_site

    frames = ((cloud[::3], labels) for cloud, labels in map(toys.make_frame, range(4)))
    api.import_synthetic(workspace, toys.write_dataset(Path("town"), frames), "town")
    workspace_fixture = WorkspaceFixture(Path.cwd().parent)
    workspace_fixture.directory = INPUT_DIRECTORY
    # A site needs 10 distinct objects of a class, and an object's id is its index in the frame.
    truth = {
        frame: labels[4 * index :] + labels[: 4 * index]
        for index, (frame, labels) in enumerate([*labelled_site.make_ground_truth("fit").items()][:3])
    }
    labelled_site.import_split(workspace_fixture, "fit", truth)
    api.import_detections(
        workspace, write_input("local", labelled_site.make_predictions(truth)), "model", split="fit"
    )
    api.fit_site(workspace, "fit", "crossing", rig="lumpi")
    # Every second frame repeats the structures at the test frames' objects, for the `background` stage.
    structures = np.array(
        [label["box"][:3] for labels in toy.make_ground_truth().values() for label in labels], "<f4"
    )
    clouds = [
        np.concatenate([toy.make_cloud([10, number], 50), structures[:: 1 + number % 2]])
        for number in range(10)
    ]
    api.import_real(workspace, toy.write_clouds(INPUT_DIRECTORY / "static", clouds), "static")


def train_detector(workspace, dataset):
    from tests.engine.training import toys

    settings = toys.make_small_settings()
    model = settings["MODEL"]
    model["VFE"]["NUM_FILTERS"], model["MAP_TO_BEV"]["NUM_BEV_FEATURES"] = [4], 4
    model["BACKBONE_2D"] |= {"NUM_FILTERS": [4, 4], "NUM_UPSAMPLE_FILTERS": [4, 4]}
    config = toys.write_config(INPUT_DIRECTORY / "small.yaml", settings)
    api.train(workspace, dataset, "net", config=config, device="cpu")


def build_recipe(workspace, name, text):
    (path := Path(f"{name}.toml")).write_text(text)
    return api.build(workspace, path, name=name, device="cpu")


def record_uploads(workspace):
    """Record an import, a correction, a multiplexed upload, a rejection and a corrected finding."""
    for name, seed in (("v1", 0), ("v3", 4)):
        contents = toy.make_zip_members(
            toy.make_predictions(seed), [toy.make_cloud([6, number], 300) for number in range(3)]
        )
        api.import_submission(workspace, toy.write_zip(INPUT_DIRECTORY / f"{name}.zip", contents), name)
    api.record(workspace, "v1", write_input("wrong", make_scores(car=0.1)), uploaded_on="2026-07-01")
    api.record(workspace, "v1", write_input("v1", make_scores()), supersede="another upload's file")
    changes = (
        'base = "v1"\nclasses.Car.stages = [{ op = "append", donor = "Van" }]\n'
        'classes.Person.stages = [{ op = "resize", length = 1.1 }]\n'
    )
    build_recipe(workspace, "v2", changes)
    api.record(
        workspace, "v2", write_input("v2", make_scores(person=0.15, car=0.65)), uploaded_on="2026-07-02"
    )
    api.record(workspace, "v3", rejected="declaration missing", uploaded_on="2026-07-03")
    number = api.add_finding(workspace, "Larger people help", ["v2"]).number
    api.correct_finding(workspace, number, "Longer people help", "only the length changed")


def build_stage_recipes(workspace):
    """Build one recipe for each box stage and each chain of frames stages. Return their names."""
    box_chains = {op: {op: keys} for op, keys in BOX_STAGES.items()}
    box_chains["nms"] = {"resize": "length = 6, width = 6"} | box_chains["nms"]  # so that boxes overlap
    recipes = {
        f"box-{op}": f'classes.Car = {{ source = "model", stages = {format_stages(stages)} }}'
        for op, stages in box_chains.items()
        if op in STAGES
    } | {
        f"frames-{name}": f'frames = {{ source = "twin", stages = {format_stages(stages)} }}'
        for name, stages in FRAME_RECIPES.items()
        if stages.keys() <= STAGES.keys()
    }
    for name, changes in recipes.items():
        build_recipe(workspace, name, f'base = "v1"\n{changes}\n')
    return list(recipes)


def write_workspace():
    """Create the workspace in the current directory, with relative paths so that none is machine-specific."""
    workspace = api.init(".", toy.write_kit(INPUT_DIRECTORY / "kit", clouds=False), "Toy team")
    import_common_sources(workspace)
    record_uploads(workspace)
    if SCHEMA_VERSION >= 3:
        add_training_sources(workspace)
    recipe_names = ["v2", *build_stage_recipes(workspace)]
    if SCHEMA_VERSION >= 4:
        frames = f'frames = {{ source = "town", stages = {format_stages(FRAME_RECIPES["affine"])} }}'
        build_recipe(workspace, "frames-town", f'base = "v1"\n{frames}\n')
        api.align_dataset(workspace, "town", "aligned", like="frames-town")
        recipe_names.append("frames-town")
    if SCHEMA_VERSION >= 3:
        train_detector(workspace, "aligned" if SCHEMA_VERSION >= 4 else "town")
        option = "stand_in_clouds = true\n" if SCHEMA_VERSION >= 4 else ""
        build_recipe(workspace, "detected", f'base = "v1"\n{option}classes.Car.source = "net"')
        api.diagnose(workspace, "model", "fit")
        api.measure(workspace, "v2", "harness", {"Person": 0.4})
        Path("idea.toml").write_text('classes.Van = { source = "model", stages = [{ op = "nms" }] }')
        api.queue_recipe(workspace, Path("idea.toml"))
        api.freeze(workspace, "Van", "it is good enough")
    final = api.build(workspace, "final", exact=True)
    with workspace.database.read() as ledger:
        tables = {
            name: [json.loads(row) for (row,) in ledger.fetch_rows(f"SELECT to_json({name}) FROM {name}")]
            for (name,) in ledger.fetch_rows("SELECT table_name FROM duckdb_tables() ORDER BY 1")
        }
    for directory in (INPUT_DIRECTORY, "cache", "submissions", "runs"):
        shutil.rmtree(directory, ignore_errors=True)
    return {
        "tables": tables,
        "final": final.sha256,
        "forecast": final.forecast.scores,
        "recipes": recipe_names,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        (root := Path(temporary_directory, "ws")).mkdir()
        with contextlib.chdir(root):
            expected = write_workspace()
        with zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_DEFLATED, compresslevel=9) as fixture:
            fixture.writestr("expected.json", json.dumps(expected))
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                fixture.writestr(path.relative_to(temporary_directory).as_posix(), path.read_bytes())
