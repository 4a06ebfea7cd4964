"""How a model wants imagery that is larger than a tile to be cut."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WindowGrid:
    """A window starts on a multiple of the stride, and is some strides and one overlap a side.

    Midway through their overlap, neighbouring windows draw nearly the same roads.
    """

    stride_px: int
    overlap_px: int
    most_strides: int = 1
