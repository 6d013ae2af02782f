"""SHA-256 digests. This module avoids NumPy, so that ledger queries start quickly."""

import hashlib


def compute_digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()
