"""The attribute columns of road files, as classes that a model can learn."""

from collections.abc import Sequence
from dataclasses import replace

from navgpt_lite.dataset.tile_dataset import attribute_values
from navgpt_lite.errors import UserError
from navgpt_lite.geo.pairing import listed
from navgpt_lite.road_files.road_file import RoadFile
from navgpt_lite.roads.road import Road, Roads, Value

MAX_VALUES = 32
FEW_VALUES = 12  # with more, a column that differs on most roads names them and has no classes


def with_one_type(files: list[RoadFile]) -> list[RoadFile]:
    """Make a column text wherever the files disagree on its type, so that 1 and "1" are one."""
    types = {
        (k, type(v)) for one in files for road in one.roads for k, v in road.attributes.items()
    }
    names = [name for name, _ in types]
    if not (mixed := {name for name in names if names.count(name) > 1}):
        return files

    def as_text(road: Road) -> Road:
        texts = {k: str(v).removesuffix(".0") for k, v in road.attributes.items() if k in mixed}
        return replace(road, attributes={**road.attributes, **texts})

    return [replace(file, roads=list(map(as_text, file.roads))) for file in files]


def classes_of(
    roads: Roads, asked: Sequence[str], files: list[RoadFile]
) -> dict[str, tuple[Value, ...]]:
    """Return each attribute's values, having checked the columns that were `asked` for."""
    classes, where = attribute_values(roads), listed(file.path for file in files)
    for name in asked:
        values = classes.get(name, ())
        if not values:
            raise UserError(
                f"no road of {where} on the imagery has a value for {name!r}, so there is "
                "nothing to learn. Leave it out of --attributes."
            )
        having = sum(name in road.attributes for road in roads)
        if len(values) > min(MAX_VALUES, max(FEW_VALUES, having / 2)):
            raise UserError(
                f"{name!r} has {len(values):,} distinct values on {having:,} roads of {where} "
                f"({listed(map(str, values))}), too many to be classes. Choose a column of up to "
                f"{MAX_VALUES} categories that roads share, or group its values first."
            )
    return classes
