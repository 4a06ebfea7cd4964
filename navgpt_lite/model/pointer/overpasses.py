"""Where roads that cross do not meet. Lengths are in cells."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import shapely
from shapely.ops import substring

from navgpt_lite.model.pointer.network import ProbMap
from navgpt_lite.roads.geometry import Point, ends, from_shapely, split_at_junctions, to_shapely
from navgpt_lite.roads.road import Lines

OVERPASS_PROB = 0.5
SHORTEST_CELLS = 0.5


def part_overpasses(lines: Lines, overpass: ProbMap) -> Lines:
    """Let the roads of each four-way junction that is an overpass cross without a vertex."""
    arms: dict[Point, list[tuple[int, int]]] = defaultdict(list)
    for number, line in enumerate(lines):
        for side, end in zip((0, -1), ends(line), strict=True):
            arms[end].append((number, side))
    lines = [line.copy() for line in lines]
    for node, four in arms.items():
        if len(four) == 4 and overpass.at(np.array([node]))[0] > OVERPASS_PROB:
            ways = np.array([lines[number][1 + 3 * side] - node for number, side in four])
            order = np.argsort(np.arctan2(*ways.T))
            for first, opposite in (order[[0, 2]], order[[1, 3]]):
                # Each road's shared vertex slides a little along it, away from the other road.
                for number, side in (four[first], four[opposite]):
                    lines[number][side] = node + ways[first] / 2
    return split_at_junctions(lines)


def cut_at_level_crossings(lines: Lines, known: Lines, overpass: ProbMap) -> Lines:
    """Cut lines where they cross a `known` one and meet it. Over it, they run on."""
    if not known:
        return lines
    parts, others = [], shapely.multilinestrings(to_shapely(known))
    for line in to_shapely(lines):
        points = shapely.get_coordinates(line.intersection(others))
        cuts = np.sort(line.project(shapely.points(points[overpass.at(points) <= OVERPASS_PROB])))
        cuts = cuts[
            (np.diff(cuts, prepend=0) > SHORTEST_CELLS) & (cuts < line.length - SHORTEST_CELLS)
        ]
        parts += [substring(line, *span) for span in pairwise([0, *cuts, line.length])]
    return from_shapely(parts)
