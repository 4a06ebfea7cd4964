"""All that changes during training, and the checkpoints that hold it.

A checkpoint is one safetensors file, with the counters as JSON in its header.
"""

import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.model.device import pick_dtype
from navgpt_lite.model.pointer.head import from_format_1
from navgpt_lite.model.weights import check_fit, is_whole, match_names, open_tensors, save_tensors
from navgpt_lite.recipe import TrainRecipe
from navgpt_lite.terminal import log
from navgpt_lite.training.folder import FORMAT_VERSION, list_checkpoints

KEPT_CHECKPOINTS = 2
MUON_MOMENTUM, MUON_MIN_RANK = 0.95, 16
ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one learning rate suits both
NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    tokens: int = 0
    best_step: int | None = None
    best_validation_loss: float | None = None


class TrainingState:
    """A model's trained weights, their optimizer, and the best of them on validation."""

    def __init__(self, model: nn.Module, recipe: TrainRecipe) -> None:
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.best: dict[str, Tensor] = {}
        self.progress = Progress()
        matrices = [w for w in self.weights.values() if w.ndim > 1]
        others = [w for w in self.weights.values() if w.ndim <= 1]
        groups: list[dict[str, Any]] = [{"params": matrices}, {"params": others, "weight_decay": 0}]
        kind = Muon if recipe.optimizer == "muon" else partial(torch.optim.AdamW, fused=True)
        self.optimizer = kind(groups, weight_decay=recipe.weight_decay)
        self.device = next(iter(self.weights.values())).device
        # Without bf16, small gradients vanish unless the loss is scaled up.
        is_fp16 = getattr(model, "dtype", None) == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=is_fp16)

    def keep_if_best(self, validation_loss: float) -> None:
        progress = self.progress
        if progress.best_validation_loss is None or validation_loss < progress.best_validation_loss:
            progress.best_step, progress.best_validation_loss = progress.step, validation_loss
            self.best = {name: w.detach().to("cpu", copy=True) for name, w in self.weights.items()}

    @torch.no_grad()
    def set_weights(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.weights[name].copy_(value)

    def save(self, output: Path) -> None:
        """Write a checkpoint, and only then remove the oldest."""
        tensors = {f"best/{name}": value for name, value in self.best.items()}
        for name, weight in self.weights.items():
            for kind, value in {"weight": weight, **self.optimizer.state.get(weight, {})}.items():
                tensors[f"{kind}/{name}"] = value
        record = {"progress": asdict(self.progress), "scaler": self.scaler.state_dict()}
        header = json.dumps({"format_version": FORMAT_VERSION, **record})
        path = output / "checkpoints" / f"step-{self.progress.step:08}.safetensors"
        save_tensors(tensors, path, {"training": header})
        for old in [p for p in list_checkpoints(output) if p <= path][:-KEPT_CHECKPOINTS]:
            old.unlink()

    def resume(self, output: Path) -> None:
        """Load the newest whole checkpoint, if there is any."""
        if not (paths := list_checkpoints(output)):
            return
        if not (path := next(filter(is_whole, reversed(paths)), None)):
            raise UserError(
                f"every checkpoint in {paths[0].parent} is damaged. Remove that folder."
            )
        groups: dict[str, dict[str, Tensor]] = {}
        with open_tensors(path) as file:
            record = json.loads(file.metadata()["training"])
            for key, value in file.get_tensors().items():
                kind, _, name = key.partition("/")
                groups.setdefault(kind, {})[name] = value
        for kind, values in groups.items():
            groups[kind] = match_names(from_format_1(values), self.weights, for_training=True)
        weights, self.best = groups.pop("weight", {}), groups.pop("best", {})
        check_fit(str(path), weights, self.weights)
        self.set_weights(weights)
        for kind, values in groups.items():
            for name, value in values.items():
                weight = self.weights[name]
                # A fused optimizer needs its moments laid out in memory as the weight is.
                like = torch.empty_like(weight if value.ndim else value, device=self.device)
                self.optimizer.state[weight][kind] = like.copy_(value)
        if record["scaler"]:
            self.scaler.load_state_dict(record["scaler"])
        self.progress = Progress(**record["progress"])
        log.info(f"Resuming from step {self.progress.step:,}")


class Muon(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for matrices and convolutions, and AdamW for the other weights.

    torch's own Muon takes no convolutions.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None or min(len(weight), weight[0].numel()) < MUON_MIN_RANK:
                    continue
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - MUON_MOMENTUM)
                update = _orthogonalized(weight.grad.lerp(momentum, MUON_MOMENTUM).flatten(1))
                rate = group["lr"] * ADAMW_UPDATE_RMS * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape_as(weight), alpha=rate)
                weight.grad = None  # so that AdamW passes over it
        super().step()


def _orthogonalized(matrix: Tensor) -> Tensor:
    """Return `matrix` with all its singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalized(matrix.T).T
    x = (matrix / (matrix.norm() + 1e-7)).to(pick_dtype(matrix.device))
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x
