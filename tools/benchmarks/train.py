"""Three epochs of the digits head: this package against transformers' Trainer."""

import os
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from benchmarks.race import Figures, Race, Work, apart, speedups
from benchmarks.stock import IGNORED, StockModel
from benchmarks.workload import Workload
from navgpt_lite.dataset.storage import Tiles
from navgpt_lite.files import CACHE_VARIABLE
from navgpt_lite.model.device import autocast
from navgpt_lite.model.road_model import RoadModel, create_model
from navgpt_lite.recipe import Recipe
from navgpt_lite.training.loop import Trainer
from navgpt_lite.training.plan import Plan


@dataclass(frozen=True)
class Switches:
    tuned: bool = True
    tiles_at_once: int | None = None  # the rest of a step is accumulated
    arguments: dict[str, Any] = field(default_factory=dict)  # for TrainingArguments


# The sample is already in runs of one length, which "group_by_length" needs many tiles to find.
GROUPED = {"train_sampling_strategy": "sequential"}
BASELINES = {
    "default": Switches(tuned=False),
    "tuned_grouped": Switches(arguments=GROUPED),
    "tuned_singly": Switches(tiles_at_once=1),
}


class Captioned(torch.utils.data.Dataset):
    def __init__(self, tiles: Tiles, model: RoadModel) -> None:
        self.tiles, rng = tiles, np.random.default_rng(0)

        self.examples: list[Any] = [model.example(sample, rng) for sample in tiles.samples]

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"index": index, "input_ids": self.examples[index].answer}

    def collate(self, rows: list[dict[str, Any]]) -> dict[str, Any]:
        answers = [torch.tensor(row["input_ids"]) for row in rows]
        return {
            "images": [self.tiles.image(row["index"]) for row in rows],
            "labels": pad_sequence(answers, batch_first=True, padding_value=IGNORED),
        }


def measure(workload: Workload, race: Race) -> Figures:
    rivals = {name: partial(stock, workload, switches) for name, switches in BASELINES.items()}
    rivals["ours"] = partial(ours, workload, "digits")
    rivals["pointer"] = partial(ours, workload, "pointer")
    figures, tokens = race(rivals)
    losses = apart(_losses, workload)
    return {
        "tiles": workload.tiles,
        "answer_tokens": tokens,
        "rivals": figures,
        **speedups(figures),
        **{f"pointer_{key}": gain for key, gain in speedups(figures, "pointer").items()},
        "loss": losses,
    }


def summary(figures: Figures) -> str:
    losses = figures["loss"].values()
    return (
        f"On {figures['tiles']} tiles, digits train {figures['speedup_over_tuned']:.1f} times as "
        "fast as the faster tuned baseline, and the pointer "
        f"{figures['pointer_speedup_over_tuned']:.1f} times. With the same weights, the digits "
        f"losses are within {max(losses) / min(losses) - 1:.2%} of each other."
    )


def ours(workload: Workload, head: str) -> Work:
    """What `train` does once its models are loaded, starting from an empty feature cache."""
    os.environ[CACHE_VARIABLE] = str(workload.new_folder())
    recipe, dataset = workload.recipe(head), workload.training_tiles()
    plan = Plan(recipe, dataset)
    plan.held_out = None
    model = create_model(recipe.model, dataset.tile)
    if plan.memory.recompute:
        model.lm.checkpoint_activations(plan.memory.micro_tokens)
    plan.model.encoder([plan.train.tiles.image(0)], model.feature_names)

    def work() -> int:
        for cache, tiles in plan.caches:
            cache.fill(tiles)
        plan.model.encoder.release()
        return Trainer(model, plan).fit().tokens

    return work


def stock(workload: Workload, switches: Switches) -> Work:
    recipe, model = workload.recipe("digits"), workload.digits_model()
    data = Captioned(workload.training_tiles().split("train"), model)
    rival = StockModel(model, switches.tuned)
    rival.encoder([data.tiles.image(0)], rival.feature_names)
    return fit_stock(rival, data, recipe, switches)


def fit_stock(rival: Any, data: Captioned, recipe: Recipe, switches: Switches) -> Work:
    at_once = switches.tiles_at_once or recipe.train.batch_size
    arguments = transformers.TrainingArguments(
        str(recipe.output),
        num_train_epochs=recipe.train.epochs,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=recipe.train.batch_size // at_once,
        learning_rate=recipe.train.learning_rate,
        weight_decay=recipe.train.weight_decay,
        bf16=rival.dtype == torch.bfloat16,
        fp16=rival.dtype == torch.float16,
        use_cpu=rival.device.type == "cpu",
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        **switches.arguments,
    )

    def work() -> int:
        trainer = transformers.Trainer(rival, arguments, data.collate, data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return round(trainer.state.epoch * sum(example.tokens for example in data.examples))

    return work


@torch.no_grad()
def _losses(workload: Workload) -> dict[str, float]:
    """Return each rival's loss a token, with the same weights on the same tiles."""
    model = workload.digits_model()
    data = Captioned(workload.training_tiles().split("train"), model)
    count = min(len(data), 4)
    batch, examples = data.collate([data[i] for i in range(count)]), data.examples[:count]
    total = model(model.encoder(batch["images"], model.feature_names), examples).item()
    losses = {"ours": total / sum(example.tokens for example in examples)}
    for name, switches in BASELINES.items():
        rival = StockModel(workload.digits_model(), switches.tuned)
        with autocast(rival.device, rival.dtype):
            losses[name] = rival(batch["images"], batch["labels"].to(rival.device))["loss"].item()
    return losses
