"""An area is cut into overlapping windows, and their roads are joined with no trace of the seams.

Two windows draw a road near their seam twice, a little apart. Cutting each copy where it crosses
the seam would double or lose a road that runs along it. So the first window's copy decides for
both: where that copy is before the seam it is kept, and elsewhere the second window's is. Then the
cut ends are joined. Windows join into rows, and rows into the map, in the same way.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby, product

import numpy as np
import shapely
from scipy.spatial import KDTree

from navgpt_lite.roads import topology
from navgpt_lite.roads.geometry import Box, Points, degrees, ends, length, to_pieces, to_segments
from navgpt_lite.roads.types import Lines, Point, Road, Roads, WindowGrid, lines_of

REACH_SHARE = 6 / 224  # of a tile's side: two windows' copies of a road lie no further apart
# The other distances are in shares of that.
PIECE = 1 / 6
SAME_NODE = 0.5
STUB = 2
BAND = 4  # a seam changes nothing further from it
SMOOTH = 0.1
OFF_GRID_PX = 1e-3  # or rounding would deal out a road exactly on the seam, piece by piece

PixelBox = tuple[int, int, int, int]


@dataclass(frozen=True)
class Window:
    box: PixelBox  # what the model sees, in scene pixels
    core: Box  # the ground that it answers for: up to the seams, midway through the overlaps

    @property
    def size(self) -> tuple[int, int]:
        return self.box[2] - self.box[0], self.box[3] - self.box[1]


def cover(
    area: shapely.Geometry, extent: PixelBox, origin: tuple[int, int], grid: WindowGrid
) -> list[Window]:
    """Return the windows that map `area`, row by row, each no larger than its share needs.

    They start on the grid, on which the scene's corner lies at `origin`, and end within `extent`.
    """
    (start, stop), stride, overlap = np.reshape(extent, (2, 2)), grid.stride_px, grid.overlap_px
    span = stride * grid.max_strides

    def snap(point: Points, step: int) -> Points:
        return (point + origin) // step * step - origin

    def seams(axis: int) -> list[float]:
        """Return the edges of the windows' cores. What fits in one window is not cut."""
        fits = stop[axis] - snap(start, stride)[axis] <= span + overlap
        inner = np.arange(snap(start, span)[axis] + span, stop[axis] - overlap, span) + overlap / 2
        return [extent[axis], *([] if fits else inner.tolist()), extent[axis + 2]]

    across, down, cells, windows = seams(0), seams(1), set[tuple[int, int]](), []
    for bounds in shapely.bounds(shapely.get_parts(area)):
        left, right = np.searchsorted(across[1:-1], bounds[::2])
        top, bottom = np.searchsorted(down[1:-1], bounds[1::2])
        cells.update(product(range(top, bottom + 1), range(left, right + 1)))
    for row, column in sorted(cells):
        core = across[column], down[row], across[column + 1], down[row + 1]
        if (share := shapely.clip_by_rect(area, *core)).area:
            # The window sees its share, and half an overlap on each side of it.
            low, high = np.reshape(share.bounds, (2, 2))
            first = snap(np.maximum(start, low - overlap / 2), stride)
            strides = np.ceil((np.minimum(stop, high + overlap / 2) - first - overlap) / stride)
            last = np.minimum(stop, first + strides.clip(1) * stride + overlap)
            windows.append(Window(tuple(np.append(first, last).astype(int).tolist()), core))
    return windows


def stitch(drawn: Iterable[tuple[Box, Roads]], tile_px: int) -> Iterator[Roads]:
    """Join the roads of windows, given row by row with their cores. Yield those that are whole."""
    snap_px = REACH_SHARE * tile_px
    rows = (
        (row_core, list(chain(*_in_line(((c[::2], roads) for c, roads in row), 0, snap_px))))
        for row_core, row in groupby(drawn, lambda window: window[0][1::2])
    )
    return _in_line(rows, 1, snap_px)


