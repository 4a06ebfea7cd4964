"""A model's folder: safetensors and JSON only, with the LoRA part in peft's own format."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from navgpt_lite.adapters.manifest import (
    MANIFEST,
    Manifest,
    checksum,
    fetch_files,
    list_files,
    read_manifest,
)
from navgpt_lite.errors import UserError
from navgpt_lite.model.digits.head import DigitsHead
from navgpt_lite.model.encoders.encoder import Encoder
from navgpt_lite.model.encoders.opening import open_encoder
from navgpt_lite.model.hub import Repo, is_local, open_model, open_repo
from navgpt_lite.model.language.language_model import LORA_SCALE, load_language_model
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.model.weights import check_fit, read_tensors, save_tensors
from navgpt_lite.recipe import ModelRecipe

HEAD, LORA, LORA_CONFIG = "head.safetensors", "adapter_model.safetensors", "adapter_config.json"
ENCODER_FOLDER, LM_FOLDER = "encoder", "lm"  # in a merged model that is not a stock BLIP-2


def save_adapter(model: RoadModel, folder: Path, training: dict[str, Any] | None = None) -> None:
    """Write the model's files into `folder`, and leave whatever else it holds."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        draft = Path(scratch)
        save_tensors(model.trainable_modules().state_dict(), draft / HEAD)
        if lora := _lora(model):
            save_tensors(lora, draft / LORA)
            (draft / LORA_CONFIG).write_text(json.dumps(_peft_config(model), indent=2))
        start = model.recipe.projection_from
        pinned = {
            "encoder": model.encoder.pinned,
            "lm": model.lm.repo.pinned,
            "projection_from": start and Path(start).name,
        }
        manifest = Manifest(
            kind="adapter",
            model=model.recipe.model_copy(update=pinned),
            tile=model.tile,
            preprocessing=model.encoder.preprocessing,
            prompt_style=model.lm.prompter.style,
            prompt=model.head.prompt_text if isinstance(model.head, DigitsHead) else None,
            bases=_base_checksums(model.encoder, model.lm.repo),
            files=list_files(draft),
            training=training or {},
        )
        (draft / MANIFEST).write_text(manifest.text(), encoding="utf-8")
        for filename in [*manifest.files, MANIFEST]:
            (draft / filename).replace(folder / filename)


def load_model(source: str | Path) -> RoadModel:
    """Load an adapter or a merged model, from a folder or by its Hub id."""
    repo = open_model(source)
    manifest = read_manifest(repo)
    fetch_files(repo, manifest)
    is_adapter = manifest.kind == "adapter"
    recipe = manifest.model if is_adapter else _merged_recipe(repo, manifest)
    if repo.is_snapshot:
        _refuse_local_bases(repo, manifest.model)

    if is_adapter:
        _check_bases(repo, manifest)

    encoder = open_encoder(recipe, manifest.tile.size_px)
    encoder.preprocessing = replace(manifest.preprocessing, size_px=encoder.preprocessing.size_px)
    lm = load_language_model(recipe, style=manifest.prompt_style, prompt=manifest.prompt)
    model = RoadModel(recipe, manifest.tile, encoder, lm)

    _restore(model.trainable_modules().state_dict(), repo, HEAD)
    if (lora := _lora(model)) or LORA in manifest.files:
        _restore(lora, repo, LORA)
    return model


def _refuse_local_bases(repo: Repo, recipe: ModelRecipe) -> None:
    """A model from the Hub may not name files on this machine."""
    for name in (recipe.encoder, recipe.lm):
        if is_local(name):
            raise UserError(
                f"{repo.name} is from the Hub but names the local path {name!r} as a base model, "
                "so it is not loaded. Ask its author to upload it with `navgpt-lite push`."
            )


def _merged_recipe(repo: Repo, manifest: Manifest) -> ModelRecipe:
    is_stock = "config.json" in manifest.files
    inside = {
        "encoder": str(repo.folder / ("" if is_stock else ENCODER_FOLDER)),
        "lm": str(repo.folder / ("" if is_stock else LM_FOLDER)),
        "four_bit": manifest.requantize,
        "lora_rank": 0,
        "train_qformer": manifest.model.train_qformer and not is_stock,
    }
    return manifest.model.model_copy(update=inside)


def _base_checksums(encoder: Encoder, lm: Repo) -> dict[str, str]:
    return {"encoder": checksum(encoder.weight_files()), "lm": checksum(lm.weights())}


def _check_bases(repo: Repo, manifest: Manifest) -> None:
    recipe = manifest.model
    advice = f"To use a copy from elsewhere, set model.encoder or model.lm in its {MANIFEST}."
    try:
        found = _base_checksums(open_encoder(recipe, manifest.tile.size_px), open_repo(recipe.lm))
    except UserError as error:
        raise UserError(f"{repo.name} needs its base models: {error}\n  {advice}") from error
    for part, digest in found.items():
        if digest != manifest.bases.get(part):
            raise UserError(
                f"{getattr(recipe, part)} is the wrong base for {repo.name}: it does not hold the "
                f"weights that the adapter was trained on.\n  {advice}"
            )


def _restore(slots: dict[str, Tensor], repo: Repo, filename: str) -> None:
    saved = read_tensors(repo.file(filename))
    check_fit(f"{filename} in {repo.name}", saved, slots)
    with torch.no_grad():
        for key, slot in slots.items():
            slot.copy_(saved[key])


def _lora(model: RoadModel) -> dict[str, Tensor]:
    """Return the LoRA matrices under the names that peft gives them in a file."""
    if not hasattr(model.lm.model, "peft_config"):
        return {}
    from peft import get_peft_model_state_dict

    found = get_peft_model_state_dict(model.lm.model, save_embedding_layers=False)
    return {f"base_model.model.{name}": matrix for name, matrix in found.items()}


def _peft_config(model: RoadModel) -> dict[str, Any]:
    base = model.lm.repo
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name if base.revision else base.folder.name,
        "revision": base.revision,
        "r": model.recipe.lora_rank,
        "lora_alpha": LORA_SCALE * model.recipe.lora_rank,
        "target_modules": sorted({name.split(".")[-3] for name in _lora(model)}),
        "layers_to_transform": list(range(model.lm.config.num_hidden_layers)),
    }
