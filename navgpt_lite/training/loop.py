"""The training loop, for any module with `example(sample, rng)` and a summed loss.

A step's gradient is that of its summed loss over its tokens, however the step is divided among
micro-batches and processes. A checkpoint is one safetensors file, with the counters in its header.
"""

import json
import math
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from accelerate import Accelerator
from more_itertools import constrained_batches
from torch import Tensor, nn

from navgpt_lite.errors import UserError
from navgpt_lite.files import replacing
from navgpt_lite.model.device import pick_device, pick_dtype
from navgpt_lite.model.head import Example, Features
from navgpt_lite.model.weights import check_fit, is_whole, match_names, open_tensors, save_tensors
from navgpt_lite.processes import usable_cores
from navgpt_lite.recipe import TrainRecipe
from navgpt_lite.terminal import console, log
from navgpt_lite.training.batches import FeatureCache, TileReader, stack
from navgpt_lite.training.folder import FORMAT_VERSION, list_checkpoints
from navgpt_lite.training.plan import Draw, Plan

MicroBatch = tuple[Features, Sequence[Example]]

MAX_GRADIENT_NORM = 1.0
METRICS = "metrics.jsonl"
SMOOTHED_STEPS = 50
PLAIN_LINE_EVERY_S = 30
MAX_READERS, CAN_FORK = 8, sys.platform == "linux"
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

    def update(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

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
            groups[kind] = match_names(values, self.weights, for_training=True)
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


def start_accelerator(output: Path, tracker: str | None = None) -> Accelerator:
    """Join the other processes, if a launcher started any. The model sets its own precision."""
    return Accelerator(
        cpu=pick_device().type == "cpu",
        mixed_precision="no",
        gradient_accumulation_steps=1,
        device_placement=False,
        log_with=tracker,
        project_dir=output / "logs",
    )


class Trainer:
    """Teaches `model` as planned, keeping checkpoints in the output and resuming from there."""

    def __init__(self, model: Any, plan: Plan) -> None:
        schedule, output = plan.schedule, plan.recipe.output
        self.model, self.plan, self.schedule, self.output = model, plan, schedule, output
        self.accelerator = start_accelerator(output, schedule.recipe.tracker)
        self.state = TrainingState(model, schedule.recipe)
        self.state.resume(output)
        self.progress = self.state.progress
        self.synced_model = self.accelerator.prepare_model(model)
        self.monitor = Monitor(self.accelerator, plan, self.progress)

    def fit(self, on_step: Callable[[float], object] = lambda share_done: None) -> Progress:
        """Train to the end, and leave the model with the weights that validated best."""
        with self.monitor.running(), _stop_requests() as stop:
            if not self._is_over():
                self._take_steps(stop, on_step)
        if not self._is_over():
            log.info(f"Stopped after step {self.progress.step:,}. Run the same command to resume.")
            raise KeyboardInterrupt
        self.state.set_weights(self.state.best)
        self.model.eval()
        return self.progress

    def _take_steps(self, stop: threading.Event, on_step: Callable[[float], object]) -> None:
        progress, schedule = self.progress, self.schedule
        first_step, started = progress.step, time.monotonic() - progress.seconds
        self.model.train()
        for step, batch in enumerate(self._batches(range(first_step, schedule.steps)), first_step):
            loss, tokens = self._backward(batch)
            # Saved only now that these weights have given a finite loss.
            if step % schedule.recipe.save_every == 0 and step > first_step:
                self._save()
            self.state.update(learning_rate := schedule.learning_rate(step, progress.seconds))
            # Every process must read the same clock and stop at the same step.
            seconds, stopping = self._sum(time.monotonic() - started, stop.is_set())
            progress.step += 1
            progress.tokens += tokens
            progress.seconds = seconds / self.accelerator.num_processes
            self.monitor.trained(loss, learning_rate)
            on_step(schedule.share_done(progress.step, progress.seconds))
            if self._is_over() or schedule.validates_after(progress.step):
                self._validate()
            if self._is_over() or stopping:
                break
        self._save()

    def _is_over(self) -> bool:
        return self.schedule.share_done(self.progress.step, self.progress.seconds) >= 1

    def _batches(self, steps: range) -> Iterator[list[MicroBatch]]:
        """Yield each step's tiles. A card that trains on pixels has other processes read ahead."""

        def read(step: int) -> list[MicroBatch]:
            tiles = self.schedule.batch(step)
            return list(self._micro_batches(self.plan.train, tiles, Draw.EXAMPLE, step))

        is_cached = isinstance(self.plan.train, FeatureCache)
        if is_cached or not (self.state.device.type == "cuda" and CAN_FORK):
            return map(read, steps)
        readers = torch.utils.data.DataLoader(
            cast(Any, steps),
            batch_size=None,
            collate_fn=lambda step: pickle.dumps(read(cast(int, step))),  # /dev/shm may be small
            num_workers=min(MAX_READERS, usable_cores()),
            worker_init_fn=lambda _: cast(None, signal.signal(signal.SIGTERM, lambda *_: None)),
            multiprocessing_context="fork",
        )
        return map(pickle.loads, readers)

    def _micro_batches(
        self, reader: TileReader, tiles: list[int], draw: Draw, step: int
    ) -> Iterator[MicroBatch]:
        """Yield this process's share of `tiles`. One that is over the limit goes alone, uncut."""
        memory, accelerator, own = self.plan.memory, self.accelerator, []
        for slot in range(accelerator.process_index, len(tiles), accelerator.num_processes):
            rng = self.schedule.rng(draw, step, slot)
            sample, features = reader.read(tiles[slot], rng)
            example = self.model.example(sample, rng)
            own.append((features, example, memory.tile_tokens + example.tokens))
        limit = memory.micro_tokens
        for rows in constrained_batches(own, limit, get_len=lambda row: row[2], strict=False):
            yield stack([row[0] for row in rows]), [row[1] for row in rows]

    def _backward(self, batch: list[MicroBatch]) -> tuple[float, int]:
        """Find the step's clipped gradient. Return its loss a token, and its tokens."""
        accelerator, state = self.accelerator, self.state
        rng = self.schedule.rng(Draw.DROPOUT, self.progress.step, accelerator.process_index)
        torch.manual_seed(int(rng.integers(2**63)))
        [tokens] = self._sum(sum(one.tokens for _, examples in batch for one in examples))
        losses = []
        for part in batch:
            with nullcontext() if part is batch[-1] else accelerator.no_sync(self.synced_model):
                loss = self.synced_model(*part) / tokens
                # Gradients are averaged over processes, where a sum is wanted.
                accelerator.backward(state.scaler.scale(loss * accelerator.num_processes))
            losses.append(loss.detach())
        state.scaler.unscale_(state.optimizer)
        norm = accelerator.clip_grad_norm_(state.weights.values(), MAX_GRADIENT_NORM)
        [total] = self._sum(float(sum(losses)))
        self._check_finite("loss", total)
        if state.scaler.get_scale() <= 1:  # above that, the scaler skips the step and scales less
            self._check_finite("gradient", float(norm))
        return total, round(tokens)

    @torch.no_grad()
    def _validate(self) -> None:
        if (reader := self.plan.held_out) is None:
            return
        self.model.eval()
        loss = tokens = 0.0
        tiles = self.schedule.validated(self.progress.step)
        for features, examples in self._micro_batches(reader, tiles, Draw.VALIDATION, 0):
            loss += float(self.model(features, examples))
            tokens += sum(one.tokens for one in examples)
        self.model.train()
        loss, tokens = self._sum(loss, tokens)
        self._check_finite("validation loss", loss)
        self.state.keep_if_best(loss / tokens)
        self.monitor.validated(loss / tokens)

    def _sum(self, *values: float) -> list[float]:
        """Return each value summed over the processes."""
        if self.accelerator.num_processes == 1:
            return list(map(float, values))
        own = torch.tensor(values, dtype=torch.float64, device=self.state.device)
        return self.accelerator.reduce(own, "sum").tolist()

    def _save(self) -> None:
        if self.accelerator.is_main_process:
            self.state.save(self.output)

    def _check_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"the {what} became {value} after step {self.progress.step:,}. The checkpoints are "
                "from before that. Try a lower train.learning_rate, with a new output=DIR."
            )


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a request to stop. A second Ctrl-C stops at once."""
    stop = threading.Event()

    def request(number: int, _frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                undo.callback(signal.signal, number, signal.signal(number, request))
        yield stop


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Monitor:
    """Reports a run on the terminal, in metrics.jsonl and to a tracker, from the main process."""

    def __init__(self, accelerator: Accelerator, plan: Plan, progress: Progress) -> None:
        self.accelerator, self.schedule, self.progress = accelerator, plan.schedule, progress
        self.path, self.next_line_s = plan.recipe.output / METRICS, 0.0
        self.losses: deque[float] = deque(maxlen=SMOOTHED_STEPS)
        self.status = console.status("Training", refresh_per_second=2)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as undo:
            if self.accelerator.is_main_process:
                self._forget_lost_steps()
                self.accelerator.init_trackers("navgpt_lite")
                for tracker in self.accelerator.trackers:
                    undo.callback(tracker.finish)
                undo.enter_context(self.status if console.is_terminal else nullcontext())
            yield

    def trained(self, loss: float, learning_rate: float) -> None:
        now, losses = self.progress, self.losses
        losses.append(loss)
        done, speed = self.schedule.share_done(now.step, now.seconds), now.tokens / now.seconds
        line = (
            f"step {now.step:,}/{self.schedule.steps:,}  loss {sum(losses) / len(losses):.3f}  "
            f"{speed:,.0f} tokens/s  {clock(now.seconds / done - now.seconds)} left"
        )
        self.status.update(line)
        if not console.is_terminal and now.seconds >= self.next_line_s:
            self.next_line_s = now.seconds + PLAIN_LINE_EVERY_S
            self._say(line)
        self._record(loss=loss, learning_rate=learning_rate, tokens_per_second=round(speed, 1))

    def validated(self, loss: float) -> None:
        best = " (best)" if self.progress.best_step == self.progress.step else ""
        self._say(f"step {self.progress.step:,}  validation loss {loss:.3f}{best}")
        self._record(validation_loss=loss)

    def _say(self, line: str) -> None:
        if self.accelerator.is_main_process:
            (console.print if console.is_terminal else log.info)(line)

    def _record(self, **values: float) -> None:
        if self.accelerator.is_main_process:
            row = {"step": self.progress.step, "seconds": round(self.progress.seconds, 3), **values}
            with self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")
            self.accelerator.log(values, step=self.progress.step)

    def _forget_lost_steps(self) -> None:
        """Drop the rows after the checkpoint, whose steps are about to be taken again."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        with replacing(self.path) as draft, draft.open("w") as file:
            for line in lines:
                with suppress(ValueError):  # cut by a kill or a full disk
                    if json.loads(line)["step"] <= self.progress.step:
                        file.write(line + "\n")
