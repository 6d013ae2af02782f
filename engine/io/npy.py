"""NumPy's .npy files."""

import io
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray


def decode_npy(data: bytes) -> NDArray[Any]:
    """Decode a .npy file without unpickling. Raise ValueError if it is corrupt."""
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (EOFError, MemoryError, OverflowError, SyntaxError, TokenError, TypeError) as error:
        raise ValueError(error) from error
