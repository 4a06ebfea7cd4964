"""Scoring road files: bringing each into flat metres, and pairing them by name or by place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import shapely
from rasterio.crs import CRS
from shapely import Geometry

from navgpt_lite.errors import UserError
from navgpt_lite.imagery.crs import LONLAT, reproject
from navgpt_lite.imagery.masks import RoadMask
from navgpt_lite.imagery.pairing import listed, pair_by_name, separate
from navgpt_lite.imagery.raster import RASTER_SUFFIXES
from navgpt_lite.imagery.scene import open_scene
from navgpt_lite.metrics import TOLERANCE_M, Tally, pool, tally_roads
from navgpt_lite.roads.geometry import from_shapely, to_shapely, transformed
from navgpt_lite.roads.skeleton import mask_to_roads
from navgpt_lite.roads.types import Lines, TileSpec, check_resolution
from navgpt_lite.terminal import log, track
from navgpt_lite.vectors import formats
from navgpt_lite.vectors.layers import node, steps_like_degrees
from navgpt_lite.vectors.tables import read_pixel_csv

MAX_APART_M, MAX_NETWORK_KM = 10_000, 10_000
MAX_MASK_PIXELS = 100_000_000
MARGIN_M = 1.0  # around an area, so that a road which ends on its edge is not cut


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the roads of a file or of a traced mask."""

    path: Path
    lines: Lines
    crs: CRS | None = None  # in true metres around the roads; None: pixels or other flat units
    outline: Geometry | None = None  # of their imagery, if that is known

    @cached_property
    def tree(self) -> shapely.STRtree:
        return shapely.STRtree(to_shapely(self.lines))

    @cached_property
    def shape(self) -> Geometry:
        return shapely.GeometryCollection(list(self.tree.geometries))

    @cached_property
    def area(self) -> Geometry:
        """The outline of the imagery, or else the extent of the roads."""
        if self.outline:
            return self.outline.buffer(MARGIN_M)
        beside = self.shape.buffer(TOLERANCE_M, cap_style="flat")
        return (self.shape.minimum_rotated_rectangle | beside).buffer(MARGIN_M)

    def to_crs(self, crs: CRS | None) -> "Side":
        if not (crs and self.crs):
            return self
        move = partial(reproject, source=self.crs, target=crs)
        outline = shapely.transform(self.outline, move)
        return Side(self.path, transformed(self.lines, move), crs, outline)

    def within(self, other: "Side") -> "Side":
        """Return the part of these roads that lies in the area of `other`."""
        area = other.to_crs(self.crs).area
        near = self.tree.geometries[np.sort(self.tree.query(area, "intersects"))]
        crossing = ~shapely.covers(area, near)
        near[crossing] = shapely.intersection(near[crossing], area)
        return replace(self, lines=[line for line in from_shapely(near) if len(line) > 1])


Readers = dict[Path, Callable[[], Side]]  # by the name of each network's file


def compare_files(
    truth: str | Path,
    proposal: str | Path,
    resolution_m: float = 1.0,
    layers: Sequence[str] = (),
    road_values: Sequence[str] = (),
) -> tuple[Tally, dict[str, Tally]]:
    """Compare road files, masks, SpaceNet tables or folders of them: in all, and image by image.

    `resolution_m` is the size of a unit where there is no georeferencing. `layers` are read from
    whichever files have them.
    """
    check_resolution(resolution_m)
    truth, proposal = Path(truth).expanduser(), Path(proposal).expanduser()
    truths, proposals = (
        _find(path, resolution_m, layers, road_values) for path in (truth, proposal)
    )
    _check_options([*truths, *proposals], layers, road_values)
    if pairs := _pair(truth, list(truths), proposal, list(proposals)):
        rows = {
            true.stem: _by_name(truths[true](), proposals[drawn]())
            for true, drawn in track(pairs.items(), "Scoring")
        }
        total = pool(rows.values())
    elif proposals and list(truths) == [truth] and (whole := truths[truth]()).crs:
        total, rows = _by_place(whole, proposals, _tally)
    elif truths and list(proposals) == [proposal] and (whole := proposals[proposal]()).crs:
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


def _find(path: Path, unit_m: float, layers: Sequence[str], road_values: Sequence[str]) -> Readers:
    files = formats.find_road_files(path, formats.ROAD_SUFFIXES + RASTER_SUFFIXES)
    # Pictures beside road files are overlays, and beside files named as masks they are imagery.
    if not (vectors := [file for file in files if file.suffix.lower() not in RASTER_SUFFIXES]):
        masks = separate(files, files)[1] or files
        return {mask: partial(_trace, mask, unit_m, road_values) for mask in masks}
    readers: Readers = {}
    for file in vectors:
        if file.suffix.lower() == ".csv":
            for name, lines in read_pixel_csv(file).items():
                readers[file / f"{name}.csv"] = partial(_in_metres, file, lines, unit_m)
        else:
            readers[file] = partial(_read, file, unit_m, layers)
    return readers


def _check_options(files: list[Path], layers: Sequence[str], road_values: Sequence[str]) -> None:
    """Refuse a layer that no file has, and warn of an option that no file can use."""
    vectors = [file for file in files if file.suffix.lower() not in (".csv", *RASTER_SUFFIXES)]
    if layers and not formats.open_layers(vectors, layers, None, needs_text=False):
        log.warning("--layer has no effect on masks or SpaceNet's CSV.")
    if road_values and not any(file.suffix.lower() in RASTER_SUFFIXES for file in files):
        log.warning("--road-values has no effect, as neither side is a mask.")


