"""The typed recipe: the single source of every key, its default and its documentation.

Values from a file or a `key=value` override reach it as text, and it gives each its type. YAML's
own guesses would make `1e-4` a string and a folder named `007` a number.
"""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from more_itertools import duplicates_everseen, unique_everseen
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from navgpt_lite.errors import UserError

BASES = ("vlm", "encoder", "lm")  # the keys that name a base model
# A vision-language model has its own parts, so it takes none of these.
NOT_FOR_VLM = ["encoder", "lm", "encoder_layers", "encoder_lora_rank", "lm_layers", "head"]
NOT_FOR_VLM += ["train_qformer", "projection_from"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelRecipe(Section):
    vlm: str | None = None
    """A whole transformers image-text model, in place of both `encoder` and `lm`."""
    encoder: str = "Salesforce/blip2-itm-vit-g"
    """The image encoder: BLIP-2, a transformers ViT, a timm backbone or an open_clip tower."""
    encoder_layers: tuple[int, ...] | None = None
    """The ViT layers, from 1, whose patches are layer-normed and joined. Unset: the last."""
    encoder_lora_rank: int = Field(default=0, ge=0, le=1024)
    """The rank of LoRA on the encoder, which then runs at every step. 0: frozen, and cached."""
    tile_overlap: float = Field(default=0.5, ge=0, le=0.75)
    """How much the encoder's tiles overlap when the pointer maps. More is slower and steadier."""
    lm: str = "lmsys/vicuna-7b-v1.5"
    """The frozen causal language model: a Hub id or folder."""
    lm_layers: int | None = Field(default=None, ge=0)
    """Draw with only this many of the language model's first layers. Unset: all."""
    four_bit: bool = True
    """Hold the language model's weights in 4-bit NF4."""
    head: Literal["digits", "pointer"] = "digits"
    """`digits` writes the caption as text; `pointer` points at one cell for each vertex."""
    task: Literal["coords", "presence"] = "coords"
    """`presence` teaches the digits head only whether there is a road."""
    lora_rank: int = Field(default=0, ge=0, le=1024)
    """The rank of LoRA on the language model's linear layers, up to 1,024. 0: no LoRA."""
    train_qformer: bool = False
    """Train BLIP-2's Q-Former too. The ViT's output is then what is cached."""
    start_from: str | None = None
    """A trained model to go on from. Its base models and sizes replace the other keys here."""
    projection_from: str | None = None
    """Start the digits head's projection from a MiniGPT-4 checkpoint: a file or owner/name/file."""
    max_tokens: int = Field(default=1024, ge=8, le=32768)
    """The longest answer, in tokens: at most 32,768."""

    @model_validator(mode="before")
    @classmethod
    def _use_vlm_for_both(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("vlm")):
            return given
        defaults = {key: cls.model_fields[key].default for key in ("encoder", "lm")}
        unset = [key for key, default in defaults.items() if given.get(key, default) == default]
        return given | dict.fromkeys(unset, given["vlm"])

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in NOT_FOR_VLM if self.vlm else ():
            if getattr(self, key) not in (ModelRecipe.model_fields[key].default, self.vlm):
                raise ValueError(
                    f"model.{key} cannot be set with model.vlm, which is a whole model that "
                    "writes captions. Start from recipes/vlm.yaml, or unset one of the two."
                )
        if self.head != "digits" and (self.task == "presence" or self.projection_from):
            key = "model.projection_from" if self.projection_from else "model.task=presence"
            raise ValueError(f"{key} needs model.head=digits. Change one of the two.")
        return self


class DataRecipe(Section):
    path: str | tuple[str, ...] = Field(min_length=1)
    """A folder made by `build`, a dataset on the Hub, `synthetic` or `massachusetts`. In a list,
    as in `[a, b]`, each has an equal share of the steps."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.path,) if isinstance(self.path, str) else self.path


class TrainRecipe(Section):
    epochs: float = Field(default=3, gt=0)
    """Passes over the training tiles."""
    min_steps: int = Field(default=1, ge=1)
    """A small dataset is passed over more often, until this many steps are taken."""
    max_steps: int | None = Field(default=None, ge=1)
    """Train for this many steps, in place of `epochs`."""
    max_minutes: float | None = Field(default=None, gt=0)
    """A limit on the time spent in training steps and validation. The schedule shortens to fit."""
    batch_size: int = Field(default=8, ge=1)
    """Tiles in each optimizer step, over all processes."""
    favour_roads: bool = False
    """Draw a tile more often the more road it has, so that few steps teach more."""
    augment: bool = False
    """Vary the tiles' colour, contrast, sharpness, scale and orientation."""
    paint_roads: bool = False
    """Augment, and also paint tracks, streets and motorways on the tiles and tint their ground."""
    pseudo_labels: bool = True
    """With `model.start_from`, add to incomplete labels the roads that this model is sure of."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalizes the updates of weight matrices, at the same learning rates."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The peak of the learning rate."""
    warmup_steps: int = Field(default=50, ge=0)
    """Steps over which the learning rate rises to its peak; at most a tenth of the run."""
    decay: Literal["linear", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
    decay_to: float = Field(default=0, ge=0, le=1)
    """The last learning rate, as a share of the peak."""
    weight_decay: float = Field(default=0.05, ge=0)
    """Weight decay, on matrices only."""
    memory_gib: float | None = Field(default=None, gt=0)
    """The memory to stay under, which sizes the micro-batches. Unset: what the device has."""
    save_every: int = Field(default=500, ge=1)
    """Steps between checkpoints."""
    tracker: Literal["tensorboard", "wandb"] | None = None
    """Also send the metrics to TensorBoard or to Weights & Biases."""


class PushRecipe(Section):
    repo: str | None = None
    """A Hub id, `USER/NAME`, to upload the model to when training ends."""
    public: bool = False
    """Make that repository public."""


class Recipe(Section):
    output: Path
    """The folder that becomes the model."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Seeds the initial weights, the order of the tiles and every other random draw."""
    model: ModelRecipe = ModelRecipe()
    data: DataRecipe
    train: TrainRecipe = TrainRecipe()
    push: PushRecipe = PushRecipe()


Entry = tuple[str, yaml.Node, str]  # a key, its value, and where it was given
MAX_BYTES = 64 * 1024
NULLS = {"", "~", "null", "Null", "NULL"}
SECTIONS: dict[str, type[BaseModel]]
SECTIONS = {"model": ModelRecipe, "data": DataRecipe, "train": TrainRecipe, "push": PushRecipe}
KEYS = {name: field for name, field in Recipe.model_fields.items() if name not in SECTIONS}
for section, kind in SECTIONS.items():
    KEYS |= {f"{section}.{name}": field for name, field in kind.model_fields.items()}


def load_recipe(source: Recipe | str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Return a recipe, given as such, as a file or by a bundled name, with `overrides` applied."""
    if isinstance(source, Recipe):
        name, values, entries = "the recipe", source.model_dump(mode="json"), []
    else:
        name, values, entries = str(source), {section: {} for section in SECTIONS}, _read(source)
    origins = {}
    for key, node, origin in [*entries, *map(_read_override, overrides)]:
        if key not in KEYS:
            raise UserError(f"{origin}: unknown key {key}. Did you mean {_nearest(key)}?")
        section, _, field = key.rpartition(".")
        values.get(section, values)[field], origins[key] = _value(node, origin), origin
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        # A key that takes several types has a problem for each of them.
        problems = unique_everseen(error.errors(), key=lambda problem: problem["loc"][:2])
        raise UserError("\n".join(_explain(one, origins, name) for one in problems)) from None


def bundled_recipes() -> dict[str, Path]:
    """Return the recipes that ship with the package, by name."""
    folder = Path(str(resources.files("navgpt_lite.recipes")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def flatten(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe's JSON values under their dotted keys."""
    nested = recipe.model_dump(mode="json")
    parts = {key: key.rpartition(".") for key in KEYS}
    return {key: nested.get(section, nested)[name] for key, (section, _, name) in parts.items()}


def _read(source: str | Path) -> list[Entry]:
    bundled, name = bundled_recipes(), str(source).removesuffix(".yaml")
    if not (path := Path(source) if Path(source).is_file() else bundled.get(name)):
        raise UserError(
            f"{source} is not a recipe file. Give one, or one of: {', '.join(bundled)}."
        )
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 1024} KiB, too large to be a recipe.")
    entries = list(_entries(_parse(path.read_bytes(), str(path)), "", path))
    for key, _, origin in duplicates_everseen(entries, key=lambda entry: entry[0]):
        raise UserError(f"{origin}: {key} is set twice. Remove one of them.")
    return entries


def _entries(node: yaml.Node | None, prefix: str, path: Path) -> Iterator[Entry]:
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{path}: {prefix[:-1] or 'a recipe'} must hold lines of `key: value`.")
    for name, value in node.value:
        key = prefix + (name.value if isinstance(name, yaml.ScalarNode) else "?")
        if key not in SECTIONS:
            yield key, value, f"{path}, line {name.start_mark.line + 1}"
        elif value.value:
            yield from _entries(value, f"{key}.", path)


def _read_override(override: str) -> Entry:
    key, equals, text = override.partition("=")
    if not equals:
        raise UserError(f"{override} is not an override. Write key=value, as in train.epochs=2.")
    is_list = text.startswith("[") and text.endswith("]")
    return key, _parse(text, override) if is_list else yaml.ScalarNode("", text), override


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.compose(text, Loader=yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML in UTF-8: {error}") from None


def _value(node: yaml.Node, origin: str) -> Any:
    """Shells leave the tilde in `data.path=~/tiles` alone, so it is expanded here."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.value in NULLS else os.path.expanduser(node.value)
    if not all(isinstance(item, yaml.ScalarNode) for item in node.value):
        raise UserError(f"{origin}: expected a single value or a flat list.")
    return [os.path.expanduser(item.value) for item in node.value]


def _nearest(key: str) -> str:
    def likeness(known: str) -> float:
        # The bare names count too, for a right key in the wrong section.
        pairs = (key, known), (key.rpartition(".")[2], known.rpartition(".")[2])
        return sum(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs)

    return "train.learning_rate" if key in ("lr", "train.lr") else max(KEYS, key=likeness)


def _explain(problem: Mapping[str, Any], origins: dict[str, str], name: str) -> str:
    key = ".".join(part for part in problem["loc"][:2] if isinstance(part, str))
    reason = problem["msg"].removeprefix("Value error, ").replace("tuple", "list, as in [4, 9]")
    if key not in KEYS:
        return f"{name}: {reason}"
    if problem["type"] == "missing":
        return f"{name} does not set {key}. Add {key}=... to the command. {KEYS[key].description}"
    given = "empty" if problem["input"] is None else repr(problem["input"])
    return f"{origins.get(key, name)}: {key} cannot be {given}. {reason}."
