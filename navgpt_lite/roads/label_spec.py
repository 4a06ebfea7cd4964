"""What a dataset's labels say besides where the roads are. Its adapters inherit it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from navgpt_lite.roads.road import Value


@dataclass(frozen=True)
class LabelSpec:
    attributes: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)  # each one's values
    overpasses: bool = False  # lines that cross without a shared vertex do not meet
    complete: bool = False  # the user has said that no road is missing from them
