"""A tiny digits model that has learned two tiles by heart, for tests that need true answers."""

import re
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from navgpt_lite.adapters.adapter import save_adapter
from navgpt_lite.conversation.parser import WITHOUT_MODEL
from navgpt_lite.model.road_model import create_model
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import parse_caption
from navgpt_lite.roads.types import TileSpec

SIZE_PX = 56
TOWN = np.random.default_rng(0).integers(100, 250, (SIZE_PX, SIZE_PX, 3), np.uint8)
FOREST = np.random.default_rng(1).integers(20, (50, 120, 50), TOWN.shape, np.uint8)
CAPTION = (
    "Found 2 roads. Image coordinates are as follows: [[(9, 0), (9, 40)], [(0, 30), (50, 30)]]"
)
READINGS = {"longest road": "list roads most length"}


@cache
def learned_folder(root, encoder, lm):
    """Return a folder that holds `model`, `vlm`, `town.png` and `forest.png`."""
    torch.manual_seed(0)
    recipe = ModelRecipe(encoder=encoder, lm=lm, four_bit=False, lora_rank=16)
    model, rng = create_model(recipe, TileSpec(SIZE_PX, 1.0)), np.random.default_rng(0)
    features = model.encoder([TOWN, FOREST], model.feature_names)
    examples = [model.example(parse_caption(c), rng) for c in (CAPTION, "No roads found")]
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    for _ in range(150):
        optimizer.zero_grad()
        model(features, examples).backward()
        optimizer.step()
    folder = root / "learned"
    save_adapter(model, folder / "model")
    Image.fromarray(TOWN).save(folder / "town.png")
    Image.fromarray(FOREST).save(folder / "forest.png")
    write_vlm(folder / "vlm")
    return folder


def read_by_rote(parser, previous, line):
    """Stands in for the parser's model. A line that is not listed is a general question."""
    known = (WITHOUT_MODEL | READINGS).items()
    readings = [query for words, query in known if re.fullmatch(words, line.lower().strip("?"))]
    return [([*readings, "general"][0], 1)]


def without_downloads(monkeypatch, vlm):
    """Chat with no parser, and with the vision-language model in the folder `vlm`."""
    monkeypatch.setattr("navgpt_lite.conversation.parser.Parser.readings", read_by_rote)
    monkeypatch.setattr("navgpt_lite.conversation.guesser.DEFAULT_VLM", str(vlm))


def write_vlm(folder):
    """Write a random LLaVA, which reads bytes."""
    vocab = {piece: i for i, piece in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = transformers.GPT2Tokenizer(vocab, [])
    tokenizer.add_tokens("<image>", special_tokens=True)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    template = "{% for m in messages %}{% for c in m.content %}{{ c.text or '<image>' }}|"
    template += "{% endfor %}{% endfor %}"
    transformers.LlavaProcessor(images, tokenizer, 14, chat_template=template).save_pretrained(
        folder
    )
    small = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=small
        | {"image_size": 28, "patch_size": 14, "model_type": "clip_vision_model"},
        text_config=small
        | {"vocab_size": len(tokenizer), "initializer_range": 0.5, "eos_token_id": None},
        image_token_id=len(tokenizer) - 1,
        vision_feature_layer=-1,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
