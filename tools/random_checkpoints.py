"""Checkpoints with random weights, at any size, in the file layouts of the real repos."""

import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

from navgpt_lite.model.lm import VICUNA_SYSTEM

BLOCK = 1_000_003  # random numbers, repeated to fill large tensors; prime, so that rows differ
OUTPUT_GAIN = 3  # a frozen random output layer must still be able to make a token near certain
VICUNA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
CORPUS = [
    VICUNA_SYSTEM,
    "USER: Find the roads in this aerial image and give their image coordinates. ASSISTANT:",
    "Found 2 roads. Image coordinates are as follows: [[(0, 12), (34, 5)], [(67, 8), (9, 10)]]",
    "Is there a road in this aerial image? Found a road No roads found Found 1 road.",
]


def write_full_size(root: Path) -> None:
    """Write ViT-g with its Q-Former and a 7B Llama, unless `root` has them."""
    if not (root / "vicuna").exists():
        write_blip2(root / "blip2", {}, {})
        write_vicuna(root / "vicuna", VICUNA_7B)


def write_blip2(
    folder: Path, vision: dict[str, int], qformer: dict[str, int], sharded: bool = False
) -> Path:
    """As Salesforce/blip2-itm-vit-g, or `sharded` as blip2-flan-t5-xxl. No sizes: the true ones."""
    config = transformers.Blip2Config(
        vision_config=vision, qformer_config={**qformer, "use_qformer_text_input": not sharded}
    )
    tensors = _random(lambda: transformers.Blip2ForImageTextRetrieval(config), torch.float32)
    config.save_pretrained(folder)
    if not sharded:
        save_file(dict(tensors), folder / "model.safetensors")
        return folder
    ours = {k: t for k, t in tensors.items() if k.startswith(("vision_model", "qformer", "query"))}
    shards = [ours, {"language_model.shared.weight": torch.zeros(8, 8)}]
    _write_shards(folder, "model.safetensors", [shard.copy for shard in shards], save_file)
    return folder


def write_vicuna(folder: Path, sizes: dict[str, int]) -> Path:
    """As lmsys/vicuna-7b-v1.5: fp16 .bin shards, and a sentencepiece file with no chat template."""
    folder.mkdir(parents=True)
    pieces = _write_tokenizer(folder)
    config = transformers.LlamaConfig.from_dict(
        {"vocab_size": pieces, "max_position_embeddings": 4096, "pad_token_id": 0, **sizes}
    )
    config.save_pretrained(folder)
    # Sampling settings without do_sample: transformers reads this, but refuses to save it.
    generation = {"bos_token_id": 1, "eos_token_id": 2, "temperature": 0.9, "top_p": 0.6}
    (folder / "generation_config.json").write_text(json.dumps(generation))

    def shard(half: int) -> dict[str, Tensor]:
        tensors = _random(lambda: transformers.LlamaForCausalLM(config), torch.float16, half)
        # Checkpoints of Vicuna's age also stored this constant.
        return tensors | {f"model.layers.{half}.self_attn.rotary_emb.inv_freq": torch.ones(1)}

    _write_shards(folder, "pytorch_model.bin", [lambda: shard(0), lambda: shard(1)], torch.save)
    return folder


def write_vit(folder: Path, config: Any) -> Path:
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (folder / "preprocessor_config.json").write_text(json.dumps(colours))
    return folder


def write_resnet(folder: Path) -> Path:
    """As timm/resnet18.a1_in1k, with few channels."""
    import timm

    torch.manual_seed(0)
    sizes: dict[str, Any] = {
        "channels": [8, 8, 16, 16],
        "layers": [1, 1, 1, 1],
        "zero_init_last": False,
    }
    network = timm.create_model("resnet18", num_classes=2, **sizes)
    config = {"architecture": "resnet18", "num_classes": 2, "model_args": sizes}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(
        json.dumps(config | {"pretrained_cfg": network.pretrained_cfg})
    )
    save_file(network.state_dict(), folder / "model.safetensors")
    return folder


VLM_FAMILIES = ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "idefics3")


