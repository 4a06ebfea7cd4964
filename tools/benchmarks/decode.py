"""Writing captions under the grammar, from features: this package against `generate`.

An untrained model gives every tile much the same answer. So while they are timed, all rivals
compute each choice in full and are then steered to the true caption, which gives answers the
lengths that a trained model's have. Whether they choose alike is checked apart, unsteered.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.peak import on_card
from benchmarks.race import Figures, Race, Work, apart, speedups
from benchmarks.stock import StockModel
from benchmarks.workload import Workload
from navgpt_lite.adapters.adapter import load_model, save_adapter
from navgpt_lite.dataset.storage import Tiles
from navgpt_lite.model.device import autocast
from navgpt_lite.model.digits import PIECE_END, CaptionWriter, Grammar
from navgpt_lite.model.head import Features
from navgpt_lite.roads.captions import write_caption

Script = list[int]  # the tokens that an answer is steered to begin with

BATCH_TILES = 32
CHECKED_TILES, CHECKED_TOKENS = 8, 64


class Steered(CaptionWriter):
    def __init__(self, scripts: Iterator[Script], grammar: Grammar, max_tokens: int) -> None:
        super().__init__(grammar, max_tokens)
        self.script = next(scripts)

    def choose(self, logits: NDArray[np.float32]) -> None:
        if len(self.tokens) < len(self.script):
            logits[self.allowed.index(self.script[len(self.tokens)])] = logits.max() + 1
        super().choose(logits)


def measure(workload: Workload, race: Race) -> Figures:
    apart(_encode, workload)
    figures, captions = race(
        {"tuned": partial(stock, workload, True), "ours": partial(ours, workload)}
    )
    # The slowest by far, so it runs only once.
    figures |= replace(race, rounds=1)({"default": partial(stock, workload, False)})[0]
    if None not in captions.values() and captions["ours"] != captions["tuned"]:
        raise RuntimeError("the rivals were steered to the same captions, but wrote others")
    plain, own = apart(_unsteered, workload)
    return {
        "tiles": len(_tiles(workload)),
        "rivals": figures,
        **speedups(figures),
        "answers_checked": len(plain),
        "answers_equal": sum(a == b for a, b in zip(plain, own, strict=True)),
    }


def summary(figures: Figures) -> str:
    return (
        f"On {figures['tiles']} tiles, digits decode {figures['speedup_over_tuned']:.1f} times as "
        f"fast as the tuned baseline. {figures['answers_equal']} of "
        f"{figures['answers_checked']} unsteered answers equal plain greedy decoding's."
    )


def ours(workload: Workload, steered: bool = True) -> Work:
    model, features, scripts = _inputs(workload, steered, reloaded=True)

    def work() -> list[str]:
        with (
            patch("navgpt_lite.model.digits.CaptionWriter", partial(Steered, iter(scripts))),
            # Like its rivals, it holds the whole batch. A script cannot be followed twice.
            patch("navgpt_lite.model.road_model.DECODING_SHARE", 1000),
        ):
            batches = _batches(features, BATCH_TILES)
            return [write_caption(drawing) for batch in batches for drawing in model.decode(batch)]

    return work


def stock(workload: Workload, tuned: bool, steered: bool = True) -> Work:
    model, features, scripts = _inputs(workload, steered)
    grammar, stop, max_tokens = model.head.grammar, model.head.stop, model.recipe.max_tokens
    rival = StockModel(model, tuned).eval()
    # On CUDA a static cache makes `generate` compile its steps. 4-bit weights take no merging.
    cache = "static" if tuned and on_card() else "dynamic"
    if tuned and model.recipe.lora_rank and not model.recipe.four_bit:
        rival.lm = rival.lm.merge_and_unload()

    @torch.no_grad()
    def work() -> list[str]:
        captions, waiting = [], iter(scripts)
        for batch in _batches(features, BATCH_TILES):
            with autocast(rival.device, rival.dtype):
                prefix = rival.prefix(batch)
                answers = [Steered(waiting, grammar, max_tokens) for _ in prefix]
                rival.lm.generate(
                    inputs_embeds=prefix,
                    attention_mask=prefix.new_ones(prefix.shape[:2], dtype=torch.long),
                    logits_processor=[_constraint(answers, stop)],
                    max_new_tokens=max_tokens,
                    do_sample=False,
                    eos_token_id=stop,
                    pad_token_id=stop,
                    cache_implementation=cache,
                )
            captions += [write_caption(answer.prediction()) for answer in answers]
        return captions

    return work


def _constraint(answers: list[Steered], stop: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a logits processor that leaves each row the best token that the grammar allows."""

    def process(written: Tensor, scores: Tensor) -> Tensor:
        place, tokens = written.shape[1], []
        for answer, row in zip(answers, scores.cpu().numpy(), strict=True):
            if answer.allowed and len(answer.tokens) == place:
                answer.choose(row[answer.allowed])
            tokens.append([answer.tokens[place] if place < len(answer.tokens) else stop])
        return scores.scatter_(1, written.new_tensor(tokens), torch.inf)

    return process


def _tiles(workload: Workload) -> Tiles:
    return workload.sample(BATCH_TILES * math.ceil(workload.tiles / BATCH_TILES)).split("train")


def _encode(workload: Workload) -> None:
    model = workload.digits_model()
    tiles = _tiles(workload)
    features = model.encoder([tiles.image(i) for i in range(len(tiles))], model.feature_names)
    torch.save(features, workload.root / "features.pt")


def _inputs(
    workload: Workload, steered: bool, reloaded: bool = False
) -> tuple[Any, Features, list[Script]]:
    model: Any = workload.digits_model()
    if reloaded:  # as a user gets it, with its LoRA added into the weights
        save_adapter(model, folder := workload.new_folder())
        model = load_model(folder)
    features = torch.load(workload.root / "features.pt")
    captions = list(map(write_caption, _tiles(workload).samples))
    if not steered:
        # Only the number of roads is given, or every answer might be that there are none.
        captions = [PIECE_END.split(caption)[0] for caption in captions[:CHECKED_TILES]]
        features = next(_batches(features, CHECKED_TILES))
        model.recipe = model.recipe.model_copy(update={"max_tokens": CHECKED_TOKENS})
    return model, features, [model.head.grammar.encode(caption) for caption in captions]


def _unsteered(workload: Workload) -> tuple[list[str], list[str]]:
    """Return plain greedy answers and ours, in float32: in 16 bits, rounding breaks near ties."""
    with patch("navgpt_lite.model.device.pick_dtype", lambda device: torch.float32):
        return stock(workload, False, steered=False)(), ours(workload, steered=False)()


def _batches(features: Features, size: int) -> Iterator[Features]:
    for parts in zip(*(values.split(size) for values in features.values()), strict=True):
        yield dict(zip(features, parts, strict=True))
