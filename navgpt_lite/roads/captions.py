"""The paper's captions, written and parsed. Coordinates are a tile's whole pixels, x then y.

Found a road
No roads found
Found 1 road. Image coordinates are as follows: [[(219, 114), (283, 271)]]
Found 2 roads. Image coordinates are as follows: [[(0, 775), (644, 28)], [(365, 0), (644, 28)]]
"""

import re

import numpy as np

from navgpt_lite.errors import UserError
from navgpt_lite.roads.types import Road, Sample

ROAD_FOUND = "Found a road"
NO_ROADS = "No roads found"

# Matched against text whose runs of white space are single spaces. Repeats are possessive and
# numbers are short, so parsing takes linear time.
_NUMBER = r"[0-9]{1,9}"
_POINT = rf" ?\( ?{_NUMBER} ?, ?{_NUMBER} ?\) ?"
_ROAD = rf" ?\[{_POINT}(?:,{_POINT})++\] ?"
_CAPTION = re.compile(
    rf"Found ({_NUMBER}) roads?\. Image coordinates are as follows: ?\[({_ROAD}(?:,{_ROAD})*+)\]"
)


def write_caption(answer: Sample) -> str:
    """Return the caption of the roads in their given order. See `geometry.canonical`."""
    if not answer.roads:
        return ROAD_FOUND if answer.unlocated else NO_ROADS
    whole = [np.rint(road.line).clip(min=0).astype(int).tolist() for road in answer.roads]
    listed = [[(x, y) for x, y in line] for line in whole]
    noun = "road" if len(listed) == 1 else "roads"
    return f"Found {len(listed)} {noun}. Image coordinates are as follows: {listed}"


def parse_caption(text: str) -> Sample:
    """Read a caption. White space, such as a line break before the coordinates, is free."""
    text = " ".join(text.split())
    if text in (ROAD_FOUND, NO_ROADS):
        return Sample([], unlocated=text == ROAD_FOUND)
    quoted = repr(text[:80] + "..." if text[80:] else text)
    if not (caption := _CAPTION.fullmatch(text)):
        raise UserError(
            f'the caption {quoted} should be "{ROAD_FOUND}", "{NO_ROADS}" or a list of roads, each '
            'of two or more points in whole pixels from 0: "Found 1 road. Image coordinates are as '
            'follows: [[(219, 114), (283, 271)]]".'
        )
    count, roads = int(caption[1]), caption[2].split("[")[1:]
    if count != len(roads):
        raise UserError(f"the caption {quoted} counts {count} but lists {len(roads)} roads.")
    return Sample([Road(np.array(re.findall(_NUMBER, one), float).reshape(-1, 2)) for one in roads])
