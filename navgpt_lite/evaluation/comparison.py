"""Scoring road files: pairing them by name or by place, and bringing each pair into flat metres."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np
import shapely
from rasterio.crs import CRS

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, OUTLINE_POINTS, reproject
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import listed, pair_by_name, separate
from navgpt_lite.imagery.raster import RASTER_SUFFIXES
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.metrics import TOLERANCE_M, Tally, pool, tally_roads
from navgpt_lite.roads.geometry import Points, from_shapely, to_shapely, transformed
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.types import Lines, Road, TileSpec
from navgpt_lite.terminal import log, track
from navgpt_lite.vectors.formats import ROAD_SUFFIXES, Layers, find_road_files, read_roads
from navgpt_lite.vectors.layers import RoadFile, node, steps_like_degrees
from navgpt_lite.vectors.tables import read_pixel_csv

Readers = dict[Path, Callable[[], "Side"]]  # by the name of each network's file

MAX_APART_M = 10_000
MAX_MASK_PIXELS = 100_000_000
MARGIN_M = 1.0  # around an area, so that a road which ends on its edge is not cut


@dataclass(frozen=True)
class Side:
    """One side of a comparison: a road file or a traced mask."""

    file: RoadFile  # with no CRS, in pixels or other flat coordinates
    outline: shapely.Geometry | None = None  # of the imagery, in longitude and latitude, if known

    @classmethod
    def of_lines(cls, path: Path, lines: Lines, crs: CRS | None = None) -> Self:
        return cls(RoadFile(path, [Road(line) for line in lines], crs, shapely.Polygon(), False))

    @classmethod
    def read(cls, path: Path, layer: Layers) -> Self:
        try:
            file = read_roads(path, proposals=True)
        except UserError:
            if layer is None:
                raise
            file = read_roads(path, layer, proposals=True)
        if file.maybe_pixels and file.roads:
            if not steps_like_degrees(file.lines):
                return cls(replace(file, crs=None))
            if not file.crs and np.abs(file.coverage.bounds).max() <= 180:
                raise UserError(
                    f"{path} declares no CRS, and its numbers look like degrees. "
                    "Give it a CRS; a Shapefile keeps it in the .prj beside it."
                )
        side = cls(file, file.mapped_area)
        # A merged or edited file has roads beyond the area that was mapped, and stands for more.
        return side if side.outline and file.crs and side.is_within(side) else cls(file)

    @classmethod
    def trace(cls, path: Path, road_values: Sequence[str]) -> Self:
        with open_scene(path, TileSpec()) as scene:
            if scene.width * scene.height > MAX_MASK_PIXELS:
                raise UserError(
                    f"{path} is {scene.width:,} x {scene.height:,} px, and a mask may have "
                    f"{MAX_MASK_PIXELS:,} pixels. Cut it into a folder of smaller ones."
                )
            road, _ = RoadMask(path, road_values).read(scene, (0, 0, scene.width, scene.height))
            lines = mask_to_roads(road)
            if scene.crs:
                lines = transformed(lines, lambda points: scene.to_map(points, scene.crs))
            return cls(
                cls.of_lines(path, lines, scene.crs).file, scene.crs and scene.outline(LONLAT)
            )

    @property
    def is_placed(self) -> bool:
        return self.outline is not None or bool(self.file.crs and self.file.roads)

    @cached_property
    def local_crs(self) -> CRS:
        """A projection in true metres around these roads, whatever their own CRS's unit."""
        if self.outline is not None:
            lon, lat = shapely.get_coordinates(self.outline)[0]
        else:
            points = np.concatenate(self.file.lines)
            middle = points[[np.hypot(*(points - np.median(points, axis=0)).T).argmin()]]
            lon, lat = self._projected(middle, LONLAT)[0]
        return CRS.from_dict(proj="aeqd", lon_0=lon, lat_0=lat, datum="WGS84")

    def lines_in(self, crs: CRS | None, resolution_m: float = 1) -> Lines:
        """Return the roads in `crs`, or in metres if they are in flat coordinates."""
        if not (crs and self.file.crs):
            return [line * resolution_m for line in self.file.lines]
        return transformed(self.file.lines, lambda points: self._projected(points, crs))

    def within(self, other: "Side") -> "Side":
        """Return the part of these roads that lies in the area of `other`."""
        area = self._area_of(other)
        near = self._tree.geometries[np.sort(self._tree.query(area, "intersects"))]
        crossing = ~shapely.covers(area, near)
        near[crossing] = shapely.intersection(near[crossing], area)
        lines = [line for line in from_shapely(near) if len(line) > 1]
        return self.of_lines(self.file.path, lines, self.file.crs)

    def is_within(self, other: "Side") -> bool:
        return bool(shapely.covers(self._area_of(other), self._tree.geometries).all())

    @cached_property
    def _tree(self) -> shapely.STRtree:
        return shapely.STRtree(to_shapely(self.file.lines))

    def _area_of(self, other: "Side") -> shapely.Geometry:
        """Return, in this side's CRS, the other's imagery, or else the extent of its roads."""
        if not other.is_placed:
            return shapely.Polygon()
        if other.outline is not None:
            area = shapely.transform(
                other.outline, lambda xy: reproject(xy, LONLAT, other.local_crs)
            )
        else:
            lines = shapely.multilinestrings(to_shapely(other.lines_in(other.local_crs)))
            area = lines.minimum_rotated_rectangle | lines.buffer(TOLERANCE_M, cap_style="flat")
        area = area.buffer(MARGIN_M).segmentize(area.length / OUTLINE_POINTS)
        area = shapely.transform(
            area, lambda xy: self.file.unwrap(reproject(xy, other.local_crs, self.file.crs))
        )
        shapely.prepare(area)
        return area if area.is_valid else shapely.Polygon()  # beyond the reach of this CRS

    def _projected(self, points: Points, crs: CRS) -> Points:
        points = reproject(points, self.file.crs, crs)
        if not np.isfinite(points).all() or (crs == LONLAT and (abs(points[:, 1]) > 90).any()):
            raise UserError(
                f"{self.file.path} lies nowhere on Earth in its CRS, {self.file.crs}. "
                "Check the CRS, and that x or longitude comes first."
            )
        return points


