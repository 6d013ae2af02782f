"""The released names of `engine.api`, their signatures and their lazy import."""

import inspect
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest

from engine import api

RELEASED_SIGNATURES = Path(__file__).with_name("api_signatures.txt").read_text("utf-8").splitlines()


def format_signature(name):
    """Return the name with its parameters and defaults. Annotations are not part of the contract."""
    value = getattr(api, name)
    if isinstance(value, type) and issubclass(value, Exception):
        return name
    parameters = inspect.signature(value).parameters.values()
    return f"{name}{inspect.Signature([item.replace(annotation=item.empty) for item in parameters])}"


def test_exports_match_released_signatures():
    assert [format_signature(name) for name in api.__all__] == RELEASED_SIGNATURES


def test_lazy_names_appear_in_dir_and_help():
    assert set(api.__all__) <= set(dir(api))
    assert "simulate_scenes(" in pydoc.plain(pydoc.render_doc(api))


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="has no attribute 'trian'"):
        _ = api.trian


def test_heavy_libraries_load_only_on_first_access():
    script = (
        "import sys; from engine import api; from engine.api import build; dir(api); "
        "assert not {'torch', 'numba', 'embreex', 'scipy'} & set(sys.modules); "
        "from engine.api import train; assert 'torch' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
