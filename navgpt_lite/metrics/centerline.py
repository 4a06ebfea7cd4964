"""How much of one network's length lies beside another's, whatever their connections."""

import numpy as np

from navgpt_lite.metrics.network import Network

TOLERANCE_M = 5.0
STEP_M = 1.0
BATCH_POINTS = 50_000


def length_beside(network: Network, other: Network) -> float:
    """Return the metres of `network` that are within the tolerance of `other`."""
    stations, lengths = network.sample(STEP_M)
    total = 0.0
    for start in range(0, len(stations), BATCH_POINTS):
        batch = slice(start, start + BATCH_POINTS)
        beside = ~np.isnan(other.snap(network.points(stations[batch]), TOLERANCE_M))
        total += lengths[batch][beside].sum()
    return float(total)