def write_vlm(folder: Path, family: str) -> Path:
    """A two-layer vision-language model, with its family's processor and a chat template."""
    t: Any = transformers
    folder.mkdir(parents=True)
    names = {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    names |= {"video_token": "<video>", "vision_start_token": "<boi>", "vision_end_token": "<eoi>"}
    _write_tokenizer(folder)
    tokenizer = t.AutoTokenizer.from_pretrained(
        folder, extra_special_tokens=names, pad_token="<unk>"
    )
    tokenizer.add_tokens(
        ["<end>", "<fake_token_around_image>", "<global-img>"], special_tokens=True
    )
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    sizes: dict[str, Any] = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2}
    text = sizes | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": len(tokenizer) + 8}
    text |= {"pad_token_id": 0, "initializer_range": 0.2}
    vision = sizes | {"image_size": 56, "patch_size": 14}
    options: dict[str, Any] = {"image_token_id": ids["image_token_id"]}
    placeholder, processor_options = "<image>", dict[str, Any]()
    if family == "llava":  # as it comes, this processor would crop the tile
        images = t.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=56)
        processor_options = {"patch_size": 14, "num_additional_image_tokens": 1}
        processor_options |= {"vision_feature_select_strategy": "default"}
    elif family == "gemma3":
        images, placeholder = t.Gemma3ImageProcessor(size={"height": 56, "width": 56}), "<boi>"
        options, processor_options = options | {"mm_tokens_per_image": 4}, {"image_seq_length": 4}
    elif family == "idefics3":
        images = t.Idefics3ImageProcessor(max_image_size={"longest_edge": 56})
        processor_options = {"image_seq_len": 4}
    elif family == "llama4":  # not among VLM_FAMILIES: it is refused
        images, placeholder = t.Llama4ImageProcessor(size={"height": 56, "width": 56}), "<|image|>"
        tokenizer.add_tokens([placeholder, "<|patch|>"], special_tokens=True)
        options = {"image_token_id": tokenizer.convert_tokens_to_ids("<|patch|>")}
        vision |= {"intermediate_size": 128, "vision_output_dim": 32}
        vision |= {"projector_input_dim": 32, "projector_output_dim": 32}
        text |= {"intermediate_size_mlp": 64, "num_local_experts": 2}
    else:
        images = t.Qwen2VLImageProcessor(size={"shortest_edge": 28**2, "longest_edge": 84**2})
        processor_options = {"video_processor": t.Qwen2VLVideoProcessor()}
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
        vision |= {"out_hidden_size": 32, "patch_size": 14, "window_size": 56}
        vision |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1]}
        text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        options, placeholder = ids, "<boi><image><eoi>"
    config = t.AutoConfig.for_model(family, text_config=text, vision_config=vision, **options)
    template = (
        "<s>{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
        f"{{{{ part.text or '{placeholder}' }}}}{{% endfor %}}<end>{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    t.PROCESSOR_MAPPING[type(config)](
        image_processor=images, tokenizer=tokenizer, chat_template=template, **processor_options
    ).save_pretrained(folder)
    torch.manual_seed(0)
    model = t.AutoModelForImageTextToText.from_config(config)
    for weight in model.requires_grad_(False).parameters():
        weight.add_(torch.randn_like(weight) / 16)  # some projections start at zero
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids("<end>")
    model.save_pretrained(folder)
    return folder


def _random(
    build: Callable[[], nn.Module], dtype: torch.dtype, half: int | None = None
) -> dict[str, Tensor]:
    """Return weights that keep activations near 1: all of a model's, or one `half` of them."""
    with torch.device("meta"):
        slots = list(build().state_dict().items())
    middle = len(slots) // 2
    slots = slots if half is None else slots[middle:] if half else slots[:middle]
    generator = torch.Generator().manual_seed(half or 0)
    tensors = {}
    for name, slot in slots:
        if slot.ndim == 1:
            tensors[name] = torch.full(slot.shape, float(name.endswith("weight")), dtype=dtype)
            continue
        scale = 1 if "embed_tokens" in name or "query_tokens" in name else slot[0].numel() ** -0.5
        block = torch.randn(min(slot.numel(), BLOCK), generator=generator) * scale
        block = (block * (OUTPUT_GAIN if "lm_head" in name else 1)).to(dtype)
        whole, rest = divmod(slot.numel(), len(block))
        tensors[name] = torch.cat([block] * whole + [block[:rest]]).view(slot.shape)
    return tensors


def _write_shards(
    folder: Path, filename: str, shards: list[Callable[[], dict[str, Tensor]]], save: Any
) -> None:
    stem, suffix = filename.split(".")
    shard_of: dict[str, str] = {}
    for number, make in enumerate(shards, 1):
        name, tensors = f"{stem}-{number:05}-of-{len(shards):05}.{suffix}", make()
        save(tensors, folder / name)
        shard_of |= dict.fromkeys(tensors, name)
        del tensors
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / f"{filename}.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder: Path) -> int:
    """Train a small tokenizer with Llama's settings, and return its number of pieces."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=512,
        hard_vocab_limit=False,
        byte_fallback=True,
        split_digits=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | special))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size()
