"""The typed recipe: the single source of every key, its default and its documentation."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ModelRecipe(Section):
    encoder: str = "Salesforce/blip2-itm-vit-g"
    """The frozen image encoder: a Hub id or folder of BLIP-2 or of a transformers ViT."""
    encoder_layers: tuple[int, ...] | None = None
    """The ViT layers, from 1, whose patches are layer-normed and joined. Unset: the last."""
    lm: str = "lmsys/vicuna-7b-v1.5"
    """The frozen causal language model: a Hub id or folder."""
    lm_layers: int | None = Field(None, ge=0)
    """Draw with only this many of the language model's first layers. Unset: all."""
    four_bit: bool = True
    """Hold the language model's weights in 4-bit NF4."""
    head: Literal["digits", "pointer"] = "digits"
    """`digits` writes the caption as text; `pointer` points at one cell for each vertex."""
    task: Literal["coords", "presence"] = "coords"
    """`presence` teaches the digits head only whether there is a road."""
    lora_rank: int = Field(0, ge=0)
    """The rank of LoRA on the language model's linear layers. 0: no LoRA."""
    max_tokens: int = Field(1024, ge=8)
    """The longest answer, in tokens."""


class DataRecipe(Section):
    path: str
    """A folder made by `build`, a dataset on the Hub, or `synthetic`."""


class TrainRecipe(Section):
    epochs: float = Field(3, gt=0)
    """Passes over the training tiles."""
    max_steps: int | None = Field(None, ge=1)
    """Train for this many steps, in place of `epochs`."""
    max_minutes: float | None = Field(None, gt=0)
    """A limit on training time. The schedule shortens to fit it."""
    batch_size: int = Field(8, ge=1)
    """Tiles in each optimizer step."""
    learning_rate: float = Field(1e-3, gt=0)
    """The peak of AdamW's learning rate."""
    weight_decay: float = Field(0.05, ge=0)
    """AdamW's weight decay, on matrices only."""
    save_every: int = Field(500, ge=1)
    """Steps between checkpoints."""


class Recipe(Section):
    output: Path
    """The folder that becomes the model."""
    seed: int = 0
    """Seeds the initial weights and the order of the tiles."""
    model: ModelRecipe = ModelRecipe()
    data: DataRecipe
    train: TrainRecipe = TrainRecipe()
