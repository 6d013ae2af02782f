"""A link does not hide the id of a forbidden frame."""

import msgspec
import pytest

from engine import api
from guards.frame_ids import FrameIds
from guards.links import LinkResolver
from tests.support import labelled_site, toy


@pytest.fixture
def recording(workspace_fixture):
    """Three frames: 001500 is forbidden without a fingerprint, 001510 is in its margin, 000950 is allowed."""
    clouds = {frame: toy.make_cloud(int(frame)) for frame in ("001500", "001510", "000950")}
    return toy.write_clouds(workspace_fixture.directory / "recording", clouds)


@pytest.fixture
def directory(workspace_fixture):
    return toy.write_clouds(workspace_fixture.directory / "links", {"000002": toy.make_cloud(2)})


@pytest.mark.parametrize("kind", ["absolute", "relative", "chain", "blob", "neighbour", "hard"])
def test_link_to_forbidden_frame_is_refused(workspace_fixture, recording, directory, kind):
    link, target = directory / "000001.bin", recording / "001500.bin"
    if kind == "blob":  # only the middle of the chain has the id
        target.symlink_to(target.rename(recording / "blob"))
    if kind in ("chain", "hard"):
        middle = recording / "000003.bin"
        (middle.symlink_to if kind == "chain" else middle.hardlink_to)(target)
        target = middle
    link.symlink_to(
        {"relative": "../recording/001500.bin", "neighbour": recording / "001510.bin"}.get(kind, target)
    )

    for command in (
        lambda: api.import_real(workspace_fixture.ws, directory, "links"),
        lambda: api.inspect(link, workspace=workspace_fixture.ws),
    ):
        with pytest.raises(api.GuardError, match=r"000001\.bin is a link to .*forbidden frame 001500"):
            command()
    counts = api.import_real(workspace_fixture.ws, directory, "links", skip_forbidden=True).counts
    assert (counts["frames"], counts["left_out"]) == (1, 1)


def test_wider_margin_applies_to_the_target_of_a_link(workspace_fixture, recording, directory):
    (directory / "000001.bin").symlink_to(recording / "000950.bin")
    api.import_real(workspace_fixture.ws, directory, "links")
    api.audit(workspace_fixture.ws)
    labelled_site.set_margin(workspace_fixture, 60)
    with pytest.raises(api.GuardError, match=r"000950\.bin is 50 from"):
        api.audit(workspace_fixture.ws)


def test_copy_without_the_link_does_not_share_the_verdict(workspace_fixture, recording, directory):
    link = directory / "000001.bin"
    link.write_bytes((recording / "000950.bin").read_bytes())
    api.import_real(workspace_fixture.ws, directory, "copies")
    link.unlink()
    link.symlink_to(recording / "000950.bin")
    api.import_real(workspace_fixture.ws, directory, "links")
    labelled_site.set_margin(workspace_fixture, 60)
    with pytest.raises(api.GuardError, match=r"000950\.bin is 50 from"):
        api.audit(workspace_fixture.ws)
    query = "SELECT DISTINCT digest FROM sources WHERE name IN ('copies', 'links')"
    assert len(api.sql(workspace_fixture.ws, query)) == 2


def test_symlinked_directory_does_not_hide_the_scenario(tmp_path, track):
    ids = FrameIds(msgspec.structs.replace(track, test_ids=("10_000043",), forbidden_ids=()))
    toy.write_clouds(tmp_path / "10/lidar", {"000043": toy.make_cloud(1)})
    (tmp_path / "11").symlink_to(tmp_path / "10")
    assert LinkResolver(ids).find_frame_ids(tmp_path / "11/lidar/000043.bin") == ["10_000043.bin"]
