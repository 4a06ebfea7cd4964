"""The roads of one image: the result of mapping, ready to save, show or route on."""

import io
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
from PIL import Image

from navgpt_lite.errors import UserError
from navgpt_lite.geo.scene import Scene
from navgpt_lite.road_files import export
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.overlay import overlay
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.road import Lines, lines_of

LARGEST_OVERLAY_PX = 4096
OVERLAY_BLOCK_PX = 1024
PRESENCE_ONLY = "this model was trained only to say whether there is a road"
NOTHING_DRAWN = f"{PRESENCE_ONLY}. Use one trained with model.task=coords."


@dataclass(frozen=True, eq=False)
class RoadMap:
    """Roads run from junction to junction, and those that meet share that point exactly."""

    scene: Scene
    prediction: Prediction  # in scene pixels, at the model's resolution

    @property
    def scene_roads(self) -> Lines:
        return lines_of(self.prediction.roads)

    @property
    def confidence(self) -> list[float]:
        return [road.confidence for road in self.prediction.roads]

    @property
    def caption(self) -> str | None:
        """The paper's caption, or None for the roads of an image that is larger than a tile."""
        is_tile = max(self.scene.width, self.scene.height) <= self.scene.tile.size_px
        return write_caption(self.prediction) if is_tile or self.prediction.unlocated else None

    @cached_property
    def layer(self) -> export.RoadLayer:
        return export.RoadLayer.of(self.scene, self.scene_roads, self.confidence)

    @property
    def roads(self) -> Lines:
        """The roads in the pixels of the image as it was given."""
        return self.layer.pixels

    @property
    def lengths(self) -> list[float]:
        """In metres if the image is georeferenced, and otherwise in pixels."""
        return self.layer.lengths

    def geojson(self) -> dict[str, Any]:
        """Return a FeatureCollection in longitude and latitude, or else in pixels."""
        return export.as_geojson(self.layer)

    def graph(self) -> nx.MultiDiGraph:
        """Return each road as an edge in both directions; route with `weight="length"`."""
        return export.as_graph(self.layer)

    def overlay(self) -> Image.Image:
        """Return the roads drawn over the scene, shrunk by a whole factor if it is very large."""
        width, height = self.scene.width, self.scene.height
        factor = ceil(max(width, height) / LARGEST_OVERLAY_PX)
        block = ceil(OVERLAY_BLOCK_PX / factor) * factor
        backdrop = Image.new("RGB", (ceil(width / factor), ceil(height / factor)))
        for y, x in product(range(0, height, block), range(0, width, block)):
            pixels, _ = self.scene.read(x, y, min(block, width - x), min(block, height - y))
            backdrop.paste(Image.fromarray(pixels).reduce(factor), (x // factor, y // factor))
        return overlay(np.asarray(backdrop), [road / factor for road in self.scene_roads])

    def save(self, path: str | Path) -> None:
        """Write the roads or their overlay; the suffix of `path` picks the format."""
        path = Path(path).expanduser()
        if self.prediction.unlocated:
            raise UserError(NOTHING_DRAWN)
        if path.suffix.lower() in export.PICTURE_SUFFIXES:
            export.write_picture(self.overlay(), path)
        else:
            export.write_roads([self.layer], path)

    def summary(self) -> str:
        count, total = len(self.lengths), sum(self.lengths)
        extent = f"{total / 1000:,.2f} km" if self.scene.crs else f"{total:,.0f} px"
        return f"{count:,} road{'' if count == 1 else 's'}, {extent}"

    def __repr__(self) -> str:
        return f"<RoadMap of {self.scene.name}: {self.summary()}>"

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.overlay().save(picture, "PNG")
        return picture.getvalue()
