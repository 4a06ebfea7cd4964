"""A model's answer about an image."""

from dataclasses import dataclass

from navgpt_lite.roads.road import Roads


@dataclass(frozen=True, eq=False)
class Prediction:
    roads: Roads  # in the image's pixels
    unlocated: bool = False  # there is a road, and the model does not say where
    complete: bool = True  # False: the token budget ran out before the model had finished
    seen: Roads | None = None  # the known lines; their confidence is how clearly each one shows
