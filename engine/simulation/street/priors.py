"""Class priors for a European street, with tight bounding boxes."""

from engine.simulation.site.class_priors import Priors
from engine.simulation.site.model import ClassPrior, SizeMode

STREET_PRIORS: Priors = {
    "person": ClassPrior(3, (SizeMode((0.8, 0.65, 1.74), (0.1, 0.07, 0.1)),)),
    "car": ClassPrior(
        26,
        (
            SizeMode((3.6, 1.6, 1.49), (0.18, 0.05, 0.05), 0.35),  # small hatchbacks
            SizeMode((4.1, 1.67, 1.48), (0.18, 0.06, 0.06), 0.38),
            SizeMode((4.55, 1.76, 1.48), (0.15, 0.06, 0.05), 0.14),  # saloons and estates
            SizeMode((4.3, 1.77, 1.69), (0.22, 0.06, 0.05), 0.13),  # SUVs and people carriers
        ),
    ),
    "bicycle": ClassPrior(1, (SizeMode((1.76, 0.62, 1.74), (0.1, 0.06, 0.08)),)),
    "motorcycle": ClassPrior(0.3, (SizeMode((2.1, 0.8, 1.65), (0.15, 0.07, 0.07)),)),
    "bus": ClassPrior(0.1, (SizeMode((12.0, 2.55, 3.2), (0.6, 0.04, 0.1)),)),
    "truck": ClassPrior(
        0.5,
        (
            SizeMode((6.8, 2.35, 3.0), (0.5, 0.1, 0.2), 0.6),
            SizeMode((11.5, 2.55, 3.6), (0.8, 0.05, 0.2), 0.4),
        ),
    ),
    "van": ClassPrior(1.8, (SizeMode((5.2, 1.95, 2.25), (0.4, 0.07, 0.16)),)),
}
