"""Train the LoRA of chat's parser on the pairs that tools/parser_examples.py writes.

python tools/train_parser.py BASE pairs.json.gz OUT [--held-out pairs.json.gz] [--start FILE]

BASE is a folder with SmolLM2-135M-Instruct. OUT gets parser.safetensors, which belongs in
navgpt_lite/conversation/. It uses a GPU if there is one.
"""

import argparse
import gzip
import json
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from navgpt_lite.model.device import pick_device, pick_dtype

RANK, WARM_UP = 8, 0.04
SCALE = 2  # of the low-rank update. The saved B includes it
SORTED_BATCHES = 16  # pairs are sorted by length within this many batches, to save padding
Encoded = tuple[list[int], int]  # the tokens of a pair, and how many are its prompt


class Tuned(nn.Module):
    """LoRA with one A and one B for each kind of linear layer, stacked over the depth."""

    def __init__(self, base: Path, dtype: torch.dtype) -> None:
        super().__init__()
        self.lm = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
        self.lm.requires_grad_(False)
        layers = self.lm.model.layers
        self.kinds = [name for name, one in layers[0].named_modules() if isinstance(one, nn.Linear)]
        self.a, self.b, self.linears = nn.ParameterList(), nn.ParameterList(), []
        for kind in self.kinds:
            self.linears.append([layer.get_submodule(kind) for layer in layers])
            outputs, inputs = self.linears[-1][0].weight.shape
            self.a.append((2 * torch.rand(len(layers), RANK, inputs) - 1) / inputs**0.5)
            self.b.append(torch.zeros(len(layers), outputs, RANK))

    def forward(self, batch: list[Encoded]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits of the targets' tokens, those tokens, and the row of each."""
        width, device = max(len(ids) for ids, _ in batch), self.lm.device
        tokens = torch.tensor([ids + [0] * (width - len(ids)) for ids, _ in batch]).to(device)
        places = [
            (row, n) for row, (ids, start) in enumerate(batch) for n in range(start, len(ids))
        ]
        rows, columns = torch.tensor(places).to(device).T
        for linears, a, b in zip(self.linears, self.a, self.b, strict=True):
            downs, ups = a.to(self.lm.dtype).mT, b.to(self.lm.dtype).mT
            for linear, down, up in zip(linears, downs, ups, strict=True):
                linear.forward = partial(_adapted, linear.weight, down, up)
        states = self.lm.model(input_ids=tokens, use_cache=False).last_hidden_state
        return self.lm.lm_head(states[rows, columns - 1]).float(), tokens[rows, columns], rows

    def save(self, path: Path) -> None:
        found: dict[str, Tensor] = {}
        for kind, a, b in zip(self.kinds, self.a, self.b, strict=True):
            found |= {f"{kind}.A": a, f"{kind}.B": SCALE * b}
        save_file({name: one.detach().half().cpu() for name, one in found.items()}, path)

    def load(self, path: Path) -> None:
        saved = load_file(path)
        for kind, a, b in zip(self.kinds, self.a, self.b, strict=True):
            a.data.copy_(saved[f"{kind}.A"])
            b.data.copy_(saved[f"{kind}.B"] / SCALE)


def _adapted(weight: Tensor, down: Tensor, up: Tensor, inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, 1)
    return torch.addmm(rows @ weight.T, rows @ down, up, alpha=SCALE).unflatten(0, inputs.shape[:2])


def read_pairs(path: Path, base: Path) -> list[Encoded]:
    tokenizer, found = AutoTokenizer.from_pretrained(base), []
    encode = tokenizer.backend_tokenizer.encode_batch_fast
    pairs = json.loads(gzip.decompress(path.read_bytes()))
    for start in range(0, len(pairs), 10_000):
        sides = zip(*pairs[start : start + 10_000], strict=True)
        for prompt, target in zip(*map(encode, sides), strict=True):
            found.append(([*prompt.ids, *target.ids, tokenizer.eos_token_id], len(prompt)))
    return found


def batches(pairs: list[Encoded], size: int) -> Iterator[list[Encoded]]:
    while True:
        random.shuffle(pairs)
        for start in range(0, len(pairs), step := size * SORTED_BATCHES):
            some = sorted(pairs[start : start + step], key=lambda pair: len(pair[0]))
            starts = range(0, len(some), size)
            yield from (some[n : n + size] for n in random.sample(starts, len(starts)))


@torch.no_grad()
def accuracy(model: Tuned, pairs: list[Encoded]) -> float:
    """Return the share of pairs whose every token is the likeliest one."""
    wrong = 0
    for start in range(0, len(pairs), 64):
        logits, tokens, rows = model(pairs[start : start + 64])
        wrong += len(rows[logits.argmax(1) != tokens].unique())
    return 1 - wrong / len(pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("base", "pairs", "out", "--held-out", "--start"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, default=250, help="of training")
    parser.add_argument("--batch", type=int, default=192)
    parser.add_argument("--rate", type=float, default=2e-3)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    device = pick_device()
    model = Tuned(args.base, pick_dtype(device)).to(device)
    if args.start:
        model.load(args.start)
    pairs, trained = read_pairs(args.pairs, args.base), [*model.a, *model.b]
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.98), weight_decay=0.02)
    usual = args.batch * sum(len(ids) - start for ids, start in pairs) / len(pairs)
    args.out.mkdir(parents=True, exist_ok=True)
    began, losses = time.monotonic(), []
    for step, batch in enumerate(batches(pairs, args.batch), 1):
        if (done := (time.monotonic() - began) / args.seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = args.rate * min(done / WARM_UP, step / 30, 1 - done)
        logits, tokens, _ = model(batch)
        loss = nn.functional.cross_entropy(logits, tokens, reduction="sum") / usual
        loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step % 100 == 0:
            print(f"{done:4.0%}  step {step}  loss {sum(losses[-100:]) / 100:.4f}", flush=True)
            model.save(args.out / "parser.safetensors")
    model.save(args.out / "parser.safetensors")
    print(f"Trained for {len(losses):,} steps on {model.lm.device}. Last loss {losses[-1]:.4f}.")
    if args.held_out:
        held_out = read_pairs(args.held_out, args.base)
        print(f"Exactly right: {accuracy(model, held_out):.1%} of {len(held_out)} held-out lines.")


if __name__ == "__main__":
    main()
