import json
import shutil

import pytest

from guards.errors import InputError
from guards.kit import find_track, read_kit
from tests.support import toy


def test_official_kits_match_preset_tracks(reference_data):
    lumpi, v2x = (read_kit(reference_data / "data" / name / "kit") for name in ("lumpi", "v2x-real"))
    assert (lumpi.name, v2x.name) == ("lumpi", "v2x-real")
    for track in (lumpi, v2x):
        assert (len(track.test_ids), len(track.forbidden_ids), track.frame_count) == (50, 100, 50)
        preset = find_track(track.name)
        assert (track.classes, track.point_range, track.normalisation) == (
            preset.classes,
            preset.point_range,
            preset.normalisation,
        )


def test_zipped_kit_is_read_despite_parent_directory_and_system_files(tmp_path, track):
    toy.write_kit(tmp_path / "packed/starting_kit", clouds=False)
    toy.write_json(tmp_path / "packed/__MACOSX/starting_kit/config.json", "metadata")
    assert read_kit(tmp_path / shutil.make_archive(tmp_path / "kit", "zip", tmp_path / "packed")) == track


def test_custom_config_sets_bounds_and_frame_count_unless_dummy(tmp_path):
    kit = toy.write_kit(tmp_path, clouds=False)
    config = json.loads((kit / "config.json").read_text()) | {
        "normalization": {"AP": [0, 0.5]},
        "n_realism_frames": 5,
    }
    toy.write_json(kit / "config.json", config)
    assert (read_kit(kit).normalisation.AP, read_kit(kit).frame_count) == ((0, 0.5), 5)
    (kit / "config.json").unlink()
    toy.write_json(kit / "reference_data_dummy/config.json", config)
    assert read_kit(kit).frame_count == 50


def test_forbidden_list_is_read_with_bom_and_crlf(tmp_path):
    kit = toy.write_kit(tmp_path, clouds=False)
    (kit / "forbidden_frames.txt").write_bytes(b"\xef\xbb\xbf001500\r\n\r\n 001600  # the last\r\n")
    assert read_kit(kit).forbidden_ids == ("001500", "001600")


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("forbidden_frames.txt", None, "holds no forbidden_frames.txt"),
        ("forbidden_frames.txt", "# nothing\n", "names no frame"),
        ("forbidden_frames.txt", "001500, 001600\n", "one id on each line"),
        ("forbidden_frames.txt", "frames\n", "does not end in a frame number"),
        ("config.json", "{}", "track_name"),
        ("detection_test_frame_ids.json", '["1", "1"]', "listed twice"),
    ],
)
def test_invalid_kit_is_rejected(tmp_path, file, text, message):
    path = toy.write_kit(tmp_path, clouds=False) / file
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_kit(tmp_path)
