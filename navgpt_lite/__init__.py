"""Fine-tune a multimodal LLM to read aerial tiles and answer with their roads.

These names are what the commands themselves call. Each is imported on first use, so importing the
package loads neither torch nor GDAL.
"""

import importlib
from typing import TYPE_CHECKING

from navgpt_lite.errors import UserError

if TYPE_CHECKING:
    from navgpt_lite.adapters.adapter import load_model as load_model
    from navgpt_lite.conversation.conversation import Conversation as Conversation
    from navgpt_lite.dataset.builder import build_dataset as build_dataset
    from navgpt_lite.evaluation.evaluation import evaluate_model as evaluate_model
    from navgpt_lite.mapping.region import map_roads as map_roads
    from navgpt_lite.mapping.road_map import RoadMap as RoadMap
    from navgpt_lite.training.run import train_model as train_model

_MODULES = {
    "Conversation": "conversation.conversation",
    "RoadMap": "mapping.road_map",
    "build_dataset": "dataset.builder",
    "evaluate_model": "evaluation.evaluation",
    "load_model": "adapters.adapter",
    "map_roads": "mapping.region",
    "train_model": "training.run",
}
__all__ = ["UserError", *_MODULES]
__dir__ = __all__.copy  # so that a notebook completes the names

if not TYPE_CHECKING:  # hidden from type checkers, so that they still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
