"""Transforms that change point coordinates without adding or removing points."""

import math

import numpy as np

from engine.structures.frames import Transform
from engine.utils.arrays import Floats
from guards.clouds import Cloud, find_null_rows

Vector = tuple[float, float, float]


class CoordinateTransform(Transform, frozen=True):
    """A mapping of coordinates. Null returns stay at the origin."""

    def map_coordinates(self, x: Floats, y: Floats, z: Floats) -> list[Floats]:
        """Return the new x, y and z, each (N,) in metres.

        Implementations avoid matrix products, whose rounding depends on the machine.
        """
        raise NotImplementedError

    def __call__(self, points: Cloud) -> Cloud:
        transformed = np.stack(
            self.map_coordinates(*points[:, :3].T.astype(np.float64, "C")), axis=1, dtype=np.float32
        )
        transformed[find_null_rows(points)] = 0
        return transformed


class AxisScalingTransform(CoordinateTransform, frozen=True, tag="AxisScaling"):
    origin: Vector
    scale: Vector
    destination: Vector

    def map_coordinates(self, *axes: Floats) -> list[Floats]:
        terms = zip(axes, self.origin, self.scale, self.destination, strict=True)
        return [(values - origin) * scale + destination for values, origin, scale, destination in terms]

    def __str__(self) -> str:
        shift = np.subtract(self.destination, self.origin)
        return "scaled by {:.3f}, {:.3f} and {:.3f}, and ".format(*self.scale) + _format_shift(shift)


class LinearTransform(CoordinateTransform, frozen=True, tag="Linear"):
    matrix: tuple[Vector, Vector, Vector]
    shift: Vector

    @staticmethod
    def round_parameters(matrix: Floats, shift: Floats) -> tuple[tuple[Vector, Vector, Vector], Vector]:
        """Round the (3, 3) `matrix` and (3,) `shift`, so that they are identical across machines."""
        first, second, third = map(tuple, matrix.round(7).tolist())
        return (first, second, third), tuple(shift.round(3).tolist())

    def map_coordinates(self, x: Floats, y: Floats, z: Floats) -> list[Floats]:
        return [a * x + b * y + c * z + d for (a, b, c), d in zip(self.matrix, self.shift, strict=True)]

    def __str__(self) -> str:
        singular_values = np.linalg.svd(self.matrix, compute_uv=False)
        shift = _format_shift(np.array(self.shift))
        return f"stretched by {singular_values[-1]:.3f} to {singular_values[0]:.3f}, and {shift}"


class RigidTransform(LinearTransform, frozen=True, tag="Rigid"):
    def __str__(self) -> str:
        (xx, _, _), (yx, _, _), (zx, zy, zz) = self.matrix
        yaw, tilt = (math.degrees(math.atan2(*sides)) for sides in ((yx, xx), (math.hypot(zx, zy), zz)))
        return f"turned by {yaw:.2f} degrees, tilted by {tilt:.2f} and {_format_shift(np.array(self.shift))}"


class QuantileTransform(CoordinateTransform, frozen=True, tag="Quantiles"):
    """A per-axis shift that is piecewise linear between `knots` and constant outside them, in metres."""

    knots: tuple[tuple[float, ...], ...]
    shifts: tuple[tuple[float, ...], ...]

    def map_coordinates(self, *axes: Floats) -> list[Floats]:
        terms = zip(axes, self.knots, self.shifts, strict=True)
        return [values + np.interp(values, knots, shifts) for values, knots, shifts in terms]

    def __str__(self) -> str:
        max_shifts = (max(map(abs, shifts)) for shifts in self.shifts)
        return "warped along x, y and z by up to {:.2f}, {:.2f} and {:.2f} m".format(*max_shifts)


def _format_shift(shift: Floats) -> str:
    return "shifted by ({:.2f}, {:.2f}, {:.2f}) m".format(*shift)
