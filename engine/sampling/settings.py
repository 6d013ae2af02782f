"""The public import path of `Sampling`, which detectors also store."""

from engine.structures.sampling import Sampling

__all__ = ["Sampling"]
