"""Result types of `engine site fit` and `engine site show`."""

import msgspec

from engine.simulation.site.model import Site


class SensorFit(msgspec.Struct, frozen=True):
    name: str
    points: int  # number sampled
    inlier_share: float
    range_residual_m: float  # RMS over the inliers, as is the cone residual
    cone_residual_deg: float
    standard_error_m: float  # of the origin


class SiteFitSummary(msgspec.Struct, frozen=True):
    dataset: str
    frames: int  # in the dataset
    rig_frames: int  # frames read for the rig fit
    label_frames: int  # frames read for the class priors
    sensors: list[SensorFit]
    objects: dict[str, int]  # distinct object count per fitted class
    unmapped: dict[str, int]  # box count per label name that maps to no class of the track


class SiteResult(msgspec.Struct, frozen=True):
    name: str
    site: Site
    fit: SiteFitSummary
    disclosure: list[str]
    simulated: bool
    notes: list[str]
    new: bool = False  # True when this call stored it
    written: list[str] = []
