"""The sampler's method and parameters. The defaults are those of the GA-EIRFS paper."""

import math
from typing import Literal, get_args

import msgspec

from guards.errors import InputError, suggest_closest_match

Method = Literal["uniform", "rfs", "irfs", "e-irfs", "ga-eirfs"]
METHODS: tuple[Method, ...] = get_args(Method)
_MAX_COEFFICIENT = 1000  # far above any useful value; keeps every exponent finite


class Sampling(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    method: Method = "ga-eirfs"
    alpha: float = 2.0  # scales the exponent
    beta: float = 1.0  # scales the geometry term of the exponent
    threshold: float = 0.01  # t, the frequency at which the frequency term is 1
    weights: tuple[float, float, float] = (0.5, 0.3, 0.2)  # of D, H and S in the geometry score

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(
                f"There is no sampler '{self.method}'. {suggest_closest_match(str(self.method), METHODS)}"
            )
        for name, maximum in (("alpha", _MAX_COEFFICIENT), ("beta", _MAX_COEFFICIENT), ("threshold", 1)):
            if not 0 <= (value := getattr(self, name)) <= maximum:
                raise InputError(
                    f"The sampler's {name} cannot be {value}. Give a number from 0 to {maximum:,}."
                )
        weights = self.weights
        if len(weights) != 3 or min(weights) < 0 or not math.isclose(sum(weights), 1, abs_tol=1e-6):
            raise InputError(
                f"The geometry weights cannot be {', '.join(map(str, weights))}. Give three that sum to 1, "
                "none negative, like 0.5,0.3,0.2."
            )


def to_sampling(sampling: Sampling | Method | None) -> Sampling:
    """Normalise a method name, or None, to a `Sampling` with default parameters."""
    return sampling if isinstance(sampling, Sampling) else Sampling(sampling or "ga-eirfs")
