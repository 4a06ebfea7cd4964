"""The typed recipe: the single source of every key, its default and its documentation."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class ModelRecipe(Section):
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

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.task == "presence" and self.head != "digits":
            raise ValueError("model.task=presence needs model.head=digits. Change one of the two.")
        if self.projection_from and self.head != "digits":
            raise ValueError(
                "model.projection_from needs model.head=digits. Change one of the two."
            )
        return self


class DataRecipe(Section):
    path: str
    """A folder made by `build`, a dataset on the Hub, or `synthetic`."""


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
    learning_rate: float = Field(default=1e-3, gt=0)
    """The peak of AdamW's learning rate."""
    warmup_steps: int = Field(default=50, ge=0)
    """Steps over which the learning rate rises to its peak; at most a tenth of the run."""
    decay: Literal["linear", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
    decay_to: float = Field(default=0, ge=0, le=1)
    """The last learning rate, as a share of the peak."""
    weight_decay: float = Field(default=0.05, ge=0)
    """AdamW's weight decay, on matrices only."""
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
