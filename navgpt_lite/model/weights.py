"""Frozen weights, loaded strictly: transformers would fill a missing tensor at random."""

import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, PreTrainedConfig
from transformers.utils import logging

from navgpt_lite.errors import UserError
from navgpt_lite.model.hub import Repo

NAMES_SHOWN = 3


def read_config(repo: Repo) -> PreTrainedConfig:
    """Return a repo's configuration. A model that needs its own code is refused."""
    kind = repo.json("config.json").get("model_type")
    try:
        return AutoConfig.from_pretrained(repo.folder, trust_remote_code=False)
    except ValueError as error:
        raise UserError(
            f"{repo.name} is of type {kind!r}, which transformers cannot build without code from "
            "the repo, and such code is never run. Choose another model."
        ) from error


def load_pretrained(
    model_class: Any, repo: Repo, spare: Callable[[str], bool], **options: Any
) -> Any:
    """Return a frozen model. Tensors in the files go unused only where `spare` says so."""
    repo.weights()
    logging.disable_progress_bar()
    with reading(repo.name):
        model, report = model_class.from_pretrained(
            repo.folder,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are named below
            trust_remote_code=False,
            **options,
        )
    check_tensors(
        repo.name,
        missing=report["missing_keys"],
        unexpected=[key for key in report["unexpected_keys"] if not spare(key)],
        misshapen=[key for key, *_ in report["mismatched_keys"]],
    )
    return model.requires_grad_(False).eval()


def check_fit(name: str, found: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> None:
    check_tensors(
        name,
        missing=wanted.keys() - found.keys(),
        unexpected=found.keys() - wanted.keys(),
        misshapen=[key for key in wanted if key in found and found[key].shape != wanted[key].shape],
    )


def check_tensors(name: str, **faults: Collection[str]) -> None:
    for fault, keys in faults.items():
        if keys:
            shown = ", ".join(sorted(keys)[:NAMES_SHOWN])
            more = f" and {len(keys) - NAMES_SHOWN} more" if len(keys) > NAMES_SHOWN else ""
            raise UserError(
                f"{name} does not fit its configuration; {fault} tensors: {shown}{more}. "
                "Check that it is the model you meant, and copy or download it again."
            )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Name the file or repo whose weights cannot be read."""
    try:
        yield
    except (SafetensorError, pickle.UnpicklingError, EOFError) as error:
        raise UserError(
            f"{name} is damaged, or holds more than plain tensors. Copy or download it again."
        ) from error
