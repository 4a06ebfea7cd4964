"""A road that remembers which OpenStreetMap way it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from navgpt_lite.roads.road import Road


@dataclass(frozen=True, eq=False, kw_only=True)
class OsmRoad(Road):
    """A way, or one stretch of a way whose file lacks some of its nodes."""

    file: Path
    way_id: int
    version: int
    tags: Mapping[str, str]
    node_ids: tuple[int, ...]  # of the whole way
    first: int  # the place in `node_ids` of the first vertex, as the line was read
