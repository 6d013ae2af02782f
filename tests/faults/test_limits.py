"""Files that exceed a limit are rejected by a process restricted to 400 MB of memory and 20 s of CPU."""

import struct
import zipfile

import pytest

from guards import limits
from tests.faults.processes import assert_refused, start_command
from tests.support import toy


def run_rejected_command(workspace_fixture, *arguments):
    process = start_command("-C", workspace_fixture.ws.root, *arguments, max_memory_bytes=400_000_000)
    if arguments[0] != "validate":
        return assert_refused(process)
    problems, stderr = process.communicate()
    assert (process.returncode, "Traceback" in stderr) == (1, False)
    return problems


def write_sparse_file(path, size):
    with path.open("wb") as file:
        file.truncate(size)
    return path


@pytest.mark.parametrize(
    ("name", "size", "arguments"),
    [
        ("entry.zip", limits.MAX_ARCHIVE_BYTES, ["validate"]),
        ("boxes.json", limits.MAX_FILE_BYTES, ["import", "detections", "--name", "x"]),
        ("cloud.bin", limits.MAX_FILE_BYTES, ["import", "synthetic", "--name", "x"]),
        ("recipe.toml", limits.MAX_TEXT_BYTES, ["build", "--recipe"]),
        ("scores.json", limits.MAX_TEXT_BYTES, ["record", "v1"]),
    ],
)
def test_oversized_file_rejected(workspace_fixture, name, size, arguments):
    message = run_rejected_command(
        workspace_fixture, *arguments, write_sparse_file(workspace_fixture.directory / name, size + 1)
    )
    assert f"{name} holds {size + 1:,} bytes, past the limit of {size:,}" in message


def test_zip_rejected_when_uncompressed_size_exceeds_limit(workspace_fixture):
    with zipfile.ZipFile(
        zip_path := workspace_fixture.make_path(".zip"), "w", zipfile.ZIP_DEFLATED
    ) as archive:
        archive.writestr("predictions.json", b" " * 40_000_000)
    assert "would expand to 40,000,000 bytes" in run_rejected_command(workspace_fixture, "validate", zip_path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_zip_rejected_when_declared_size_is_understated(workspace_fixture, method):
    with zipfile.ZipFile(
        zip_path := workspace_fixture.make_path(".zip"), "w", method, compresslevel=1
    ) as archive:
        with archive.open("predictions.json", "w") as member:
            for _ in range(450):
                member.write(b" " * 1_000_000)
        archive.filelist[0].file_size = 1000
    assert "cannot be unpacked" in run_rejected_command(workspace_fixture, "validate", zip_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"001000": [' + "{}," * (limits.MAX_BOXES + 1) + "{}]}", "exceeds the limit of 5,000,000 boxes"),
        ("[" * 1_000_000, "is not valid JSON"),
        ('{"001000": ' + "[" * 100_000 + "]" * 100_000 + "}", "is not valid JSON"),
    ],
    ids=["boxes", "open", "nested"],
)
def test_predictions_rejected_when_box_count_or_nesting_exceeds_limit(workspace_fixture, text, message):
    (path := workspace_fixture.make_path(".json")).write_text(text)
    assert message in run_rejected_command(workspace_fixture, "import", "detections", path, "--name", "x")


@pytest.mark.parametrize("value", ["[" * 100_000, "1" * 5000], ids=["nested", "digits"])
def test_recipe_rejected_when_it_exceeds_parser_limits(workspace_fixture, value):
    (path := workspace_fixture.make_path(".toml")).write_text(f"base = {value}")
    assert "is not valid TOML" in run_rejected_command(workspace_fixture, "build", "--recipe", path)


@pytest.mark.parametrize(
    ("point_count", "cause"), [(300_000_000, "past the limit"), (80_000_000, "does not hold")]
)
def test_compressed_pcd_rejected_when_point_count_is_overstated(workspace_fixture, point_count, cause):
    header = f"FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS {point_count}\nDATA binary_compressed\n"
    (path := workspace_fixture.directory / "000123.pcd").write_bytes(
        header.encode() + struct.pack("<II", 8, 12 * point_count) + bytes(8)
    )
    assert cause in run_rejected_command(workspace_fixture, "inspect", path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../out.txt", "is not a path within the zip"),
        ("/out.txt", "is not a path within the zip"),
        ("C:\\out.txt", "is not a path within the zip"),
        ("a" * 1001, "is not a path within the zip"),
        ("synthetic\\0001.bin", "has a backslash"),
    ],
    ids=["up", "absolute", "drive", "long", "backslash"],
)
def test_zip_member_with_invalid_path_rejected(workspace_fixture, cli, name, cause):
    with zipfile.ZipFile(
        path := toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members()), "a"
    ) as archive:
        archive.writestr(name, b"x")
    assert cause in cli("-C", workspace_fixture.ws.root, "validate", path, status=1).stdout


@pytest.mark.parametrize(
    ("limit", "quantity"), [("MAX_MEMBERS", "5 files"), ("MAX_ARCHIVE_BYTES", "bytes unpacked")]
)
def test_zip_rejected_when_member_count_or_total_size_exceeds_limit(
    workspace_fixture, cli, monkeypatch, limit, quantity
):
    path = toy.write_zip(workspace_fixture.make_path(".zip"), toy.make_zip_members())
    monkeypatch.setattr(limits, limit, 4 if limit == "MAX_MEMBERS" else path.stat().st_size)
    assert (
        f"{quantity}, past the limit"
        in cli("-C", workspace_fixture.ws.root, "validate", path, status=1).stdout
    )


@pytest.mark.parametrize("level", ["l{n}: &l{n} [{all}]", "l{n}: &l{n} {{<<: [{all}]}}"])
def test_yaml_config_rejected_when_aliases_expand_past_limit(tmp_path, level):
    from engine.detector.config import read_settings
    from guards.errors import InputError

    lines = [level.format(n=n, all=", ".join([f"*l{n - 1}"] * 9)) for n in range(1, 12)]
    (path := tmp_path / "model.yaml").write_text("\n".join(["l0: &l0 {a: 1}", *lines]))
    with pytest.raises(InputError, match="over 100,000 values"):
        read_settings(path)
