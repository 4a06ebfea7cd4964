"""Cross-entropy under a frozen output layer, without ever holding a whole row of logits."""

import torch
from torch import Tensor

BLOCK_WORDS = 4096  # of the vocabulary at a time, so that their logits stay in the CPU's cache
TOKEN_BYTES = 8 * BLOCK_WORDS  # a block's logits and a copy, in up to 32 bits
ROUND_WORDS = 256  # a CPU compiles a kernel for each size of product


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
    """A running softmax over the wrong words. The right one is kept out of the 16-bit sums.

    Most words are so unlikely that together they hold less of the batch's wrong chances than one
    rounding error. They count in the loss, and are left out of the product for its slope.
    """
    right = weight[targets].float()
    right_logit = (hidden * right).sum(1)
    peak, across = right_logit.to(weight.dtype), hidden.T.contiguous()
    # Sums over the wrong words so far: of exp(logit - peak), and of that times the word's row.
    mass, pull = torch.zeros_like(right_logit), torch.zeros_like(right)
    spare_share = torch.finfo(weight.dtype).eps / 2 * min(1, BLOCK_WORDS / len(weight))
    tokens = torch.arange(len(targets), device=targets.device)
    for start in range(0, len(weight), BLOCK_WORDS):
        words, place = weight[start : start + BLOCK_WORDS], targets - start
        row = place.clamp(0, len(words) - 1)
        logits = words @ across  # (words, tokens)
        logits[row, tokens] = logits[row, tokens].masked_fill(row == place, -torch.inf)
        before, peak = peak, torch.maximum(peak, logits.amax(0))
        fade, odds = (before.float() - peak).exp(), logits.sub_(peak).exp_()
        mass = mass * fade + odds.sum(0)
        total = mass + (right_logit - peak).exp()
        if with_slope:
            likely = _likely(odds @ (1 / total).to(odds), spare_share * (mass / total).sum())
            pull.mul_(fade[:, None])
            pull += odds.index_select(0, likely).T @ words.index_select(0, likely)
    slope = (pull - mass[:, None] * right) / total[:, None]
    return (total.log() + peak - right_logit).sum(), slope


def _likely(chances: Tensor, spare: Tensor) -> Tensor:
    """Return the words to keep, if the least likely may go until their chances sum to `spare`."""
    rising, words = chances.float().sort()
    dropped = int((rising.cumsum(0) < spare).sum())
    return words[dropped - dropped % ROUND_WORDS :]
