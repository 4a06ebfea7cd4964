"""Saving a trained model as an adapter, and loading an adapter or a merged model.

The manifest, `navgpt_lite.json`, makes a folder a model, and has all that is needed to use it.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.files import scratch_beside
from navgpt_lite.model.digits import CaptionHead
from navgpt_lite.model.encoders.encoder import ENCODER_LORA_SCALE, Preprocessing, open_encoder
from navgpt_lite.model.hub import MANIFEST, STARTER, Repo, is_local, open_model, open_repo
from navgpt_lite.model.lm import LORA_SCALE, Style
from navgpt_lite.model.road_model import RoadModel, open_bases
from navgpt_lite.model.vlm import VisionLanguageModel
from navgpt_lite.model.weights import check_fit, match_names, read_tensors, save_tensors
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.types import LabelSpec, TileSpec

HEAD, ENCODER_LORA = "head.safetensors", "encoder_lora.safetensors"
LORA, LORA_CONFIG = "adapter_model.safetensors", "adapter_config.json"
ENCODER_FOLDER, LM_FOLDER = "encoder", "lm"  # in a merged model that is not a stock BLIP-2
PEFT_PREFIX = "base_model.model."

FORMAT_VERSION: Final = 3  # 2 has no `license`, `credit` or `model.vlm`; 1 no `prompt` or `labels`
PROVENANCE = "provenance"  # in `training`: where it and its parents were trained

WHOLE_BYTES = 2**28  # a larger file is identified by samples, so that loading reads it only once
SAMPLES, SAMPLE_BYTES = 1024, 2**13
TEXT_SUFFIXES = (".json", ".jinja", ".txt")
FORMAT_2_STARTER_TERMS = {
    "license": "cc-by-sa-4.0",
    "credit": "Massachusetts Roads (V. Mnih, 2013; MassGIS imagery, OpenStreetMap labels) and "
    "SpaceNet 3 (SpaceNet Partners, CC BY-SA 4.0)",
}


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format_version: Literal[1, 2, 3] = FORMAT_VERSION
    kind: Literal["adapter", "merged"]
    model: ModelRecipe  # with its base models pinned
    tile: TileSpec
    labels: LabelSpec = LabelSpec()
    preprocessing: Preprocessing
    prompt_style: Style
    prompt: str | None = None  # the digits head's, whole
    bases: dict[str, str]  # checksums of the "encoder" and "lm" weights that training saw
    files: dict[str, str]  # the model's own files, with their checksums
    # These two pass to every model that goes on from this one.
    license: str | None = None  # the Hub's identifier, such as cc-by-sa-4.0
    credit: str | None = None  # for the data that it learned from
    training: dict[str, Any] = {}
    requantize: bool = False  # a merged language model is put in 4 bits again as it loads

    def text(self) -> str:
        """Return the file, in today's format whichever it was read from."""
        current = self.model_copy(update={"format_version": FORMAT_VERSION})
        return current.model_dump_json(indent=2) + "\n"


def read_manifest(repo: Repo) -> Manifest:
    if not repo.find(MANIFEST):
        raise UserError(
            f"{repo.name} is not a model: it has no {MANIFEST}. "
            "Give the output of `navgpt-lite train` or `merge`, or the Hub id of one."
        )
    fields = repo.json(MANIFEST)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{repo.name} has format_version {version}, and this navgpt_lite reads up to "
            f"{FORMAT_VERSION}. Upgrade navgpt_lite."
        )
    try:
        manifest = Manifest.model_validate(fields)
    except UserError as error:
        raise UserError(f"{MANIFEST} in {repo.name} is damaged at 'tile': {error}") from error
    except ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{MANIFEST} in {repo.name} is damaged at {'.'.join(map(str, fault['loc']))!r}: "
            f"{fault['msg']}. Copy or download it again."
        ) from error
    # In format 2, only the starter had a credit, and what went on from it had only its name.
    if version == 2 and ("data" in manifest.training or manifest.model.start_from == STARTER.name):
        return manifest.model_copy(update=FORMAT_2_STARTER_TERMS)
    return manifest


def list_files(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): checksum([path]) for path in paths}


