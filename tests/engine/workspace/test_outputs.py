import os
import shutil
from pathlib import Path

import pytest

from engine.workspace import outputs
from engine.workspace.output_directories import create_output_directory
from engine.workspace.outputs import OutputKind, check_output_location, write_output
from guards.errors import InputError

KIND = OutputKind.ROWS


@pytest.fixture
def root(tmp_path):
    """A directory with the layout of a workspace."""
    (tmp_path / "ws/objects/nested").mkdir(parents=True)
    (tmp_path / "ws/engine.toml").write_text("team = 'a'")
    return tmp_path / "ws"


@pytest.fixture(params=["inside", "outside"])
def path(request, root):
    return (root if request.param == "inside" else root.parent) / "rows.csv"


def assert_not_replaced(path, kind=KIND):
    expected = path.read_bytes()
    with pytest.raises(InputError, match="already exists"):
        write_output(path, b"replacement", kind)
    assert path.read_bytes() == expected


def test_unmodified_output_is_replaced(path):
    for data in (b"first", b"second", b"second", b"first"):
        write_output(path, data, KIND)
        assert path.read_bytes() == data


def test_edit_that_keeps_size_and_mtime_is_detected(path):
    write_output(path, b"first", KIND)
    stat = path.stat()
    path.write_bytes(b"First")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_not_replaced(path)


def test_copy_of_output_is_not_replaced(path):
    write_output(path, b"first", KIND)
    assert_not_replaced(shutil.copy2(path, path.with_name("copy.csv")))


@pytest.mark.parametrize("kind", [OutputKind.DETECTIONS, None])
def test_output_of_another_kind_is_not_replaced(path, kind):
    write_output(path, b"first", KIND)
    assert_not_replaced(path, kind)


def test_empty_and_identical_files_are_accepted(path):
    path.touch()
    write_output(path, b"first", None)
    write_output(path, b"first", None)
    assert path.read_bytes() == b"first"


def test_markers_move_with_workspace(root, monkeypatch):
    write_output(root / "sub/rows.csv", b"first", KIND)
    moved_root = root.rename(root.with_name("moved"))
    monkeypatch.setenv("XDG_STATE_HOME", str(root.parent / "other-state"))
    write_output(moved_root / "sub/rows.csv", b"second", KIND)
    assert (moved_root / "sub/rows.csv").read_bytes() == b"second"
    assert len(list((moved_root / outputs.MARKER_DIRECTORY).iterdir())) == 1


def test_symlink_is_kept_and_its_target_is_checked(path):
    (link := path.with_name("link.csv")).symlink_to(path)
    write_output(link, b"first", KIND)
    assert (link.is_symlink(), path.read_bytes()) == (True, b"first")
    path.write_bytes(b"edited")
    assert_not_replaced(link)


def test_fifo_directory_and_symlink_loop_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to("loop")
    for path in (tmp_path / "fifo", tmp_path / "fifo/child", tmp_path / "loop", tmp_path, Path("/")):
        with pytest.raises(InputError):
            write_output(path, b"data", KIND)


def test_failed_write_leaves_output_replaceable(path, monkeypatch):
    write_output(path, b"first", KIND)
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "write_durably", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            write_output(path, b"second", KIND)
    write_output(path, b"third", KIND)
    assert path.read_bytes() == b"third"


def test_unwritable_state_directory_logs_warning(root, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", str(root / "engine.toml"))
    write_output(path := root.parent / "rows.csv", b"first", KIND)
    assert path.read_bytes() == b"first"
    assert "cannot be recorded" in caplog.text
    assert_not_replaced(path)


@pytest.mark.parametrize(
    "relative_path",
    [
        "ws/objects",
        "ws/objects/a/b.csv",
        "ws/Objects/a.csv",
        "ws/missing/../objects/a.csv",
        "link/a.csv",
        "link/../a.csv",
        "ws/cache/a.csv",
        "ws/.outputs/a.csv",
        "ws/track.json",
        "ws/ledger.duckdb",
        "ws/ledger.duckdb.wal",
        "elsewhere/engine.toml",
    ],
)
def test_reserved_paths_are_rejected(root, relative_path):
    (root.parent / "link").symlink_to(root / "objects/nested")
    with pytest.raises(InputError, match="reserved"):
        check_output_location(root.parent / relative_path)


@pytest.mark.parametrize(
    "relative_path",
    ["objects/a.csv", "ws/objects/../a.csv", "ws/objects.csv", "ws/sub/cache/a", "track.json"],
)
def test_similar_paths_are_accepted(root, relative_path):
    assert check_output_location(root.parent / relative_path) == (root.parent / relative_path).resolve()


def test_symlinked_object_store_is_reserved(root, monkeypatch):
    store = (root / "objects").rename(root.parent / "store")
    (root / "objects").symlink_to(store)
    with pytest.raises(InputError, match="reserved"):
        check_output_location(root / "objects/a.csv")
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match="reserved"):
        check_output_location(store / "a.csv")


def test_file_created_during_directory_export_is_kept(tmp_path):
    def export_with_conflict():
        with create_output_directory(tmp_path / "out") as staging_directory:
            (staging_directory / "truth.json").write_text("exported")
            (tmp_path / "out/truth.json").write_text("labels")

    with pytest.raises(InputError, match="already exists"):
        export_with_conflict()
    assert (tmp_path / "out/truth.json").read_text() == "labels"
