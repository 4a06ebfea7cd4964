"""Road masks: which of a scene's pixels are road, and which are labelled at all."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from PIL.Image import Resampling

from navgpt_lite.errors import UserError
from navgpt_lite.geo.grid import Grid
from navgpt_lite.geo.nodata import Mask
from navgpt_lite.geo.patch import Box, Patch, corners, moved, overlap, resample, squares
from navgpt_lite.geo.scene import Scene
from navgpt_lite.geo.sources.finding import open_source
from navgpt_lite.geo.sources.mask_classes import find_roads, parse_values
from navgpt_lite.geo.sources.source import Source
from navgpt_lite.geo.sources.tile_folder import TileFolder
from navgpt_lite.roads.tile import TileSpec

MAX_ROAD_SHARE = 0.6
MAX_SHIFT_PX = 0.5
SEARCH_PX = 1024


class RoadMask:
    """A mask file or a z/x/y folder of them. `road_values` says which of its classes are roads."""

    def __init__(self, path: Path, road_values: Sequence[str | int] | str | int = ()) -> None:
        self.source = open_source(path, TileSpec())
        self.colours = parse_values(road_values, self.source)

    def check_fits(self, scene: Scene) -> None:
        mask, image = self.source, scene.source
        if self._lies_by_itself(scene):
            if scene.outline(mask.grid.crs).intersects(
                mask.grid.shape_to_map(mask.outline, mask.grid.crs)
            ):
                return
        elif mask.size != image.size:
            raise UserError(
                f"the mask {mask.name} is {mask.size[0]} x {mask.size[1]} px, but its image "
                f"{image.name} is {image.size[0]} x {image.size[1]}. Export both on one grid."
            )
        elif not (mask.declares_crs and image.declares_crs):
            return
        else:
            own = corners((0, 0, *mask.size))
            if (
                abs(image.grid.from_grid(own, replace(mask.grid, crs=image.grid.crs)) - own).max()
                <= MAX_SHIFT_PX
            ):
                return
        raise UserError(
            f"the mask {mask.name} covers {_extent(mask)}, but its image {image.name} covers "
            f"{_extent(image)}. Export both on one grid."
        )

    def read(self, scene: Scene, box: Box) -> tuple[Mask, Mask]:
        """Return which scene pixels of `box` are road, however thin, and which are labelled."""
        grid = (self.source if self._lies_by_itself(scene) else scene.source).grid
        patch = resample(self._read, grid, scene.grid, moved(box, *scene.origin), Resampling.BOX)
        road = patch.values[..., 0] > 0
        if not len(self.colours) and road.mean() > MAX_ROAD_SHARE:
            raise UserError(
                f"{self.source.name} marks {road.mean():.0%} of the ground as road, so it looks "
                "inverted. Save roads bright on black, or name their value, as `--road-values 0`."
            )
        return road, patch.present

    def _lies_by_itself(self, scene: Scene) -> bool:
        """Say whether the mask is placed by its own georeferencing, and not pixel for pixel."""
        is_tiled = any(isinstance(one, TileFolder) for one in (self.source, scene.source))
        return is_tiled and bool(self.source.grid.crs and scene.crs)

    def _read(self, box: Box) -> Patch:
        whole = Patch.empty(box, 1)
        if part := overlap(box, (0, 0, *self.source.size)):
            patch = self.source.read(part)
            labelled = patch.present
            if not labelled.all():  # many masks declare their background, 0, as no-data
                is_background = ~patch.values.any(axis=2)
                labelled = patch.covered & (labelled | is_background)
                if (labelled != patch.covered).any() and self._has_no_background:
                    labelled = patch.covered
            road = find_roads(patch, self.colours, self.source)
            whole.paste(box, Patch(road[..., None] * np.uint8(255), labelled, patch.covered), part)
        return whole

    @cached_property
    def _has_no_background(self) -> bool:
        """Say whether all that is not drawn is no-data, as when lines are burnt into nothing."""
        whole, drawn = (0, 0, *self.source.size), 0
        for square in squares(whole, SEARCH_PX):
            if self.source.outline.intersects(shapely.box(*square)):
                patch = self.source.read(overlap(square, whole) or whole)
                if not patch.values[patch.present].any(axis=1).all():
                    return False
                drawn += patch.present.sum()
        return 0 < drawn < (1 - MAX_ROAD_SHARE) * self.source.outline.area


def _extent(source: Source) -> str:
    left, bottom, right, top = Grid().shape_from_grid(source.outline, Grid(source.transform)).bounds
    return f"x {left:.9g} to {right:.9g}, y {bottom:.9g} to {top:.9g}"
