import pytest

from engine.sampling import geometry
from tests.engine.sampling import scenes
from tests.oracles import sampling as oracle


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


@pytest.fixture(scope="session")
def expected():
    """The oracle's GA-EIRFS probabilities for `scenes.make_frames()`."""
    scores = oracle.compute_geometry_scores(oracle.compute_class_geometry(scenes.make_frames()))
    return oracle.compute_frame_probabilities(scenes.FRAME_CLASS_NAMES, "ga-eirfs", scores=scores)


@pytest.fixture
def geometry_calls(monkeypatch):
    """A list that gains one element for each call of `measure_classes`."""
    calls, measure = [], geometry.measure_classes
    monkeypatch.setattr(geometry, "measure_classes", lambda *args: calls.append(1) or measure(*args))
    return calls
