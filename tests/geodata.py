"""Small images and road files for the tests of `build`."""

import json
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine
from PIL import Image, ImageDraw

from navgpt_lite.dataset.storage import open_dataset
from navgpt_lite.imagery.crs import LONLAT, apply, reproject, unwrap
from navgpt_lite.imagery.raster import gdal_reading
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.conflation import KnownLines
from navgpt_lite.roads.types import lines_of
from navgpt_lite.vectors.export import SceneRoads
from navgpt_lite.vectors.formats import open_layers, read_layers, write_roads
from navgpt_lite.vectors.layers import Feature, FeatureRoad, VectorLayer

UTM = "EPSG:32633"
ORIGIN = Affine(1, 0, 500_000, 0, -1, 5_300_000)
SIDE_PX = 256
TILE_PX = 64
ROAD_LEVEL = 230
# A frame, so that the labels cover the scene, and a network with two junctions and a bend.
ROADS = [
    np.array(road, float)
    for road in (
        [(0, 9.3), (256, 1.3)],
        [(0, 254.3), (256, 249.3)],
        [(0, 40.3), (90.3, 50.3), (170.3, 45.3), (256, 100.3)],
        [(90.3, 50.3), (80.3, 150.3), (0, 170.3)],
        [(170.3, 45.3), (175.3, 110.3)],
    )
]


def draw_mask(roads=ROADS, side=SIDE_PX, width=5):
    mask = Image.new("L", (side, side))
    for road in roads:
        ImageDraw.Draw(mask).line(road.ravel().tolist(), 255, width, joint="curve")
    return np.array(mask)


def draw_scene(roads=ROADS, side=SIDE_PX):
    """Return dark noise with bright roads."""
    pixels = np.random.default_rng(0).integers(40, 100, (side, side, 3), np.uint8)
    pixels[draw_mask(roads, side) > 0] = ROAD_LEVEL
    return pixels


def write_raster(path, pixels, transform=ORIGIN, crs=UTM, driver="GTiff", **options):
    path.parent.mkdir(exist_ok=True, parents=True)
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = bands.shape
    profile = (driver, width, height, count, crs, transform, bands.dtype)
    with gdal_reading(path), rasterio.open(path, "w", *profile, **options) as file:
        file.write(bands)
    return path


def on_map(roads=ROADS, crs="EPSG:4326"):
    return [reproject(apply(ORIGIN, road), UTM, crs) for road in roads]


def write_geojson(path, roads=None, geometries=(), properties=()):
    path.parent.mkdir(exist_ok=True, parents=True)
    roads = on_map() if roads is None else roads
    lines = [{"type": "LineString", "coordinates": road.tolist()} for road in roads]
    features = [
        {"type": "Feature", "properties": own or {}, "geometry": geometry}
        for geometry, own in zip_longest((*lines, *geometries), properties)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}, indent=1))
    return path


def write_layer(path, roads, crs, **options):
    lines = shapely.to_wkb([shapely.LineString(road) for road in roads])
    numbers = [np.arange(len(roads))]
    pyogrio.raw.write(path, lines, numbers, ["n"], geometry_type="LineString", crs=crs, **options)
    return path


def write_osm(path, ways, bounds=""):
    nodes = sorted({tuple(point) for road, _ in ways for point in road.tolist()})
    xml = [f'<node id="{i + 1}" lon="{x:.7f}" lat="{y:.7f}"/>' for i, (x, y) in enumerate(nodes)]
    for number, (road, tags) in enumerate(ways, 1):
        xml += [f'<way id="{number}">']
        xml += [f'<nd ref="{nodes.index(tuple(point)) + 1}"/>' for point in road.tolist()]
        xml += [*(f'<tag k="{key}" v="{value}"/>' for key, value in tags.items()), "</way>"]
    path.write_text("\n".join(['<osm version="0.6">', bounds, *xml, "</osm>"]))
    return path


class Plane:
    """Stands for a scene whose pixels are millionths of a degree, or else have no CRS."""

    def __init__(self, lonlat=True, name="scene", size=(9, 9)):
        self.crs, self.name, self.source_size = LONLAT if lonlat else None, name, size

    def to_map(self, points, crs=LONLAT):
        if not (crs and self.crs):
            return points
        return unwrap(reproject((points / 1e6).round(12), LONLAT, crs), crs, 0)

    def outline(self, crs):
        return shapely.box(15, 47, 15.01, 47.01)

    def part(self, roads, known=None, unseen=()):
        """Return roads in degrees or pixels as a scene's, joined to the known ones."""
        scale = 1e6 if self.crs else 1
        if known and not isinstance(known[0], FeatureRoad):
            known = as_map(known, self.crs).roads
        placed = [
            replace(road, line=reproject(road.line, road.crs, self.crs) * scale, original=road)
            for road in known or []
        ]
        roads = [road.along(road.line * scale) for road in roads]
        junctions = KnownLines(placed, 8).junctions(roads)
        return SceneRoads(self, roads, known and placed, junctions, [placed[n] for n in unseen])


def as_map(roads, crs):
    """Return roads as if they had been read from a file."""
    held = [Feature(shapely.LineString(r.line), r.attributes, key) for key, r in enumerate(roads)]
    return read_layers([VectorLayer(Path("map"), crs=crs, held=held, is_noded=True)])


def read_known(*paths, near=None, layer=None, where=None):
    return read_layers(open_layers(paths, layer, where), near)


def save_roads(path, roads, lonlat=True, known=None, unseen=(), **options):
    write_roads(path, [Plane(lonlat).part(roads, known, unseen)], **options)
    return path


def captions_of(folder):
    """Return each tile's caption by its id, over all splits."""
    dataset = open_dataset(folder)
    splits = map(dataset.split, dataset.splits)
    return {
        name: text
        for s in splits
        for name, text in zip(s.ids, list(map(write_caption, s.samples)), strict=True)
    }


def share_on_roads(tiles):
    """Return the share of points along the tiles' labels that lie on a drawn road."""
    hits = []
    for index, roads in enumerate([lines_of(sample.roads) for sample in tiles.samples]):
        image = tiles.image(index)
        for road in roads:
            points = shapely.get_coordinates(shapely.LineString(road).segmentize(2)).astype(int)
            hits += (image[points[:, 1], points[:, 0], 0] > 150).tolist()
    return np.mean(hits)