def checksum(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        if path.suffix in TEXT_SUFFIXES:  # git or an editor may have changed the line ends
            digest.update(hashlib.sha256(path.read_text("utf-8-sig", "replace").encode()).digest())
            continue
        size = path.stat().st_size
        with path.open("rb") as file:
            if size <= WHOLE_BYTES:
                digest.update(hashlib.file_digest(file, "sha256").digest())
                continue
            digest.update(str(size).encode())
            for sample in range(SAMPLES):
                file.seek(sample * (size - SAMPLE_BYTES) // (SAMPLES - 1))
                digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()


def tensor_files(model: RoadModel) -> dict[str, dict[str, Tensor]]:
    """Return the model's own trained tensors, under the file that holds them."""
    projection = model.lm.projection_weights() if isinstance(model.lm, VisionLanguageModel) else {}
    for_peft = {LORA: _lora(model.lm.model) | projection, ENCODER_LORA: _lora(model.tuned_encoder)}
    files = {file: {PEFT_PREFIX + k: w for k, w in own.items()} for file, own in for_peft.items()}
    return {HEAD: model.trainable_modules().state_dict(), **files}


def _lora(network: nn.Module | None) -> dict[str, Tensor]:
    weights = network.state_dict() if network else {}
    return {name.replace(".default.", "."): w for name, w in weights.items() if ".lora_" in name}


def base_checksums(recipe: ModelRecipe, size_px: int) -> dict[str, str]:
    lm = checksum(open_repo(recipe.lm).weights())
    if recipe.vlm:
        return {"vlm": lm}
    return {"encoder": checksum(open_encoder(recipe, size_px).weight_files()), "lm": lm}


@dataclass(frozen=True)
class SavedModel:
    repo: Repo
    manifest: Manifest

    @classmethod
    def open(cls, source: str | Path) -> Self:
        """Fetch and check the model's own files, but not yet its bases."""
        repo = open_model(source)
        manifest = read_manifest(repo)
        for filename, expected in manifest.files.items():
            path = repo.find(filename)
            if path and not (repo.is_snapshot or path.resolve().is_relative_to(repo.folder)):
                raise UserError(f"{filename} in {repo.name} links outside it. Copy the file in.")
            if path is None or checksum([path]) != expected:
                fault = "damaged" if path else "missing"
                raise UserError(f"{filename} in {repo.name} is {fault}. Copy or download it again.")
        if repo.is_snapshot and any(map(is_local, (manifest.model.encoder, manifest.model.lm))):
            raise UserError(
                f"{repo.name} is from the Hub but names the local path of a base model, so it is "
                "not loaded. Ask its author to upload it with `navgpt-lite push`."
            )
        return cls(repo, manifest)

    @property
    def recipe(self) -> ModelRecipe:
        """The recipe that builds it. A merged model is its own base, and has no LoRA left."""
        manifest = self.manifest
        if manifest.kind == "adapter":
            return manifest.model
        is_stock = "config.json" in manifest.files
        inside = {
            "encoder": str(self.repo.folder / ("" if is_stock else ENCODER_FOLDER)),
            "lm": str(self.repo.folder / ("" if is_stock else LM_FOLDER)),
            "four_bit": manifest.requantize,
            "lora_rank": 0,
            "encoder_lora_rank": 0,
            "train_qformer": manifest.model.train_qformer and not is_stock,
        }
        return manifest.model.model_copy(update=inside)

    def load(self) -> RoadModel:
        """Return the model to draw with. Its LoRA is added into the weights, which needs no peft.

        4-bit weights cannot take that, and a vision-language model may be asked without its LoRA.
        """
        recipe, manifest = self.recipe, self.manifest
        rank = recipe.lora_rank if recipe.four_bit or recipe.vlm else 0
        plain = recipe.model_copy(update={"encoder_lora_rank": 0, "lora_rank": rank})
        model = self.build(plain, manifest.tile, manifest.labels)
        model.recipe = recipe
        # A merged projection is rounded to this machine's type, so keep it out of fingerprints.
        return model.requires_grad_(False) if recipe.vlm and manifest.kind == "merged" else model

    @torch.no_grad()
    def build(
        self, recipe: ModelRecipe, tile: TileSpec, labels: LabelSpec, weights: bool = True
    ) -> RoadModel:
        """Return the model. LoRA and attribute values that only the arguments add start at zero.

        LoRA that `recipe` leaves out is added into the frozen weights.
        """
        manifest, prepare = self.manifest, self.manifest.preprocessing
        if weights and manifest.kind == "adapter":
            self._check_bases()
        prompt = manifest.prompt_style, manifest.prompt
        encoder, lm = open_bases(recipe, prepare.size_px, weights, *prompt)
        encoder.preprocessing = replace(prepare, size_px=encoder.preprocessing.size_px)
        model = RoadModel(recipe, tile, labels, encoder, lm)
        model.source = self.repo.pinned
        model.manifest = manifest.model_dump(exclude={"format_version", "model"})
        may_grow = labels != manifest.labels or recipe.lora_rank > self.recipe.lora_rank
        for filename, slots in tensor_files(model).items():
            if not (weights and filename in manifest.files):
                continue
            path = self.repo.file(filename)
            if slots:
                _restore(slots, path, may_grow)
            elif filename == LORA:
                _add_lora(lm.lora_layers() if self.recipe.lora_rank else {}, path, LORA_SCALE)
            else:
                _add_lora(encoder.lora_layers(encoder.network), path, ENCODER_LORA_SCALE)
        return model

    def _check_bases(self) -> None:
        name, recipe = self.repo.name, self.manifest.model
        keys = "model.vlm, model.encoder and" if recipe.vlm else "model.encoder or"
        advice = f"To use a copy from elsewhere, set {keys} model.lm in its {MANIFEST}."
        try:
            found = base_checksums(recipe, self.manifest.tile.size_px)
        except UserError as error:
            raise UserError(f"{name} needs its base models: {error}\n  {advice}") from error
        for part, digest in found.items():
            if digest != self.manifest.bases.get(part):
                raise UserError(
                    f"{getattr(recipe, part)} is the wrong base for {name}: it does not hold the "
                    f"weights that the adapter was trained on.\n  {advice}"
                )


def _restore(slots: dict[str, Tensor], path: Path, may_grow: bool) -> None:
    saved = match_names(read_tensors(path), slots, for_training=True)
    if may_grow:
        slots = {key: slots[key][: len(saved[key])] for key in slots.keys() & saved.keys()}
    check_fit(str(path), saved, slots)
    for key, slot in slots.items():
        slot.copy_(saved[key])


def _add_lora(layers: dict[str, Any], path: Path, scale: float) -> None:
    pairs = {name: [f"{PEFT_PREFIX}{name}.lora_{m}.weight" for m in "AB"] for name in layers}
    wanted = {key for pair in pairs.values() for key in pair}
    saved = match_names(read_tensors(path), wanted)
    # Only the names must fit: where two layers were joined into one, so were their ranks.
    check_fit(str(path), saved, {key: saved.get(key, torch.empty(0)) for key in wanted})
    for name, pair in pairs.items():
        weight = layers[name].weight
        down, up = (saved[key].flatten(1).to(weight.device, torch.float32) for key in pair)
        weight.add_((up @ down).view(weight.shape), alpha=scale)


def save_adapter(model: RoadModel, folder: Path, training: dict[str, Any] | None = None) -> None:
    """Write the model's files into `folder`, and leave whatever else it holds."""
    training = dict(training or {})
    if inherited := model.manifest.get("training", {}).get(PROVENANCE):
        training[PROVENANCE] = sorted({*inherited, *training.get(PROVENANCE, ())})
    folder.mkdir(parents=True, exist_ok=True)
    with scratch_beside(folder / HEAD) as draft:
        files = tensor_files(model)
        for filename in filter(files.get, files):
            save_tensors(files[filename], draft / filename)
        if files[LORA]:
            config = _peft_config(model, files[LORA])
            (draft / LORA_CONFIG).write_text(json.dumps(config, indent=2))
        if isinstance(model.lm, VisionLanguageModel):  # with the settings that it was trained with
            model.lm.processor.save_pretrained(draft)
        starts = {key: getattr(model.recipe, key) for key in ("projection_from", "start_from")}
        pinned = {
            "encoder": model.encoder.pinned,
            "lm": model.lm.repo.pinned,
            "vlm": model.recipe.vlm and model.lm.repo.pinned,
            **{key: start and Path(start).name for key, start in starts.items()},
        }
        recipe = model.recipe.model_copy(update=pinned)
        manifest = Manifest(
            kind="adapter",
            model=recipe,
            tile=model.tile,
            labels=model.labels,
            preprocessing=model.encoder.preprocessing,
            prompt_style=model.lm.prompter.style,
            prompt=model.head.prompt_text if isinstance(model.head, CaptionHead) else None,
            bases=base_checksums(recipe, model.tile.size_px),
            files=list_files(draft),
            license=model.manifest.get("license"),
            credit=model.manifest.get("credit"),
            training=training,
        )
        (draft / MANIFEST).write_text(manifest.text(), encoding="utf-8")
        for filename in [*manifest.files, MANIFEST]:
            (draft / filename).replace(folder / filename)


def load_model(source: str | Path) -> RoadModel:
    """Load an adapter or a merged model, from a folder or by its Hub id."""
    return SavedModel.open(source).load()


def _peft_config(model: RoadModel, names: Iterable[str]) -> dict[str, Any]:
    from peft.utils.constants import DUMMY_TARGET_MODULES  # peft's way to say that there is no LoRA

    base, rank = model.lm.repo, model.recipe.lora_rank or 1
    matrices = (name.removeprefix(PEFT_PREFIX) for name in names if ".lora_A." in name)
    layers = [name.partition(".lora_A.")[0] for name in matrices]
    return {
        "peft_type": "LORA",
        "task_type": None if model.recipe.vlm else "CAUSAL_LM",
        "base_model_name_or_path": base.name if base.revision else base.folder.name,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": LORA_SCALE * rank,
        "target_modules": layers or DUMMY_TARGET_MODULES,
        "modules_to_save": list(getattr(model.lm, "projections", ())) or None,
    }
