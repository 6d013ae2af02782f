"""The code version, which is recorded in lineage and is part of every cache key."""

import hashlib
import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

import engine
import guards
import ledger
import recipes


@cache
def get_code_version() -> str:
    """Return the release version plus a source hash, so that any code edit invalidates cached results."""
    source_hash = hashlib.sha256()
    for package in (engine, guards, ledger, recipes):
        for directory, _, file_names in sorted(os.walk(package.__path__[0])):
            for name in sorted(name for name in file_names if name.endswith(".py")):
                source_hash.update(Path(directory, name).read_bytes())
    return f"{version('urbantwin-engine')}+{source_hash.hexdigest()[:12]}"
