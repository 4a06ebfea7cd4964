"""What would spoil a route: ends that stop short of a road, and roads that lead nowhere."""

import numpy as np
import shapely

from navgpt_lite.mapping.known_lines import KnownLines
from navgpt_lite.mapping.splicing import as_shapes
from navgpt_lite.roads.geometry import Point, degrees, ends, length, to_shapely
from navgpt_lite.roads.repair import first_of_each
from navgpt_lite.roads.road import Line, Lines
from navgpt_lite.roads.routing import components

GAP_REACHES = 3


class Flags:
    """Of `lines`, beside the known roads. Where the imagery ends, a road may go on unseen."""

    def __init__(self, lines: Lines, known: KnownLines, ground: shapely.Geometry) -> None:
        self.lines, degree = lines, degrees(lines)
        nodes = list(degree)
        inland = shapely.contains(ground.buffer(-known.reach_px), as_shapes(nodes))
        exits = known.touching(nodes) | {nodes[number] for number in np.flatnonzero(~inland)}
        networks = components(lines)
        if not known.lines and networks:  # the largest then stands for the map
            exits |= set(degrees(max(networks, key=lambda own: sum(map(length, own)))))
        islands = (own for own in networks if exits.isdisjoint(degrees(own)))
        self._stranded = {node for own in islands for node in degrees(own)}
        loose = {node for node in nodes if degree[node] == 1} - known.touching(nodes)
        self.gaps = _gaps(lines, loose, known)

    def is_island(self, line: Line) -> bool:
        return ends(line)[0] in self._stranded

    def has_gap(self, line: Line) -> bool:
        return any(end in self.gaps for end in ends(line))


def _gaps(lines: Lines, loose: set[Point], known: KnownLines) -> dict[Point, Line]:
    """Return a link from each loose end to the nearest road that its own does not meet."""
    owners = {
        end: number for number, line in enumerate(lines) for end in ends(line) if end in loose
    }
    tips, shapes = list(owners), to_shapely([*lines, *known.lines])
    points, own = as_shapes(tips), shapes[list(owners.values())]
    tip, other = shapely.STRtree(shapes).query(points, "dwithin", GAP_REACHES * known.reach_px)
    apart = shapely.distance(own[tip], shapes[other]) > known.reach_px / 10
    tip, other = tip[apart], other[apart]
    links = shapely.shortest_line(points[tip], shapes[other])
    best = first_of_each(tip, shapely.length(links))
    return {tips[tip[number]]: shapely.get_coordinates(links[number]) for number in best}