def _read(path: Path, unit_m: float, layers: Sequence[str]) -> Side:
    own = [one.name for one in formats.layers_in(path) if one.name in layers] if layers else None
    file = formats.read_roads(path, own, proposals=True)
    if file.maybe_pixels and file.roads and not steps_like_degrees(file.lines):
        return _in_metres(path, file.lines, unit_m)
    if not file.crs and file.roads and np.abs(file.coverage.bounds).max() <= 180:
        raise UserError(
            f"{path} declares no CRS, and its numbers look like degrees. "
            "Give it a CRS; a Shapefile keeps it in the .prj beside it."
        )
    side = _in_metres(path, file.lines, unit_m, file.crs, file.mapped_area)
    # A merged or edited file has roads beyond the area that was mapped, and stands for more.
    stands_for_more = side.outline and not shapely.covers(side.area, side.tree.geometries).all()
    return replace(side, outline=None) if stands_for_more else side


def _trace(path: Path, unit_m: float, road_values: Sequence[str]) -> Side:
    with open_scene(path, TileSpec()) as scene:
        if scene.width * scene.height > MAX_MASK_PIXELS:
            raise UserError(
                f"{path} is {scene.width:,} x {scene.height:,} px, and a mask may have "
                f"{MAX_MASK_PIXELS:,} pixels. Cut it into a folder of smaller ones."
            )
        road, _ = RoadMask(path, road_values).read(scene, (0, 0, scene.width, scene.height))
    lines = mask_to_roads(road)
    if not scene.crs:
        return _in_metres(path, lines, unit_m)
    return _in_metres(path, transformed(lines, scene.to_map), unit_m, LONLAT, scene.outline(LONLAT))


def _in_metres(
    path: Path, lines: Lines, unit_m: float, crs: CRS | None = None, outline: Geometry | None = None
) -> Side:
    """Scale flat roads, or project others around their middle. `outline` is in degrees."""
    if not (crs and (lines or outline)):
        return Side(path, [line * unit_m for line in lines])
    side = replace(Side(path, lines, crs).to_crs(LONLAT), outline=outline)
    points = np.concatenate([shapely.get_coordinates(side.outline), *side.lines])
    if not (abs(points[:, 1]) <= 90).all():
        raise UserError(
            f"{path} lies nowhere on Earth. Check its CRS, and that x or longitude is first."
        )
    lon, lat = points[np.hypot(*(points - np.median(points, axis=0)).T).argmin()]
    return side.to_crs(CRS.from_dict(proj="aeqd", lon_0=lon, lat_0=lat, datum="WGS84"))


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


def _by_name(truth: Side, proposal: Side) -> Tally:
    """Compare two files, each within the other's imagery where that is known."""

    def counting(side: Side, other: Side) -> Side:
        if not other.outline or shapely.covers(other.area, side.tree.geometries).all():
            return side
        log.info(f"Only the part of {side.path} in the area of {other.path} counts.")
        return side.within(other)

    _check_comparable(truth, proposal := proposal.to_crs(truth.crs))
    return _tally(counting(truth, proposal), counting(proposal, truth))


def _by_place(
    whole: Side, folder: Readers, tally: Callable[[Side, Side], Tally]
) -> tuple[Tally, dict[str, Tally]]:
    """Compare each file of a folder with the part of one map that lies in its area."""
    rows, sides = {}, []
    for path, read in track(folder.items(), "Scoring"):
        sides.append(side := read())
        _check_comparable(whole, side.to_crs(whole.crs))
        name = path.name if path.stem in rows else path.stem  # as for a.geojson and a.gpkg
        rows[name] = tally(whole.within(side).to_crs(side.crs), side)
    if all(side.outline for side in sides):
        return pool(rows.values()), rows
    # Roads do not show where their image ends, so all of the map counts, against all of theirs.
    lines = [line for side in sides for line in side.to_crs(LONLAT).lines]
    together = Side(path.parent, node(lines, in_degrees=True)[0], LONLAT)
    return tally(whole, together.to_crs(whole.crs)), rows


def _tally(truth: Side, proposal: Side) -> Tally:
    for side in truth, proposal:
        if (km := side.shape.length / 1000) > MAX_NETWORK_KM:
            raise UserError(
                f"{side.path} has {km:,.0f} km of road, over the {MAX_NETWORK_KM:,} km that can "
                "be scored at once. Clip it, or cut it into a folder of smaller files."
            )
    return tally_roads(truth.lines, proposal.lines)


def _check_comparable(one: Side, other: Side) -> None:
    placed, flat = (one, other) if one.crs else (other, one)
    if placed.crs and flat.lines and not flat.crs:
        raise UserError(
            f"{placed.path} is georeferenced, but {flat.path} is in pixels or has no CRS. "
            "Give both in map coordinates, or both in the same pixels."
        )
    if (apart_m := one.shape.envelope.distance(other.shape.envelope)) > MAX_APART_M:
        raise UserError(
            f"{one.path} and {other.path} lie {apart_m / 1000:,.0f} km apart. Check that "
            "they show the same place, each in the right CRS and with x or longitude first."
        )
