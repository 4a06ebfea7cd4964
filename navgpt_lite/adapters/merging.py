"""An adapter and its base models, folded into one folder that runs offline."""

import copy
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from more_itertools import constrained_batches
from torch import Tensor

from navgpt_lite.adapters import adapter
from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.model.hub import MANIFEST
from navgpt_lite.model.lm import LanguageModel
from navgpt_lite.model.road_model import RoadModel
from navgpt_lite.model.vlm import VisionLanguageModel
from navgpt_lite.model.weights import quietly, save_tensors
from navgpt_lite.terminal import track

SHARD_BYTES = 2**30  # so that a whole 16-bit model is never in memory
PROMPT = "prompt.txt"


def merge_model(source: str | Path, out: str | Path, four_bit: bool = False) -> Path:
    """Write the adapter `source` as a merged model in the new folder `out`.

    With `four_bit`, its language model is quantized again whenever it loads, which saves memory
    and changes some answers.
    """
    _check_empty(out := Path(out))
    saved = adapter.SavedModel.open(source)
    if saved.manifest.kind == "merged":
        raise UserError(f"{source} is already merged. Use it as it is, or give its adapter.")
    write_merged(saved.load(), saved.manifest.model_copy(update={"requantize": four_bit}), out)
    return out


@torch.no_grad()
def write_merged(model: RoadModel, manifest: adapter.Manifest, out: Path) -> None:
    """Write a loaded adapter, which `manifest` describes, to `out`."""
    with replacing(out) as draft:
        draft.mkdir()
        if isinstance(model.lm, VisionLanguageModel):
            _write_stock_vlm(model.lm, draft)
        elif model.recipe.head == "digits" and model.encoder.shape.queries:
            save_tensors(model.head.state_dict(prefix="head."), draft / adapter.HEAD)
            _write_stock_blip2(model, draft)
        else:
            save_tensors(model.trainable_modules().state_dict(), draft / adapter.HEAD)
            model.encoder.save(draft / adapter.ENCODER_FOLDER)
            _plain_config(model.lm).save_pretrained(folder := draft / adapter.LM_FOLDER)
            model.lm.tokenizer.save_pretrained(folder)
            _write_shards(_folded(model.lm), folder)
        merged = manifest.model_copy(update={"kind": "merged", "files": adapter.list_files(draft)})
        (draft / MANIFEST).write_text(merged.text(), encoding="utf-8")
        _check_empty(out)  # minutes may have passed


def _check_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists. Choose a new folder, or remove this one.")


def _folded(lm: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights that training saw, dequantized, each with its LoRA added."""
    frozen = [(name, w) for name, w in lm.model.named_parameters() if ".lora_" not in name]
    for name, parameter in track(frozen, "Merging"):
        weight = parameter.data
        if (state := getattr(parameter, "quant_state", None)) is not None:
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(weight, state)
        if name.endswith(".base_layer.weight"):
            adapted = lm.model.get_submodule(name.removesuffix(".base_layer.weight"))
            weight = adapted.get_delta_weight("default").add_(weight)
        yield name.replace(".base_layer.", "."), weight.to("cpu", lm.dtype)


def _plain_config(lm: LanguageModel) -> Any:
    """Return the language model's configuration, less its quantization and its source's path."""
    config = copy.deepcopy(lm.config)
    vars(config).pop("quantization_config", None)
    config.name_or_path, config.dtype = "", lm.dtype
    # A stock BLIP-2 stops by these, and not by a generation config.
    config.bos_token_id = lm.tokenizer.bos_token_id
    config.eos_token_id, config.pad_token_id = lm.prompter.stop_ids, lm.prompter.stop_ids[0]
    return config


def _write_stock_vlm(lm: VisionLanguageModel, folder: Path) -> None:
    """transformers itself saves it, so that the tensors get the names that other tools know."""
    config = copy.deepcopy(lm.model.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        plain = type(lm.model)(config)
    buffers = {name: values.cpu() for name, values in lm.model.named_buffers()}
    plain.load_state_dict(buffers | dict(_folded(lm)), strict=False, assign=True)
    plain.tie_weights()
    plain.generation_config = lm.model.generation_config
    with quietly():
        plain.save_pretrained(folder)
    lm.processor.save_pretrained(folder)


def _write_stock_blip2(model: Any, folder: Path) -> None:
    from transformers import Blip2Config, Blip2Processor, BlipImageProcessor

    lm, encoder, prepare = model.lm, model.encoder, model.encoder.preprocessing
    images = BlipImageProcessor(
        size={"height": prepare.size_px, "width": prepare.size_px},
        image_mean=list(prepare.mean),
        image_std=list(prepare.std),
    )
    processor = Blip2Processor(images, lm.tokenizer, num_query_tokens=encoder.shape.queries)
    processor.save_pretrained(folder)
    prompt = model.head.prompt_text
    if lm.tokenizer.encode(prompt) != model.head.prompt:  # the template and tokenizer both add BOS
        prompt = prompt.removeprefix(lm.tokenizer.bos_token)
    (folder / PROMPT).write_text(prompt, encoding="utf-8")

    image_id = lm.tokenizer.convert_tokens_to_ids(str(processor.image_token))
    text = _plain_config(lm)
    text.vocab_size = max(text.vocab_size, image_id + 1)
    Blip2Config(
        vision_config=encoder.config.vision_config,
        qformer_config=encoder.config.qformer_config,
        text_config=text,
        num_query_tokens=encoder.shape.queries,
        image_token_index=image_id,
        architectures=["Blip2ForConditionalGeneration"],
        dtype=lm.dtype,
    ).save_pretrained(folder)

    def language() -> Iterator[tuple[str, Tensor]]:
        for name, weight in _folded(lm):
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                # The image's placeholder needs a row. With the mean, it is never the likeliest.
                rows = weight.mean(0).expand(text.vocab_size - len(weight), -1)
                weight = torch.cat([weight, rows])
            yield f"language_model.{name}", weight

    projection = model.head.projection.state_dict(prefix="language_projection.")
    vision = encoder.network.state_dict() | (model.qformer.state_dict() if model.qformer else {})
    _write_shards(chain(vision.items(), projection.items(), language()), folder)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    shard_of, total_bytes = dict[str, str](), 0
    shards = constrained_batches(tensors, SHARD_BYTES, get_len=lambda t: t[1].nbytes, strict=False)
    for number, shard in enumerate(shards, 1):
        filename = f"model-{number:05}.safetensors"
        save_tensors(dict(shard), folder / filename)
        shard_of |= {name: filename for name, _ in shard}
        total_bytes += sum(tensor.nbytes for _, tensor in shard)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
