"""A made-up town of 600 m, a map that lacks five of its roads, and a model that sees them all.

Chat opens on its middle tile, from 150 to 450.
"""

import json
from types import MappingProxyType, SimpleNamespace

import numpy as np
import rasterio
from geodata import write_raster
from rasterio import warp

from navgpt_lite import Conversation
from navgpt_lite.roads.types import LabelSpec, Prediction, Road, TileSpec, WindowGrid

UTM, WEST, NORTH = "EPSG:32631", 500_000, 5_412_000
COLUMNS = "name", "highway", "surface", "maxspeed", "lanes", "oneway", "bridge"
OAK = [(400, y) for y in (0, 200, 300, 350, 500, 600)]
KNOWN = [
    ([(x, 300) for x in (0, 200, 400, 600)], "Main Street", "primary", "asphalt", "50", "2"),
    ([(200, y) for y in (100, 200, 300, 500)], "Elm Street", "residential", "asphalt", "30"),
    (OAK, "Oak Avenue", "secondary", "asphalt", "40", "4"),
    ([(200, 200), (400, 200)], "Mill Lane", "residential", "gravel", None, "1", "yes"),
    ([(200, 500), (400, 500)], "River Road", "tertiary", "asphalt", None, None, None, "yes"),
    ([(400, 350), (435, 350)], "Church Road", "service"),  # it is no longer there
]
MISSING = [
    ([(200, 400), (300, 400)], 0.9, "residential", "asphalt"),
    ([(300, 400), (400, 400)], 0.85, "residential", "asphalt"),
    ([(300, 300), (300, 400)], 0.6, "residential", "gravel"),
    ([(300, 200), (300, 255)], 0.4, "track", "gravel"),
    ([(450, 100), (570, 100)], 0.3, "track", "gravel"),
]


class Surveyor:
    """Draws the town in one window."""

    tile, windows = TileSpec(300, 1.0), WindowGrid(200, 100, 8)
    recipe, manifest = SimpleNamespace(head="digits", task="coords"), MappingProxyType({})
    source = "surveyor"
    labels = LabelSpec(
        {"highway": ("residential", "track"), "surface": ("asphalt", "gravel")}, True
    )

    def draw(self, images, prompts):
        roads = [
            Road(np.array(line, float), confidence, {"highway": kind, "surface": surface})
            for line, confidence, kind, surface in MISSING
        ]
        (prompt,) = prompts
        if prompt.start:  # whatever the window, a road runs north and south of the pen
            return [Prediction([Road(np.add(prompt.start, [(0, -30), (0, 30)]), 0.7)])]
        seen = [Road(line, float(abs(line[:, 1] - 350).max() > 1)) for line in prompt.known]
        return [Prediction(roads, seen=seen)]


def lonlat(x, y):
    return np.ravel(warp.transform(UTM, 4326, [WEST + x], [NORTH - y])).tolist()


def open_town(folder, **options):
    pixels = np.random.default_rng(0).integers(40, 200, (600, 600, 3), np.uint8)
    write_raster(folder / "town.tif", pixels, rasterio.Affine(1, 0, WEST, 0, -1, NORTH), UTM)
    features = [
        {
            "type": "Feature",
            "properties": dict(zip(COLUMNS, values, strict=False)),
            "geometry": {"type": "LineString", "coordinates": [lonlat(*point) for point in line]},
        }
        for line, *values in KNOWN
    ]
    known = folder / "map.geojson"
    known.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return Conversation(Surveyor(), folder / "town.tif", known=known, **options)
