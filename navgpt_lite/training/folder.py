"""The output folder of a run: whose it is, and whether a command may carry on in it."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.recipe import KEYS, Recipe, flatten

FORMAT_VERSION = 2  # in 1, the pointer has other names for its weights
RECORD, LOCK, PARTIAL = "run.json", ".lock", ".partial-*"
# These do not change what is learned. The dataset is compared by content, so that it may move.
FREE_KEYS = ("output", "data.", "push.", "train.memory_gib", "train.save_every", "train.tracker")
# The inputs that hold each base's name, with its revision if it is from the Hub.
BASE_INPUTS = {"encoder": "the encoder's source", "lm": "the language model"}
ELSEWHERE = "Choose another folder with output=DIR"


def list_checkpoints(output: Path) -> list[Path]:
    """Return the run's checkpoints, oldest first."""
    return sorted((output / "checkpoints").glob(f"step-{'[0-9]' * 8}.safetensors"))


def check_folder(recipe: Recipe) -> None:
    """Refuse an output that is not empty, unless it holds an unfinished run of this recipe."""
    output, record = recipe.output, _read_record(recipe.output)
    if not record:
        others = [
            path for path in output.glob("*") if not (path.match(LOCK) or path.match(PARTIAL))
        ]
        if others or output.is_file():
            raise UserError(f"{output} holds files that are not a training run's. {ELSEWHERE}.")
        return
    before = {key: field.default for key, field in KEYS.items()} | record["recipe"]
    changes = "".join(
        f"\n  {key}: was {json.dumps(before[key])}, now {json.dumps(value)}"
        for key, value in flatten(recipe).items()
        if not key.startswith(FREE_KEYS) and before[key] != value
    )
    if record["finished"]:
        raise UserError(f"{output} holds a finished run. {ELSEWHERE}, or remove this one.{changes}")
    if changes and list_checkpoints(output):
        raise UserError(
            f"{output} holds an unfinished run of another recipe. "
            f"Restore these keys to resume it. {ELSEWHERE} to start again.{changes}"
        )


@contextmanager
def claim_folder(recipe: Recipe) -> Iterator[None]:
    """Hold the output against other processes, and mark the run finished if the block ends well."""
    check_folder(recipe)
    (output := recipe.output).mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output / LOCK, blocking=False):
            check_folder(recipe)  # the last holder may have finished just now
            for partial in [*output.glob(PARTIAL), *output.glob(f"checkpoints/{PARTIAL}")]:
                shutil.rmtree(partial)  # left by a process that was killed
            _update_record(output, recipe=flatten(recipe), finished=False)
            yield
            _update_record(output, finished=True)
    except Timeout:
        raise UserError(f"another process is training in {output}. {ELSEWHERE}, or wait.") from None


def pin_bases(recipe: Recipe) -> Recipe:
    """Return `recipe` with the revisions that its checkpoints were trained on, if it has any."""
    inputs = _resumed_inputs(recipe.output)
    names = {key: inputs.get(name, "") for key, name in BASE_INPUTS.items()}
    pinned = {key: name for key, name in names.items() if re.search(r"@[0-9a-f]{40}\b", name)}
    return recipe.model_copy(update={"model": recipe.model.model_copy(update=pinned)})


def check_inputs(output: Path, fingerprints: dict[str, str]) -> None:
    """Record what the run learns from, and refuse to resume if any of it has changed."""
    before = _resumed_inputs(output)
    if changed := [name for name in before if before[name] != fingerprints.get(name)]:
        raise UserError(
            f"{output} holds an unfinished run, and these have changed since: "
            f"{', '.join(changed)}. Restore them to resume it. {ELSEWHERE} to start again."
        )
    _update_record(output, inputs=fingerprints)


def _resumed_inputs(output: Path) -> dict[str, str]:
    return _read_record(output).get("inputs", {}) if list_checkpoints(output) else {}


def _read_record(output: Path) -> dict[str, Any]:
    if not (path := output / RECORD).is_file():
        return {}
    with suppress(ValueError, TypeError, KeyError):
        record = json.loads(path.read_bytes())
        if (version := record["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has the newer format version {version}. Upgrade navgpt_lite.")
        if {"recipe", "finished"} <= record.keys():
            return record
    raise UserError(f"{path} is damaged, or was not written by `train`. {ELSEWHERE}.")


def _update_record(output: Path, **fields: Any) -> None:
    record = _read_record(output) | {"format_version": FORMAT_VERSION} | fields
    with replacing(output / RECORD) as draft:
        draft.write_text(json.dumps(record, indent=2) + "\n")
