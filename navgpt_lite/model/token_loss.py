"""Cross-entropy under a frozen output layer, without ever holding a whole row of logits."""

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_WORDS = 1024  # of the vocabulary at a time, so that their logits stay in the CPU's cache
TOKEN_BYTES = 8 * BLOCK_WORDS  # a block's logits: once in float32, and twice in 16 bits


def token_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss of `targets` (tokens,) under the logits `hidden @ weight.T`."""
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        loss, slope = _loss_and_slope(
            hidden.to(weight.dtype), weight, targets, hidden.requires_grad
        )
    # The second term is worth zero, and has the loss's gradient.
    return loss + ((hidden - hidden.detach()) * slope).sum()


def _loss_and_slope(
    hidden: Tensor, weight: Tensor, targets: Tensor, with_slope: bool
) -> tuple[Tensor, Tensor]:
    """A running softmax over the wrong words. The right one is kept out of the 16-bit sums."""
    right = weight[targets].float()
    peak = right_logit = (hidden * right).sum(1, keepdim=True)
    # Sums over the wrong words so far: of exp(logit - peak), and of that times the word's row.
    mass, pull = torch.zeros_like(peak), torch.zeros_like(right)
    for start in range(0, len(weight), BLOCK_WORDS):
        words, place = weight[start : start + BLOCK_WORDS], targets[:, None] - start
        column = place.clamp(0, len(words) - 1)
        logits = functional.linear(hidden, words).float()
        logits.scatter_add_(1, column, torch.where(column == place, -torch.inf, 0.0))
        before, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
        fade, odds = (before - peak).exp(), logits.sub_(peak).exp_()
        mass = mass * fade + odds.sum(1, keepdim=True)
        if with_slope:
            pull.mul_(fade).add_(odds.to(words.dtype) @ words)
    total = mass + (right_logit - peak).exp()
    return (total.log() + peak - right_logit).sum(), (pull - mass * right) / total
