"""Several georeferenced images as one scene."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from shapely.affinity import translate

from navgpt_lite.geo.layout import not_georeferenced, outside_aoi
from navgpt_lite.geo.projection import LONLAT
from navgpt_lite.geo.scene import Scene
from navgpt_lite.geo.sources.source import Source

NEAR_DEGREES = 0.01


def open_mosaics(scenes: Sequence[Scene], aoi: shapely.Geometry | None = None) -> list[Scene]:
    """Return one mosaic for each group of neighbouring scenes that touches `aoi`.

    Groups that lie apart share no road, and no one grid would be true to scale for all of them.
    """
    for scene in scenes:
        if not scene.crs:
            raise not_georeferenced(scene.source, "it has no place in a mosaic")
    outlines = [scene.outline(LONLAT) for scene in scenes]
    across_180 = [translate(outline, 360) for outline in outlines]
    pairs = shapely.STRtree(outlines).query([*outlines, *across_180], "dwithin", NEAR_DEGREES)
    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs % len(scenes))), (len(scenes),) * 2)
    numbers = connected_components(links, directed=False)[1]
    groups: dict[int, list[Source]] = defaultdict(list)
    for number, scene in zip(numbers, scenes, strict=True):
        groups[number] += scene.sources
    if aoi is not None:
        numbers = np.unique(numbers[shapely.area(shapely.intersection(outlines, aoi)) > 0])
    if not len(numbers):
        name = scenes[0].name if len(scenes) == 1 else "the imagery"
        raise outside_aoi(name, shapely.union_all(outlines))
    return [Scene(groups[number], scenes[0].tile, aoi) for number in np.unique(numbers)]