def compare_files(
    truth: str | Path,
    proposal: str | Path,
    *,
    resolution_m: float = 1.0,
    layer: Layers = None,
    road_values: Sequence[str] = (),
) -> tuple[Tally, dict[str, Tally]]:
    """Compare road files, masks, SpaceNet tables or folders of them: in all, and image by image.

    `resolution_m` is the size of a unit where there is no georeferencing. `layer` is read from
    a file that has several layers of lines.
    """
    if not 0 < resolution_m < np.inf:
        raise UserError(f"a resolution of {resolution_m:g} m is impossible. Give metres per pixel.")
    truth, proposal = Path(truth).expanduser(), Path(proposal).expanduser()
    truths, proposals = (_networks(path, layer, road_values) for path in (truth, proposal))
    if pairs := _pair(truth, list(truths), proposal, list(proposals)):
        rows = {
            true.stem: _tally(*_in_common_area(truths[true](), proposals[drawn]()), resolution_m)
            for true, drawn in track(pairs.items(), "Scoring")
        }
        total = pool(rows.values())
    elif list(truths) == [truth] and (whole := truths[truth]()).is_placed:
        total, rows = _by_place(whole, proposals, _tally)
    elif list(proposals) == [proposal] and (whole := proposals[proposal]()).is_placed:
        total, rows = _by_place(whole, truths, lambda drawn, true: _tally(true, drawn))
    else:
        raise UserError(
            f"nothing in {truth} pairs by name with anything in {proposal}.\n"
            f"  truth: {listed(truths)}\n  proposal: {listed(proposals)}\n"
            "  Name them alike, as 12_mask.png and 12.geojson."
        )
    if not total.true_m:
        log.warning(f"{truth} has no roads, so every score is 0.")
    return total, rows


def _networks(path: Path, layer: Layers, road_values: Sequence[str]) -> Readers:
    files = find_road_files(path, ROAD_SUFFIXES + RASTER_SUFFIXES)
    # Pictures beside road files are overlays, and beside files named as masks they are imagery.
    vectors = [file for file in files if file.suffix.lower() not in RASTER_SUFFIXES]
    readers: Readers = {}
    for file in vectors or separate(files, files)[1] or files:
        if file.suffix.lower() == ".csv":
            for name, lines in read_pixel_csv(file).items():
                readers[file / f"{name}.csv"] = partial(Side.of_lines, file, lines)
        elif vectors:
            readers[file] = partial(Side.read, file, layer)
        else:
            readers[file] = partial(Side.trace, file, road_values)
    return readers


