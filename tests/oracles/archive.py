"""Reference implementation of the server's upload reader. It extracts to disk and shares no engine code."""

import json
import tempfile
import zipfile
from pathlib import Path

import numpy as np

PYTHON_3_13_METHODS = {0, 8, 12, 14}
DECLARATION_PHRASE = "i confirm that i did not train on any frame listed in"


def read_upload(zip_path, test_ids, classes, frame_count):
    """Return (frame id, box, score) rows by class and each frame's (N, 3) bytes, or None if rejected."""
    with tempfile.TemporaryDirectory() as directory:
        try:
            with zipfile.ZipFile(zip_path) as archive:
                if any(info.compress_type not in PYTHON_3_13_METHODS for info in archive.infolist()):
                    return None
                archive.extractall(directory)
            return _read_directory(Path(directory), test_ids, classes, frame_count)
        except (OSError, ValueError, RuntimeError, zipfile.BadZipFile):
            return None


def _read_directory(root, test_ids, classes, frame_count):
    paths = sorted(root.glob("synthetic/*.bin"))
    if len(paths) != frame_count or any(path.stat().st_size > 1_500_000 for path in paths):
        return None
    frames = []
    for path in paths:
        values = np.frombuffer(path.read_bytes(), "<f4")
        frames.append(values.reshape(-1, 3 if len(values) % 3 == 0 else 4)[:, :3].tobytes())
    document = json.loads((root / "predictions.json").read_text("utf-8"))
    if set(document) != set(test_ids) or not any(frames) or not _has_declaration(root):
        return None
    rows_by_class = {
        name: [
            (frame_id, entry["box"], entry["score"])
            for frame_id in test_ids
            for entry in document[frame_id]
            if entry.get("class", "Car").lower() == name.lower()
        ]
        for name in classes
    }
    return rows_by_class, frames


def _has_declaration(root):
    text_path, pdf_path = root / "declaration.txt", root / "declaration.pdf"
    if text_path.exists() and DECLARATION_PHRASE in text_path.read_text("utf-8").lower():
        return True
    return pdf_path.exists() and pdf_path.stat().st_size > 100 and pdf_path.read_bytes().startswith(b"%PDF")
