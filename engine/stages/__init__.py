"""The stages that recipes can name. Importing a module registers its stages."""

from engine.stages import box_geometry, cross_class, demotion, frames, fusion, realism, scores
from engine.stages.registry import STAGES

__all__ = ["STAGES", "box_geometry", "cross_class", "demotion", "frames", "fusion", "realism", "scores"]
