"""Running `predict` with a painted drawer, on painted GeoTIFFs."""

import json
from pathlib import Path

import numpy as np
import rasterio
from affine import Affine
from pyproj import Transformer

from navgpt_lite.cli import main

UTM, WEST, NORTH = "EPSG:32631", 499_900, 5_000_100  # on the zone's central meridian
TO_LONLAT = Transformer.from_crs(UTM, 4326, always_xy=True)


def predictor(monkeypatch, capsys, load):
    """Return a function that runs the command, and gives its status, output and errors."""
    monkeypatch.setattr("navgpt_lite.mapping.workers.load_in_worker", load)
    return lambda *argv: (main(["predict", "model", *argv]), *capsys.readouterr())


def write_geotiff(path, pixels, left=0, top=0, times=1):
    """Write pixels of 1 m, each as `times` by `times` finer ones."""
    pixels = pixels.repeat(times, axis=0).repeat(times, axis=1)
    height, width, _ = pixels.shape
    place = Affine(1 / times, 0, WEST + left, 0, -1 / times, NORTH - top)
    with rasterio.open(path, "w", "GTiff", width, height, 3, UTM, place, "uint8") as file:
        file.write(pixels.transpose(2, 0, 1))


def in_lonlat(line):
    return np.column_stack(TO_LONLAT.transform(WEST + line[:, 0], NORTH - line[:, 1]))


def features(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))["features"]


def lines_in(path):
    return [np.array(feature["geometry"]["coordinates"], float) for feature in features(path)]


def ground_lines_in(path):
    """Return a GeoJSON's lines in the metres that were painted."""
    lines = [TO_LONLAT.transform(*line.T, direction="INVERSE") for line in lines_in(path)]
    return [np.column_stack([x - WEST, NORTH - y]) for x, y in lines]


def write_features(path, lines, properties=None):
    found = [
        {
            "type": "Feature",
            "properties": properties[number] if properties else {},
            "geometry": {"type": "LineString", "coordinates": line.tolist()},
        }
        for number, line in enumerate(lines)
    ]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": found}))
