"""Type aliases for NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]
Vectors = NDArray[np.float32]  # (N, 3)
Lengths = NDArray[np.float32]  # (N,), in metres
