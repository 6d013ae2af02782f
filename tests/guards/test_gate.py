import msgspec
import numpy as np
import pytest

from guards import fingerprints
from guards.errors import GuardError
from guards.fingerprints import FingerprintSet, compute_fingerprint
from guards.gate import ForbiddenFrameError, Gate, KnownFrames
from tests.support import toy

FULL_CLOUD = toy.make_cloud(0, 22_000)


def subsample_points(points, point_count, seed):
    return np.random.default_rng(seed).permutation(points)[:point_count]


@pytest.fixture
def gate(track):
    fingerprint_set = FingerprintSet.from_clouds(
        [("001000", subsample_points(FULL_CLOUD, 5000, 1)), ("001500", toy.make_cloud(5))]
    )
    allowed = FingerprintSet.from_clouds([("000001", toy.make_cloud(6))])
    return Gate(track, 20, KnownFrames(forbidden=lambda: [fingerprint_set], allowed=lambda: [allowed]))


def read_frame(gate, name, purpose="alignment", points=None):
    return gate.read_frame(
        name, "directory", purpose, lambda: toy.make_cloud(99) if points is None else points
    )


@pytest.mark.parametrize(
    "name",
    [
        "001500",
        "1500",
        "001500.bin",
        "0001500.PLY",
        "a/b/001500.pcd.bin",
        r"a\1500.npy",
        " 1500 ",
        "1480",
        "1520",
    ],
)
def test_forbidden_or_nearby_frame_is_rejected_before_loading_in_any_spelling(gate, name):
    with pytest.raises(ForbiddenFrameError, match="forbidden frame 001500"):
        gate.read_frame(name, "directory", "alignment", pytest.fail)
    assert [(access.frame, access.purpose, access.allowed) for access in gate.log] == [
        (name, "alignment", False)
    ]


@pytest.mark.parametrize("name", ["1479", "1521", "0001.bin"])
def test_frame_outside_margin_is_read_and_logged(gate, name):
    assert len(read_frame(gate, name)) == 2000
    assert [(access.frame, access.allowed) for access in gate.log] == [(name, True)]


@pytest.mark.parametrize(
    "name", ["", "copy", "frame_7", "1500 (1)", "1500.0", "1_500", "-1500", "\u0661\u0665", "15e2"]
)
def test_unparsable_frame_id_is_rejected(gate, name):
    with pytest.raises(GuardError, match="cannot be read as a toy frame id"):
        read_frame(gate, name)


def test_margin_applies_only_within_one_scenario(track):
    gate = Gate(
        msgspec.structs.replace(track, test_ids=("10_000043",), forbidden_ids=("1_000200",)),
        20,
        KnownFrames(),
    )
    assert len(read_frame(gate, "1_000043.bin")) == len(read_frame(gate, "10_000200"))
    for name in ("010_50", "10_43", "1_220"):  # a test frame is forbidden even if the list omits it
        with pytest.raises(ForbiddenFrameError):
            read_frame(gate, name)
    with pytest.raises(GuardError, match="cannot be read"):
        read_frame(gate, "000043")


def test_test_clouds_are_allowed_only_for_inference_and_post_processing(gate):
    for purpose in ("inference", "post-processing"):
        assert len(read_frame(gate, "001000", purpose)) == 2000
        with pytest.raises(ForbiddenFrameError):
            read_frame(gate, "001500", purpose)
        with pytest.raises(ForbiddenFrameError):
            read_frame(gate, "000001", purpose, toy.make_cloud(5))
    for purpose in ("import", "alignment", "scoring", "inspection", "audit"):
        with pytest.raises(ForbiddenFrameError, match="inference and post-processing only"):
            read_frame(gate, "001000", purpose)


@pytest.mark.parametrize(
    "variant",
    [
        FULL_CLOUD,
        subsample_points(subsample_points(FULL_CLOUD, 5000, 1), 200, 2),
        subsample_points(FULL_CLOUD, 5000, 3),
        np.column_stack([FULL_CLOUD, FULL_CLOUD[:, 0]]),
    ],
    ids=["full cloud", "nested subsample", "independent subsample", "with intensity"],
)
def test_renamed_test_cloud_is_detected(gate, variant):
    with pytest.raises(ForbiddenFrameError, match="copy of the forbidden frame 001000"):
        read_frame(gate, "000001", points=variant)


def test_shared_background_and_null_returns_do_not_match(track):
    null_returns = np.zeros((3000, 3), np.float32)
    fingerprint_set = FingerprintSet.from_clouds(
        [("001000", np.concatenate([FULL_CLOUD[:5000], null_returns]))]
    )
    gate = Gate(track, 20, KnownFrames(forbidden=lambda: [fingerprint_set]))
    assert (
        len(
            read_frame(
                gate,
                "000001",
                points=np.concatenate([FULL_CLOUD[:350], toy.make_cloud(1, 4650), -null_returns]),
            )
        )
        == 8000
    )
    gate.require_synthetic("twin", np.concatenate([toy.make_cloud(2), null_returns]))
    gate.require_synthetic("twin", null_returns)


@pytest.mark.parametrize("real", [toy.make_cloud(5), toy.make_cloud(6)], ids=["forbidden", "allowed"])
def test_real_points_in_synthetic_cloud_are_detected(gate, real):
    with pytest.raises(GuardError, match="twin is not synthetic: 40 of its points"):
        gate.require_synthetic("twin", np.concatenate([toy.make_cloud(7, 50_000), real[:40]]))


def test_self_test_fails_when_matching_is_broken(monkeypatch):
    monkeypatch.setattr(fingerprints, "MIN_SAME_FRAME_OVERLAP", 2)
    with pytest.raises(GuardError, match="self-test"):
        FingerprintSet.from_clouds([("1", FULL_CLOUD)])


def test_large_set_is_subsampled_and_still_matches(monkeypatch):
    monkeypatch.setattr(fingerprints, "_MAX_ENTRIES", 20_000)
    fingerprint_set = FingerprintSet.from_clouds((str(n), toy.make_cloud(n, 22_000)) for n in range(4))
    assert fingerprint_set.stride > 1
    assert len(fingerprint_set.entries) <= 20_000
    assert [
        match.frame
        for match in fingerprint_set.find_matching_frames(
            compute_fingerprint(subsample_points(FULL_CLOUD, 2000, 0))
        )
    ] == ["0"]
    assert fingerprint_set.find_matching_frames(compute_fingerprint(toy.make_cloud(9, 22_000))) == []


def test_real_frames_match_only_themselves(reference_data):
    def load_clouds(directory):
        files = sorted((reference_data / "data/lumpi" / directory).iterdir())
        return {file.stem: np.fromfile(file, "<f4").reshape(-1, 3) for file in files}

    real, full = load_clouds("real"), load_clouds("real-full")
    fingerprint_set, full_fingerprint_set = (
        FingerprintSet.from_clouds(real.items()),
        FingerprintSet.from_clouds(full.items()),
    )
    for name, points in real.items():
        assert [
            match.frame for match in fingerprint_set.find_matching_frames(compute_fingerprint(points))
        ] == [name]
        assert [
            match.frame for match in full_fingerprint_set.find_matching_frames(compute_fingerprint(points))
        ] == [name] * (name in full)
    for name, points in full.items():
        for point_count in (len(points), 50_000, 5000, 1000):
            assert [
                match.frame
                for match in fingerprint_set.find_matching_frames(
                    compute_fingerprint(subsample_points(points, point_count, 0))
                )
            ] == [name]
    assert not any(
        fingerprint_set.estimate_copied_points(compute_fingerprint(points))
        for points in load_clouds("synthetic").values()
    )
