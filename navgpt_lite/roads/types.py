"""The records that every part shares: roads, labels, prompts and predictions.

Pixel coordinates are continuous, x right and y down from the image's top-left corner.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from navgpt_lite.errors import UserError

if TYPE_CHECKING:
    from navgpt_lite.recipe import ModelRecipe

Pixels = NDArray[np.uint8]  # (height, width, 3), RGB
Point = tuple[float, float]
Line = NDArray[np.float64]  # (vertices, 2), at least two vertices
Lines = list[Line]
Value = str | int | float | bool

DEFAULT_RESOLUTION_M = 1.0
MIN_TILE_PX, MAX_TILE_PX = 16, 4096
BATCH_TILES, BATCH_PIXELS = 256, 2**26


def check_resolution(resolution_m: float | None) -> None:
    if resolution_m is not None and not 0 < resolution_m < np.inf:
        raise UserError(f"--resolution is metres above 0, not {resolution_m}.")


@dataclass(frozen=True)
class TileSpec:
    """How imagery becomes a square RGB tile. A dataset records it and its adapters inherit it."""

    size_px: int = 224
    resolution_m: float | None = None  # None: the imagery had no georeferencing
    bands: tuple[int, ...] | None = None  # from 1; None: as each file declares
    value_range: tuple[float, float] | None = None  # black and white of 16-bit or float imagery

    def __post_init__(self) -> None:
        for name in ("bands", "value_range"):  # JSON hands tuples back as lists
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(getattr(self, name)))
        # Checked here, so that a flag, a dataset and a stranger's adapter all meet the same limits.
        if self.size_px not in range(MIN_TILE_PX, MAX_TILE_PX + 1):
            raise UserError(
                f"a tile's side is from {MIN_TILE_PX} to {MAX_TILE_PX} px, not {self.size_px!r}. "
                "Build with another --tile-size."
            )
        check_resolution(self.resolution_m)
        if self.bands is not None and not (len(self.bands) in (1, 3) and min(self.bands) >= 1):
            raise UserError(
                f"--bands is three band numbers from 1, or one for grey, not {self.bands}."
            )

    def check_size(self, data: "TileSpec", name: object) -> None:
        """Refuse the dataset `name` if its tiles are not of the size of this model's."""
        if self.size_px != data.size_px:
            raise UserError(
                f"{name} has tiles of {data.size_px} px, but the model draws tiles of "
                f"{self.size_px}. Build the dataset again with --tile-size {self.size_px}."
            )

    def scale_ratio(self, data: "TileSpec") -> float:
        """Return how many times coarser the coarser of the two is; 1 if either has no scale."""
        scales = sorted(filter(None, (self.resolution_m, data.resolution_m))) or [1]
        return round(scales[-1] / scales[0], 2)

    @property
    def batch_tiles(self) -> int:
        """How many to draw together. Many, as a batch takes as many steps as its longest answer."""
        return min(BATCH_TILES, BATCH_PIXELS // self.size_px**2)


@dataclass(frozen=True)
class WindowGrid:
    """A window starts on a multiple of the stride, and is some strides and one overlap a side.

    Midway through their overlap, neighbouring windows draw nearly the same roads.
    """

    stride_px: int
    overlap_px: int
    max_strides: int = 1  # 1 only for a model that draws single tiles, as loose lines


@dataclass(frozen=True, eq=False)
class Road:
    line: Line
    confidence: float = 1.0  # from 0 to 1
    attributes: Mapping[str, Value] = field(default_factory=dict)  # an unknown one is absent
    attribute_confidence: Mapping[str, float] = field(default_factory=dict)  # of predicted ones

    def along(self, line: Line) -> Self:
        """Return the same road on another line: a part of its own, or its own moved."""
        return replace(self, line=line)


Roads = list[Road]


def lines_of(roads: Iterable[Road]) -> Lines:
    return [road.line for road in roads]


@dataclass(frozen=True, eq=False)
class Sample:
    roads: Roads  # in the image's pixels
    unlocated: bool = False  # there is a road, and the label or the model does not say where

    @property
    def has_road(self) -> bool:
        return self.unlocated or bool(self.roads)


@dataclass(frozen=True, eq=False)
class Prediction(Sample):
    complete: bool = True  # False: the token budget ran out before the model had finished
    seen: Roads | None = None  # the known lines; their confidence is how clearly each one shows


@dataclass(frozen=True, eq=False)
class Prompt:
    known: Lines = field(default_factory=list)  # roads that are on the map already
    start: Point | None = None  # draw only the road through this point
    valid_mask: NDArray[np.bool_] | None = None  # the pixels to draw on; None: all


@dataclass(frozen=True)
class LabelSpec:
    attributes: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)  # each one's values
    overpasses: bool = False  # lines that cross without a shared vertex do not meet
    complete: bool = False  # the user has said that no road is missing from them


class Predictor(Protocol):
    """A model in this process, or workers that each hold one."""

    tile: TileSpec
    labels: LabelSpec
    recipe: "ModelRecipe"
    manifest: dict[str, Any]
    source: str | None  # the MODEL that it was loaded from, if any

    @property
    def fingerprint(self) -> str:
        """Changes whenever the answers could."""

    @property
    def windows(self) -> WindowGrid: ...

    def draw(
        self, images: Iterable[Pixels], prompts: Iterable[Prompt] | None = None
    ) -> list[Prediction]:
        """Answer tiles or windows. A model that takes no prompts draws every road."""
