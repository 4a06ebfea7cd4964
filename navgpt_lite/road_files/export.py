"""Writing mapped roads: GeoJSON, GeoPackage, GraphML, SpaceNet's CSV and pictures."""

import csv
import hashlib
import io
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import networkx as nx
import numpy as np
import pyogrio
import shapely
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.geo.pairing import SPACENET_CHIP
from navgpt_lite.geo.projection import ground_length_m
from navgpt_lite.geo.scene import Scene
from navgpt_lite.roads.geometry import degrees, ends, length, to_shapely
from navgpt_lite.roads.road import Lines

ROAD_SUFFIXES = (".geojson", ".json", ".gpkg", ".graphml", ".csv")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
LAYER = "roads"
GENERATOR = "navgpt_lite predict"  # in each file that has room for a signature
UNSEALED, SEAL = f"{GENERATOR} {0:016}", re.compile(GENERATOR.encode() + b" [0-9a-f]{16}")
PIXEL_DECIMALS = 2
DEGREE_DECIMALS = 8  # about a millimetre


@dataclass(frozen=True)
class RoadLayer:
    """One image's roads, as files hold them."""

    name: str
    pixels: Lines  # in the image file's own pixels
    lonlat: Lines | None  # None: the image is not georeferenced
    lengths: list[float]  # in metres, or else in pixels
    confidence: list[float]

    @classmethod
    def of(cls, scene: Scene, roads: Lines, confidence: Sequence[float]) -> Self:
        """Convert `roads` from the scene's pixels."""
        pixels = [road.round(PIXEL_DECIMALS) for road in scene.to_source(roads)]
        lonlat = [r.round(DEGREE_DECIMALS) for r in scene.to_lonlat(roads)] if scene.crs else None
        lengths = list(map(ground_length_m, lonlat) if lonlat else map(length, pixels))
        return cls(
            Path(scene.name).stem,
            pixels,
            lonlat,
            np.round(lengths, 2).tolist(),
            np.round(confidence, 3).tolist(),
        )

    @property
    def coordinates(self) -> Lines:
        return self.pixels if self.lonlat is None else self.lonlat

    @property
    def fields(self) -> dict[str, list[float]]:
        unit = "px" if self.lonlat is None else "m"
        return {f"length_{unit}": self.lengths, "confidence": self.confidence}


def as_geojson(layer: RoadLayer) -> dict[str, Any]:
    fields = layer.fields
    features = [
        {
            "type": "Feature",
            "properties": {name: values[number] for name, values in fields.items()},
            "geometry": {"type": "LineString", "coordinates": road.tolist()},
        }
        for number, road in enumerate(layer.coordinates)
    ]
    return {"type": "FeatureCollection", "generator": GENERATOR, "features": features}


def as_graph(layer: RoadLayer) -> nx.MultiDiGraph:
    """Return the network with osmnx's attributes: `x` and `y`, `length` and a WKT `geometry`."""
    graph = nx.MultiDiGraph(simplified=True)
    if layer.lonlat is not None:
        graph.graph["crs"] = "epsg:4326"
    nodes = {}
    for number, ((x, y), degree) in enumerate(degrees(layer.coordinates).items()):
        nodes[x, y] = number
        graph.add_node(number, x=x, y=y, street_count=degree)
    for number, road in enumerate(layer.coordinates):
        for way in (road, road[::-1]):
            graph.add_edge(
                *(nodes[end] for end in ends(way)),
                osmid=number,
                length=layer.lengths[number],
                confidence=layer.confidence[number],
                geometry=shapely.LineString(way).wkt,
                oneway=False,
                reversed=way is not road,
            )
    return graph


def check_target(path: Path, inputs: object = None) -> None:
    """Refuse a name that picks no format, and any file but one of ours that nobody has edited."""
    suffixes = ROAD_SUFFIXES + PICTURE_SUFFIXES
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{path} names no format. End it with one of {', '.join(suffixes)}.")
    if path.exists() and not (path.is_file() and is_ours(path)):
        raise UserError(
            f"{path} exists, and navgpt-lite did not write it, or it has been edited since. "
            "Choose another name, or remove it."
        )


def is_ours(path: Path) -> bool:
    """Tell whether a file is empty, an overlay, or roads as an earlier run left them."""
    content = path.read_bytes()
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return not content or GENERATOR.encode() in content
    return not content or (SEAL.search(content) is not None and _sealed(content) == content)


def _sealed(content: bytes) -> bytes:
    """Put the file's own digest in its signature, so that any edit shows."""
    digest = hashlib.sha256(SEAL.sub(b"", content)).hexdigest()[:16]
    return SEAL.sub(f"{GENERATOR} {digest}".encode(), content)


def write_roads(layers: Sequence[RoadLayer], path: Path) -> None:
    """Write the format that the suffix names. Only CSV holds more than one layer."""
    check_target(path)
    with replacing(path) as draft:
        match path.suffix.lower(), layers:
            case ".csv", _:
                _write_csv(layers, draft)
            case ".gpkg", [layer]:
                _write_geopackage(layer, draft)
            case ".graphml", [layer]:
                _write_graphml(layer, draft)
            case ".geojson" | ".json", [layer]:
                signed = as_geojson(layer) | {"generator": UNSEALED}
                draft.write_text(json.dumps(signed) + "\n", encoding="utf-8")
        draft.write_bytes(_sealed(draft.read_bytes()))


def write_picture(picture: Image.Image, path: Path) -> None:
    check_target(path)
    signature = PngInfo()
    signature.add_text("Software", GENERATOR)
    with replacing(path) as draft:
        picture.save(draft, pnginfo=signature, comment=GENERATOR, compress_level=1, quality=90)


def _write_csv(layers: Sequence[RoadLayer], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["ImageId", "WKT_Pix"])
        for layer in layers:
            chip = SPACENET_CHIP.search(layer.name)
            image_id = "_".join(chip.groups()) if chip else layer.name
            lines = [line.wkt for line in to_shapely(layer.pixels)] or ["LINESTRING EMPTY"]
            table.writerows([image_id, line] for line in lines)


def _write_graphml(layer: RoadLayer, path: Path) -> None:
    graph = as_graph(layer)
    graph.graph["created_with"] = UNSEALED
    # osmnx cannot load a file with typed attributes: it expects text, and converts that itself.
    for *_, values in [(graph.graph,), *graph.nodes(data=True), *graph.edges(data=True)]:
        values.update({name: str(value) for name, value in values.items()})
    nx.write_graphml(graph, path)


def _write_geopackage(layer: RoadLayer, path: Path) -> None:
    file = io.BytesIO()  # given a path, pyogrio would take what is before a ! for an archive
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")  # pixels have none
        pyogrio.raw.write(
            file,
            shapely.to_wkb(to_shapely(layer.coordinates)),
            [np.array(values, float) for values in layer.fields.values()],
            list(layer.fields),
            layer=LAYER,
            driver="GPKG",
            geometry_type="LineString",
            crs=None if layer.lonlat is None else "EPSG:4326",
            layer_metadata={"generator": UNSEALED},
        )
    path.write_bytes(file.getvalue())