def _in_line(
    strips: Iterable[tuple[tuple[float, ...], Roads]], axis: int, snap_px: float
) -> Iterator[Roads]:
    """Join strips that follow each other along an axis, holding only the roads at the next seam."""
    held: Roads = []
    for number, ((start, stop), roads) in enumerate(strips):
        if number:
            roads = _join(held, roads, axis, start + OFF_GRID_PX, snap_px)
        held, whole = [], list[Road]()
        for road in roads:
            (held if road.line[:, axis].max() > stop - BAND * snap_px else whole).append(road)
        yield whole
    yield held


def _join(before: Roads, after: Roads, axis: int, seam: float, snap_px: float) -> Roads:
    low, high = seam - BAND * snap_px, seam + BAND * snap_px
    beyond = [road for road in after if road.line[:, axis].min() > high]
    before = [road for road in before if road.line[:, axis].min() <= high]
    after = [r for r in after if r.line[:, axis].min() <= high and r.line[:, axis].max() >= low]

    pieces, owners = to_pieces(lines_of(after), PIECE * snap_px)
    places = pieces[:, :, axis].mean(axis=1)
    near = np.flatnonzero(abs(places - seam) < snap_px)
    copied, copies = topology.find_copies(pieces[near], to_segments(lines_of(before))[0], snap_px)
    places[near[copied]] = copies[:, axis]
    after, after_cuts = topology.keep_pieces(after, pieces, owners, places >= seam)
    pieces, owners = to_pieces(lines_of(before), PIECE * snap_px)
    places = pieces[:, :, axis].mean(axis=1)
    before, before_cuts = topology.keep_pieces(before, pieces, owners, places < seam)
    return _mend(before, after, before_cuts, after_cuts, snap_px) + beyond


def _mend(
    before: Roads, after: Roads, before_cuts: list[Point], after_cuts: list[Point], snap_px: float
) -> Roads:
    """Join cut ends to each other or, where only one window drew a road, to the nearest road."""
    lines = lines_of(before + after)
    degree = degrees(lines)
    moves = topology.meeting_points(_same_nodes(lines, before_cuts, after_cuts, snap_px), degree)
    tips = {cut for cut in before_cuts + after_cuts if degree[cut] == 1 and cut not in moves}
    loose = (road for road in before + after if not tips.isdisjoint(ends(road.line)))
    stubs = [road for road in loose if length(road.line) < STUB * snap_px]
    stub_ends = degrees(lines_of(stubs))
    before, after = ([road for road in side if road not in stubs] for side in (before, after))

    done, limits = {*moves, *stub_ends}, (snap_px, SAME_NODE * snap_px)
    lone_before, lone_after = ([c for c in x if c not in done] for x in (before_cuts, after_cuts))
    after, onto_after = topology.insert_junctions(after, lone_before, *limits)
    before, onto_before = topology.insert_junctions(before, lone_after, *limits)
    for cut, node in (onto_after | onto_before).items():
        if cut not in moves:
            moves[cut] = moves.setdefault(node, node)
    roads = topology.move_nodes(before + after, moves, STUB * snap_px)
    joints = [moves.get(node, node) for node in (*before_cuts, *after_cuts, *stub_ends)]
    return topology.merge_at(roads, joints, SMOOTH * snap_px)


def _same_nodes(
    lines: Lines, before: list[Point], after: list[Point], snap_px: float
) -> list[tuple[Point, Point]]:
    """Return the pairs of cut ends, and of nodes right beside them, that are to become one."""
    cuts = before + after
    pairs = [(cuts[a], cuts[b]) for a, b in _tree(cuts).query_pairs(SAME_NODE * snap_px)]
    for own, others in (before, after), (after, before):
        nearest = zip(own, *_tree(others).query(_tree(own).data), strict=True)
        pairs += [(cut, others[other]) for cut, gap_px, other in nearest if gap_px < snap_px]
    met = set(chain(*pairs))
    short = (ends(line) for line in lines if length(line) < SAME_NODE * snap_px)
    return pairs + [pair for pair in short if not met.isdisjoint(pair)]


def _tree(points: list[Point]) -> KDTree:
    return KDTree(np.reshape(points, (-1, 2)))