def _pair(truth: Path, true: list[Path], proposal: Path, proposed: list[Path]) -> dict[Path, Path]:
    if len(true) == len(proposed) == 1 and not (truth.is_dir() and proposal.is_dir()):
        return {true[0]: proposed[0]}
    pair_by_name(proposed, true)  # refuses two truths of one name
    if not (pairs := pair_by_name(true, proposed)):
        return {}
    # Leaving these out would flatter a proposal that skips hard scenes.
    missing = [path for path in true if path not in pairs]
    if missing and proposed != [proposal]:
        raise UserError(
            f"{proposal} has nothing for {listed(missing)} of {truth}. "
            "Map those images too, or give only the truth that should count."
        )
    if spare := sorted(set(proposed) - set(pairs.values())):
        log.warning(f"Left out {len(spare):,} with no truth: {listed(spare)}")
    return pairs


def _in_common_area(truth: Side, proposal: Side) -> tuple[Side, Side]:
    """Cut each side to the other's imagery, where that is known."""

    def cut(side: Side, other: Side) -> Side:
        if other.outline is None or not side.file.crs or side.is_within(other):
            return side
        if not (part := side.within(other)).file.roads and other.file.roads:
            _check_near(side, other)
        log.info(f"Only the part of {side.file.path} in the area of {other.file.path} counts.")
        return part

    return cut(truth, proposal), cut(proposal, truth)


def _by_place(
    whole: Side, folder: Readers, tally: Callable[[Side, Side], Tally]
) -> tuple[Tally, dict[str, Tally]]:
    """Compare each file of a folder with the part of one map that lies in its area."""
    rows, sides, touched = {}, [], False
    for path, read in track(folder.items(), "Scoring"):
        sides.append(side := read())
        _check_alike(whole, side)
        part = whole.within(side)
        rows[path.stem], touched = tally(part, side), touched or bool(part.file.roads)
    if not touched and (first := next((side for side in sides if side.file.roads), None)):
        _check_near(whole, first)
    if all(side.outline is not None for side in sides):
        return pool(rows.values()), rows
    # Roads do not show where their image ends, so all of the map counts, against all of theirs.
    lines = [line for side in sides for line in side.lines_in(LONLAT)]
    together = Side.of_lines(path.parent, node(lines, in_degrees=True)[0], LONLAT)
    return tally(whole, together), rows


def _tally(truth: Side, proposal: Side, resolution_m: float = 1) -> Tally:
    _check_alike(truth, proposal)
    _check_near(truth, proposal, resolution_m)
    crs = next((side.local_crs for side in (truth, proposal) if side.is_placed), None)
    true, drawn = truth.lines_in(crs, resolution_m), proposal.lines_in(crs, resolution_m)
    try:
        return tally_roads(true, drawn)
    except UserError as error:
        raise UserError(f"{truth.file.path} against {proposal.file.path}: {error}") from None


def _check_alike(one: Side, other: Side) -> None:
    if one.file.roads and other.file.roads and one.is_placed != other.is_placed:
        placed, flat = (one, other) if one.is_placed else (other, one)
        raise UserError(
            f"{placed.file.path} is georeferenced, but {flat.file.path} is in pixels or has no "
            "CRS. Give both in map coordinates, or both in the same pixels."
        )


def _check_near(one: Side, other: Side, resolution_m: float = 1) -> None:
    if not (one.file.roads and other.file.roads):
        return
    crs = one.local_crs if one.is_placed else None
    lines = (to_shapely(side.lines_in(crs, resolution_m)) for side in (one, other))
    apart_m = shapely.distance(*(shapely.box(*shapely.total_bounds(some)) for some in lines))
    if apart_m > MAX_APART_M:
        raise UserError(
            f"{one.file.path} and {other.file.path} lie {apart_m / 1000:,.0f} km apart. Check that "
            "they show the same place, each in the right CRS and with x or longitude first."
        )
