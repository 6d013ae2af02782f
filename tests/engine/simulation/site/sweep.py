"""A sweep that fits 300 random simulated sensors and prints their origin errors. Run it with `python -m`."""

from itertools import product

import numpy as np

from engine.simulation.site.trilateration import RigFitError
from tests.engine.simulation.site import analytic_lidar
from tests.engine.simulation.site.test_rig_fitting import compute_origin_error_m, fit_frames

SCENES = {"street": analytic_lidar.BLOCKS, "two vehicles": analytic_lidar.BLOCKS[4:], "flat ground": []}
BEAMS = (tuple(np.linspace(-15, 15, 16)), tuple(np.linspace(-24.6, 1.9, 32)))


def measure_error_cm(rng, blocks, jitter_deg):
    """Return the origin error of one random sensor in centimetres, or None if the fit is rejected."""
    lidar = analytic_lidar.Lidar(
        id=int(rng.integers(256)),
        origin=(*rng.uniform(10, 20, 2) * rng.choice([-1, 1], 2), rng.uniform(-1, 3)),
        elevations=BEAMS[rng.integers(2)],
        steps=600,
        tilt_deg=(*rng.normal(0, rng.choice([0, 1, 5]), 2), 0),
        offsets=rng.choice([0, 0.03]),
        axial_offsets=rng.choice([0, 0.02]),
        jitter_deg=jitter_deg,
    )
    try:
        rig, _, _ = fit_frames([analytic_lidar.add_faults(lidar.scan_scene(rng, blocks), rng)])
    except RigFitError:
        return None
    return 100 * compute_origin_error_m(rig.sensors[0], lidar)


def main():
    rng = np.random.default_rng(1)
    for jitter_deg, (scene, blocks) in product((0, 0.02), SCENES.items()):
        errors = [
            error for _ in range(50) if (error := measure_error_cm(rng, blocks, jitter_deg)) is not None
        ]
        summary = f", median {np.median(errors):.2f} cm, worst {max(errors):.2f} cm" if errors else ""
        outlier_count = sum(error > 2 for error in errors)
        rejected_count = 50 - len(errors)
        print(
            f"{scene}, jitter {jitter_deg} deg: {rejected_count} of 50 rejected, "
            f"{outlier_count} over 2 cm{summary}"
        )


if __name__ == "__main__":
    main()
