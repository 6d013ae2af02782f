from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest

from engine import api
from tests.engine.experiments.realism.conftest import make_real_frame
from tests.engine.training import toys
from tests.oracles.realism import compute_realism_distances
from tests.support import labelled_site, toy


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr("engine.metrics.realism.SAMPLE_SIZE", 1000)


def get_cell_indices(clouds):
    return [tuple(cell) for cell in np.floor(np.concatenate(clouds)).tolist()]


def test_realism_is_scored_on_held_out_frames(workspace_fixture, cli):
    options = ("paper", "--vary", "affine.alpha=0,0.9", "--seeds", 3)
    result = cli("-C", workspace_fixture.ws.root, "realism", *options, "--json")
    assert (result["fitted_frames"], result["held_out_frames"]) == (4, 2)
    selected_frames, fitting_frames = (
        [toys.make_frame(n)[0] for n in (0, 4, 7)],
        [make_real_frame(n) for n in range(4)],
    )
    shift = 0.9 * (np.concatenate(fitting_frames).mean(axis=0) - np.concatenate(selected_frames).mean(axis=0))
    assert "shifted by ({:.2f}, {:.2f}, {:.2f}) m".format(*shift) in result["transforms"][-1]

    held_out, occupied_cells = (
        [make_real_frame(4), make_real_frame(5)],
        set(get_cell_indices(selected_frames)),
    )
    assert result["raw"]["unreachable"] == pytest.approx(
        fmean(cell not in occupied_cells for cell in get_cell_indices(held_out))
    )
    expected_distances = compute_realism_distances(
        [fitting_frames[n] for n in (0, 2, 3)], held_out, (-40, -40, -5, 40, 40, 5), sample_size=1000
    )
    assert result["floor"]["distances"]["EMD"] == pytest.approx(expected_distances["EMD"], rel=0.1)

    zero_alpha, default_alpha = (setting["scored"] for setting in result["sweep"])
    assert zero_alpha["by_seed"] == pytest.approx(result["raw"]["by_seed"], abs=1e-4)
    assert (default_alpha["by_seed"], default_alpha["difference"]) == (result["frames"]["by_seed"], 0)
    score_differences = np.subtract(zero_alpha["by_seed"], default_alpha["by_seed"]).tolist()
    assert (zero_alpha["spread"], zero_alpha["error"]) == pytest.approx(
        (stdev(zero_alpha["by_seed"]), stdev(score_differences) / 3**0.5)
    )
    assert sum(loss["share"] for loss in result["headroom"].values()) == pytest.approx(1)
    assert result["headroom"]["EMD"]["lost"] == pytest.approx(result["frames"]["distances"]["EMD"] / 20)

    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")
    assert (
        "real frames (the floor)"
        in cli("-C", workspace_fixture.ws.root, "analyses", result["analysis"]).stdout
    )
    assert not workspace_fixture.count_rows("alignments")
    assert [
        (split_use.split, split_use.fitted) for split_use in api.disclosure(workspace_fixture.ws).splits
    ] == [("site", 1)]


def test_submission_evaluation_requires_frames_outside_its_fit(workspace_fixture):
    built = api.build(workspace_fixture.ws, "paper")
    api.align_dataset(workspace_fixture.ws, "town", "aligned", like="paper")
    aligned_recipe = labelled_site.write_recipe(
        workspace_fixture, '[frames]\nsource = "aligned"\nstages = [{ op = "pick" }]'
    )
    for subject in (built.name, aligned_recipe):
        with pytest.raises(api.InputError, match="were fitted on 'site', so 000080, 000100 cannot evaluate"):
            api.analyse_realism(workspace_fixture.ws, subject)
    from_submission, from_recipe = (
        api.analyse_realism(workspace_fixture.ws, subject, held_out="later", seeds=2)
        for subject in (built.name, "paper")
    )
    assert from_submission.frames.by_seed == from_recipe.frames.by_seed
    assert (from_submission.split, from_submission.fitted_frames, from_submission.held_out_frames) == (
        "later",
        6,
        3,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"held_out": "site"}, "shares frames with the reference"),
        ({"held_out": "test-clouds"}, "is not a real source"),
        ({"seeds": 1}, "seeds"),
        ({"vary": {"affine.alpha": "0,1"}}, "has no 'affine'"),
        ({"vary": {"resize.length": "1"}}, "not a stage for the frames"),
        ({"vary": {"match.reach": "-1"}}, "is invalid"),
        ({"vary": {"match.reach": "0:8:0.01"}}, "of 200 at most"),
        ({"vary": {"match.reference": "later"}}, "cannot change match.reference"),
        ({"out": "map.toml"}, "would hold a PNG"),
    ],
)
def test_invalid_options_are_rejected_and_no_analysis_is_stored(workspace_fixture, options, message):
    with pytest.raises(api.InputError, match=message):
        api.analyse_realism(workspace_fixture.ws, **options)
    assert not workspace_fixture.count_rows("analyses")


def test_out_of_range_twin_has_no_raw_score(workspace_fixture, cli):
    distant_frames = [toys.make_frame(n)[0] + np.float32((200, 0, 0)) for n in range(3)]
    api.import_synthetic(
        workspace_fixture.ws, toy.write_clouds(workspace_fixture.directory / "far", distant_frames), "far"
    )
    workspace_fixture.ws.bind("twin", "far")
    output = cli("-C", workspace_fixture.ws.root, "realism", "--seeds", 2).stdout
    assert "before any stage" not in output
    assert api.show_analysis(workspace_fixture.ws, 1)["frames"]["realism"] > 0.85
