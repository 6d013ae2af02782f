"""The hidden labels and realism reference, stored in a file format that no other command reads."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile

import msgspec
import numpy as np

from engine.structures.labels import Labels
from guards.clouds import Cloud
from guards.errors import InputError
from guards.predictions import Predictions, parse_predictions

_HIDDEN_FILE = "hidden.npz"


def write_hidden_set(server_directory: Path, truth: Mapping[str, Labels], reference: Sequence[Cloud]) -> None:
    text = msgspec.json.encode({frame: labels.as_entries() for frame, labels in truth.items()})
    # The protocol pools the reference's points, so its frames can be concatenated.
    np.savez(
        server_directory / _HIDDEN_FILE,
        truth=np.frombuffer(text, np.uint8),
        reference=np.concatenate(reference),
    )


def read_hidden_set(server_directory: Path) -> tuple[Predictions, Cloud]:
    try:
        with np.load(server_directory / _HIDDEN_FILE) as hidden:
            truth = parse_predictions(hidden["truth"].tobytes(), _HIDDEN_FILE, has_scores=False)
            return truth, hidden["reference"]
    except (BadZipFile, ValueError, KeyError, EOFError) as error:
        raise InputError(
            f"{server_directory / _HIDDEN_FILE} is damaged. "
            "Create the practice track again in a new directory."
        ) from error
