"""Location of the real data that some benchmarks read."""

import os
from pathlib import Path


def get_reference_data_directory() -> Path:
    if "ENGINE_TEST_DATA" not in os.environ:
        raise SystemExit("Set ENGINE_TEST_DATA to the reference data directory, which contains data/lumpi.")
    return Path(os.environ["ENGINE_TEST_DATA"])
