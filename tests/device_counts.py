"""Counts, on a CPU, the operations that code would launch on a card and the times it would wait.

Tensors are followed as if they were on a card: those of the given modules, those made with a
`device`, and whatever is computed from either.
"""

import traceback
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DOWNLOADS = {"cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "bincount", "equal"}


@dataclass
class Counts:
    waits: list = field(default_factory=list)  # each as "name at file:line"
    operations: Counter = field(default_factory=Counter)  # by aten name; views launch nothing
    casts_of_weights: int = 0


@contextmanager
def counting(*on_card):
    """Yield the `Counts` of a block. `on_card` are modules and tensors."""
    for one in on_card:
        for tensor in [one] if isinstance(one, Tensor) else [*one.parameters(), *one.buffers()]:
            tensor.on_card = True
    counts = Counts()
    with _Waits(counts.waits), _Operations(counts):
        yield counts


def _is_on_card(value):
    return getattr(value, "on_card", False)


def _is_slow_index(index):
    """A mask must be counted, and indices on the host must be copied."""
    if isinstance(index, Tensor):
        return index.dtype == torch.bool or not _is_on_card(index)
    return isinstance(index, list | np.ndarray)


class _Waits(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        first, values = args[0] if args else None, tree_leaves((args, kwargs))
        places = [v for v in values if isinstance(v, torch.device | str) and str(v) == "cpu"]
        leaves = name == "cpu" or (name == "to" and "cpu" in args[1:2])
        on_card = bool(places) or any(map(_is_on_card, values))

        if name in ("to", "tensor", "as_tensor") and not _is_on_card(first):
            waits = on_card and not leaves and not kwargs.get("non_blocking")
        elif name in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            waits = _is_on_card(first) and any(map(_is_slow_index, indices))
        else:
            unsized = name == "repeat_interleave" and isinstance(
                args[min(1, len(args) - 1)], Tensor
            )
            unsized = (unsized and "output_size" not in kwargs) or (name, len(args)) == ("where", 1)
            waits = on_card and (
                leaves or unsized or name in DOWNLOADS | SIZED_BY_VALUES | {"new_tensor"}
            )
        if waits:
            caller = next(f for f in traceback.extract_stack()[-2::-1] if "torch" not in f.filename)
            self.waits.append(f"{name} at {Path(caller.filename).name}:{caller.lineno}")

        result = function(*args, **kwargs)
        if result is first and name in ("to", "cpu") and _is_on_card(first) == leaves:
            result = first.view_as(first)  # a real move gives another tensor
        if on_card and not leaves:
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    tensor.on_card = True
        return result


class _Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if not function.is_view:
            self.counts.operations[name] += 1
        if name in ("to", "_to_copy") and isinstance(args[0], torch.nn.Parameter):
            self.counts.casts_of_weights += 1
        return function(*args, **(kwargs or {}))
