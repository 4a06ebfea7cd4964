"""What can be reached from where, along roads that meet at shared vertices."""

import math
from itertools import pairwise

import networkx as nx
import numpy as np
from more_itertools import map_reduce
from scipy.cluster.hierarchy import DisjointSet

from navgpt_lite.roads.geometry import Point, Segments, degrees, ends, project, to_segments
from navgpt_lite.roads.road import Line, Lines


def components(roads: Lines) -> list[Lines]:
    """Return the separate networks of roads that are split at their junctions."""
    nodes = DisjointSet(degrees(roads))
    for road in roads:
        nodes.merge(*ends(road))
    return list(map_reduce(roads, lambda road: nodes[ends(road)[0]]).values())


def shortest_way(roads: Lines, start: Point, end: Point) -> Line | None:
    """Return the way from the road nearest `start` to that nearest `end`, if they are joined."""
    segments = to_segments(roads)[0]
    if not len(segments):
        return None
    stops = [_nearest(segments, place) for place in (start, end)]
    graph = nx.Graph()
    for index, (first, last) in enumerate(segments.tolist()):
        on_it = [point for segment, point in stops if segment == index]
        points = [tuple(first), *sorted(on_it, key=lambda p: math.dist(first, p)), tuple(last)]
        graph.add_weighted_edges_from((a, b, math.dist(a, b)) for a, b in pairwise(points))
    try:
        way = nx.shortest_path(graph, stops[0][1], stops[1][1], weight="weight")
    except nx.NetworkXNoPath:
        return None
    return np.array(way if len(way) > 1 else way * 2)


def _nearest(segments: Segments, place: Point) -> tuple[int, Point]:
    points, _ = project(np.array(place), segments)
    best = int(np.hypot(*(points - place).T).argmin())
    return best, (points.item(best, 0), points.item(best, 1))
