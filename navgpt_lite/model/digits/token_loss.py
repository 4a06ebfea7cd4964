"""Cross-entropy under a frozen output layer, holding the logits of only a few tokens at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from navgpt_lite.model.language.language_model import LanguageModel

CHUNK_LOGITS = 2**23
CHUNK_BYTES = 14 * CHUNK_LOGITS  # in 16 bits, and three 32-bit copies in the backward pass


def token_loss(lm: LanguageModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss of `targets` (tokens,), given the hidden state before each."""
    logits, losses = lm.output_layer(), []
    tokens = max(1, CHUNK_LOGITS // len(lm.output_weight))
    for chunk, wanted in zip(hidden.split(tokens), targets.split(tokens), strict=True):
        leaf = chunk.detach().requires_grad_(chunk.requires_grad)
        loss = functional.cross_entropy(logits(leaf), wanted, reduction="sum")
        if loss.requires_grad:
            # Differentiating now frees the logits. The second term is zero, and has that gradient.
            (grad,) = torch.autograd.grad(loss, leaf)
            loss = loss.detach() + ((chunk - leaf.detach()) * grad).sum()
        losses.append(loss)
    return torch.stack(losses).sum()
