"""The one way into mapping: images and a known map, opened for a model.

`predict`, `map_roads`, `review` and `chat` all start from a `Region`.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self, TypedDict, Unpack, cast

import numpy as np
import shapely

import navgpt_lite
from navgpt_lite.errors import UserError, naming_keywords, printable
from navgpt_lite.imagery import scene as imagery
from navgpt_lite.imagery.crs import LONLAT, parse_crs
from navgpt_lite.imagery.pairing import Paths, is_service, listed, pair_by_name, pairing_key
from navgpt_lite.imagery.raster import UnknownBands
from navgpt_lite.imagery.scene import ImageSource, OutsideArea, Scene
from navgpt_lite.mapping.check import SceneLabels, find_offset, run_trial, sample_plots
from navgpt_lite.mapping.mapper import Mapper, pixel_metres
from navgpt_lite.mapping.road_map import MapCheck, RoadMap
from navgpt_lite.mapping.workers import Workers
from navgpt_lite.roads.types import Point, Predictor, Roads
from navgpt_lite.terminal import log
from navgpt_lite.vectors import formats
from navgpt_lite.vectors.formats import Area, Layers
from navgpt_lite.vectors.layers import FeatureRoad, RoadFile
from navgpt_lite.vectors.placement import RoadIndex, buffered_bounds
from navgpt_lite.vectors.tables import read_tables, rows_as_layer

MARGIN_M = 50  # a road this far beyond a scene may show in it, if it is wide or the map is offset
MIN_OFFSET_M = 5  # a smaller one does no harm, so new roads stay where the imagery has them
WARNED_ENLARGEMENT = 3  # imagery this many times as coarse as the model's gets a warning


class MapKeywords(TypedDict, total=False):
    """The flags of `predict` that say what to map, as the Python API takes them."""

    known: Paths | None
    layer: Layers
    where: str | None
    aoi: Area | None
    resolution: float | None
    crs: str | None
    adapt: bool  # False is --no-adapt
    min_confidence: float
    bands: Sequence[int] | None


@dataclass(frozen=True)
class MapOptions:
    """`MapKeywords`, checked before any model is loaded."""

    known: list[Path]
    layer: Layers = None
    where: str | None = None
    aoi: shapely.Geometry | None = None
    resolution: float | None = None
    crs: str | None = None
    adapt: bool = True
    min_confidence: float = 0
    bands: Sequence[int] | None = None

    @classmethod
    def of(cls, **given: Unpack[MapKeywords]) -> Self:
        if not 0 <= (threshold := given.get("min_confidence", 0)) <= 1:
            raise UserError(f"--min-confidence is a chance from 0 to 1, not {threshold}.")
        known, aoi = formats.find_road_files(given.pop("known", None) or []), given.pop("aoi", None)
        if not known and (given.get("layer") or given.get("where")):
            raise UserError("--layer and --where choose known roads. Name those with --known.")
        area = None
        if aoi is not None and str(aoi):  # it may be an array, as geopandas gives its bounds
            area = formats.read_area(aoi, crs=given.get("crs"))
        return cls(known, aoi=area, **given)  # type: ignore[arg-type, misc]


@naming_keywords(*MapKeywords.__annotations__)
def map_roads(
    model: Predictor | str | Path, image: ImageSource, **options: Unpack[MapKeywords]
) -> RoadMap:
    """Map the roads of an image or, given `known` road files, those that they lack."""
    checked = MapOptions.of(**options)
    model = navgpt_lite.load_model(model) if isinstance(model, str | Path) else model
    region = Region(model, [[image]], checked)
    check = region.check()
    (mapper,) = region.mappers
    with mapper.scene:
        return replace(mapper.roads(), files=region.known_files, check=check)


class Region:
    """A mapper for each scene. All are opened at once, so that mistakes show before any drawing.

    A group of several images becomes a mosaic for each set of them that lie together. The known
    map is read only near the scenes. With `faults`, an image that cannot be mapped is left out and
    the reason is added, where it would otherwise be raised.
    """

    def __init__(
        self,
        model: Predictor,
        groups: Sequence[Sequence[ImageSource]],
        options: MapOptions,
        faults: list[str] | None = None,
    ) -> None:
        self.model, self.options, self.faults = model, options, faults
        self._outside: list[OutsideArea] = []
        grouped = list(map(self._scenes, groups))
        if self._outside and not (any(grouped) or faults):
            raise self._outside[0]
        if self._outside:
            log.info(f"Left out {len(self._outside):,} image(s) outside --aoi.")

        scenes = list(chain(*grouped))
        self.known_map = KnownMap(options, scenes) if options.known and scenes else None
        self.groups: list[list[Mapper]] = [[] for _ in groups]
        for mappers, own in zip(self.groups, grouped, strict=True):
            with self.noting_faults():
                mappers += [self._mapper(scene) for scene in own]
        if self.known_map and self.mappers:
            self.known_map.check_used()
        self.known_files = self.known_map.files if self.known_map else []  # to be merged with

    @property
    def mappers(self) -> list[Mapper]:
        return [mapper for group in self.groups for mapper in group]

    def check(self, output: Path | None = None) -> MapCheck | None:
        """Test the model on the known map, allow for the map's offset, and adapt if need be.

        The mappers then draw with the result. A new adapter is saved beside `output`.
        """
        given, notes = self.model, []
        if not (self.known_map and self.mappers) or given.recipe.task == "presence":
            return None
        plots, shift_m = sample_plots(self._labels()), (0.0, 0.0)
        offset = find_offset(plots)
        offset_m = round(math.hypot(*offset), 1) if offset else None
        if offset and math.hypot(*offset) >= MIN_OFFSET_M:
            shift_m = offset
            self.remap(given, shift_m)
            plots = sample_plots(self._labels())
            notes.append(f"The map lies {offset_m:.0f} m off the imagery, and new roads follow it.")
        trial = run_trial(given, plots)
        trained_on = given.manifest.get("training", {}).get("provenance", [])
        if imagery.overlaps(trained_on, chain(*(plot.scene.provenance for plot in plots))):
            notes.append("The model was trained on this very ground, so the check flatters it.")
        if self.options.min_confidence:
            notes.append("The check counts roads of any confidence, not only those that are kept.")
        check = MapCheck(trial.seen, trial.recall, offset_m, None, shift_m, notes)
        return self._adapted(check, output) if trial.is_poor else check

    def _labels(self) -> list[SceneLabels]:
        known = ((one.scene, one.known_lines.lines) for one in self.mappers)
        return [SceneLabels(scene, lines, [], scene.footprint) for scene, lines in known]

    def remap(self, model: Predictor, shift_m: Point | None = None) -> None:
        """Draw with another model from now on, or for a map that lies `shift_m` off."""
        self.model = model
        for mappers in self.groups:
            for number, scene in enumerate([mapper.scene for mapper in mappers]):
                if shift_m:
                    scene = scene.shifted(tuple(np.divide(shift_m, pixel_metres(scene))))
                mappers[number] = self._mapper(scene)

    def _adapted(self, check: MapCheck, output: Path | None) -> MapCheck:
        given, notes = self.model, check.notes
        if check.seen is not None:
            notes.append(f"The given model sees {check.seen:.0%} of the known roads.")
        if check.recall is not None and check.offset_m is None:
            notes.append("Check that the map lies within 30 m of the imagery: no shift fits it.")
        can_adapt = given.recipe.head == "pointer"
        if not (can_adapt and given.source and self.options.adapt):
            advice = "Leave out --no-adapt" if can_adapt else "Use `train`"
            notes.append(printable(f"Expect it to miss many. {advice} to teach it this imagery."))
            return check
        from navgpt_lite.mapping.adaptation import adapt  # imports torch

        try:
            folder, recall = adapt(given, self._labels(), output)
        except UserError as reason:
            notes.append(f"It drew as it is, and may have missed many: {reason}")
            return check
        load = given.load if isinstance(given, Workers) else navgpt_lite.load_model
        self.remap(load(folder))
        notes.append(f"It was adapted to your map, and saved as the MODEL {folder}")
        return replace(check, recall=recall, adapted=folder)

    def _mapper(self, scene: Scene) -> Mapper:
        known = self.known_map.on(scene) if self.known_map else None
        others = self.known_map.other_ways(scene) if self.known_map else []
        return Mapper(self.model, scene, known, self.options.min_confidence, others)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self.faults is None:
                raise
            self.faults.append(str(error))

    def _scenes(self, images: Sequence[ImageSource]) -> list[Scene]:
        scenes, unread, options, tile = [], [], self.options, self.model.tile
        for image in images:
            # A mosaic is cut to the area as a whole, but a service has no bounds without one.
            is_cut = len(images) == 1 or (isinstance(image, str) and is_service(image))
            given = options.crs, options.resolution, options.aoi if is_cut else None, options.bands
            with self.noting_faults():
                try:
                    with imagery.open_scene(image, tile, *given) as scene:
                        scenes.append(scene)
                        _warn_of_mismatch(scene, isinstance(image, str | Path), bool(options.bands))
                except OutsideArea as error:
                    self._outside.append(error)
                except UnknownBands as error:
                    unread.append((image, error))
        for image, fault in unread:  # such as a delivery's multispectral file beside its RGB one
            with self.noting_faults():
                if not imagery.is_covered(image, scenes, options.crs):
                    raise fault
                log.info(f"{fault} It is left out, as other images show its area.")
        return imagery.open_mosaics(scenes, options.aoi) if images[1:] and scenes else scenes


def _warn_of_mismatch(scene: Scene, is_file: bool, has_bands: bool) -> None:
    learned_m = scene.tile.resolution_m
    if learned_m and (scene.source_m or 0) > WARNED_ENLARGEMENT * learned_m:
        log.warning(
            f"{scene.name} has pixels of {scene.source_m:.3g} m and the model learned "
            f"{learned_m:g} m, so expect it to miss roads. Use sharper imagery."
        )
    if scene.tile.bands and not (has_bands or scene.source.bands == scene.tile.bands):
        learned, read = (",".join(map(str, one.bands or ())) for one in (scene.tile, scene.source))
        log.info(f"Read bands {read} of {scene.name}, not the model's {learned}. See --bands.")
    if scene.crs and not learned_m:
        log.warning(
            f"The model does not know the scale that it was trained at, so {scene.name} is "
            f"read at its own {scene.pixel_m:.3g} m a pixel. If that differs, set "
            "tile.resolution_m in the model's navgpt_lite.json."
        )
    # A model that knows no scale reads a plain picture as it learned, and assumes nothing.
    if scene.assumed and is_file and (learned_m or scene.source_m):
        log.warning(scene.assumed)


class KnownMap:
    """Road files as one map, of which only what is near the scenes is read.

    Pixels fit any image, so one that is not georeferenced gets only the file named after it.
    """

    def __init__(self, options: MapOptions, scenes: Sequence[Scene]) -> None:
        self._paths = paths = options.known
        self._crs, self._near = parse_crs(options.crs), None
        if all(scene.crs for scene in scenes):
            self._near = buffered_bounds([scene.outline(LONLAT).bounds for scene in scenes])
        self._tables = {one: read_tables([one]) for one in paths if one.suffix.lower() == ".csv"}
        files = [path for path in paths if path not in self._tables]
        self._layers = formats.open_layers(files, options.layer, options.where)
        self._named = pair_by_name([Path(scene.name) for scene in scenes if not scene.crs], files)
        paired, self._is_alone = set(self._named.values()), len(scenes) == 1
        self._shared = [layer for layer in self._layers if layer.path not in paired]
        self._indexes: dict[str | None, tuple[RoadIndex, RoadIndex]] = {}
        self.files: list[RoadFile] = []  # what has been read so far
        self._unused = set(paths)
        self._missed: dict[Path, UserError] = {}  # the scenes that it does not reach

    def on(self, scene: Scene) -> Roads:
        """Return the roads on and around a scene, whole, in its pixels."""
        index = self._indexes_of(scene)[0]
        file, found = index.file, cast(dict[int, FeatureRoad], index.on(scene, MARGIN_M))
        # A scene with no road on it is still on the map, if roads lie all around.
        if found or not file.roads or index.coverage(scene):
            layers = {road.layer for road in found.values()} or file.layers
            self._unused -= {layer.path for layer in layers}
        elif scene.crs:
            self._missed[Path(scene.name)] = index.no_overlap(scene)
        else:
            raise index.no_overlap(scene)
        return [replace(road, original=file.roads[number]) for number, road in found.items()]

    def other_ways(self, scene: Scene) -> Roads:
        """Return the paths, railways and runways on a scene, which are not to be proposed."""
        return list(self._indexes_of(scene)[1].on(scene, MARGIN_M).values())

    def check_used(self) -> None:
        """Refuse a map that lies elsewhere, against which every road would pass for new."""
        if self._unused.issuperset(self._paths):
            raise next(iter(self._missed.values()))
        if self._missed:
            log.warning(f"The known map does not reach {listed(self._missed)}: all there is new.")
        if self._unused:
            log.warning(
                f"No road of {listed(sorted(self._unused))} is on the imagery. Check the CRS or, "
                "for an image in pixels, name the file after it."
            )

    def _indexes_of(self, scene: Scene) -> tuple[RoadIndex, RoadIndex]:
        """Return the roads and the other ways that may lie on a scene."""
        name, named = pairing_key(Path(scene.name).stem), self._named.get(Path(scene.name))
        if self._tables and len(scene.sources) > 1:
            raise UserError(
                f"{listed(self._tables)} has each image's roads in its own pixels, so it cannot be "
                "placed on a mosaic. Give --out a folder or a .csv."
            )
        own = [layer for layer in self._layers if layer.path == named] + [
            rows_as_layer(path, rows[name], scene)
            for path, rows in self._tables.items()
            if name in rows
        ]
        if not (own or (self._shared and (scene.crs or self._is_alone))):
            raise UserError(
                f"no known roads in {listed(self._paths)} are named after {scene.name}. Name them "
                "alike, as 12.jpg and 12.geojson. A file with no roads says that none is known."
            )
        if (key := scene.name if own else None) not in self._indexes:
            assumed = scene.crs and self._crs
            file = formats.read_layers(own or self._shared, self._near, assumed=assumed)
            if not file.roads and (where := file.layers[0].where):
                raise UserError(f"no road of {file.path} passes --where {where!r}. Check it.")
            self.files.append(file)
            self._indexes[key] = RoadIndex(file), RoadIndex(replace(file, roads=[*file.other_ways]))
        return self._indexes[key]
