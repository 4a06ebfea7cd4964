"""The paper's head: one linear projection into the language model, which writes the caption.

A sequence is the image tokens, the prompt, the caption and the stop token. The image comes before
BOS because that is where a stock BLIP-2 processor puts it.

A caption is a row of pieces, each tokenized alone:

    Found 1 road. Image coordinates are as follows: [[(|219,| 114), (|283,| 271)]]

The choices for each piece form a tree of tokens, and an answer is a walk through one tree after
another. So every answer parses, lies inside the tile and lists as many roads as it counts. Each
caption has one spelling, the one that training saw, which leaves many tokens with no alternative.
"""

import re
from abc import abstractmethod
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.errors import UserError
from navgpt_lite.model.device import upload
from navgpt_lite.model.head import DecodeLimits, Features, FeatureShape, Head
from navgpt_lite.model.hub import open_file
from navgpt_lite.model.lm import LanguageModel, OutputLayer
from navgpt_lite.model.weights import read_tensors
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import NO_ROADS, ROAD_FOUND, write_caption
from navgpt_lite.roads.types import Prediction, Prompt, Road, Sample

CHUNK_LOGITS = 2**23
LOGIT_BYTES = 14  # at most: in 16 bits, and three 32-bit copies in the backward pass
QUESTIONS = {
    "coords": "Find the roads in this aerial image and give their image coordinates.",
    "presence": "Is there a road in this aerial image?",
}
POOLED_GRID = 6  # a plain ViT gives about as many image tokens as a Q-Former's 32
MIN_ROAD_TOKENS = 8  # four numbers and the marks after each

# A token leads to the tree of tokens that may follow it, or to what the finished piece means.
Tree = dict[int, Any]
# Yields the tokens allowed next and is sent the one chosen.
Walk = Generator[list[int], int, Any]

NEXT_VERTEX, NEXT_ROAD, LAST_ROAD = "), (", ")], [(", ")]]"
PIECE_END = re.compile(r"(?<=\()|(?<=\d,)")
# Put before a piece so that sentencepiece adds no leading space. It merges with nothing.
ANCHOR = "\N{SECTION SIGN}"
STUB = Road(np.zeros((2, 2)))


class Grammar:
    """The captions of tiles of `size_px` with at most `max_roads`; with 0, only presence."""

    def __init__(self, tokenizer: Any, size_px: int, max_roads: int, lead: str = ""):
        """`lead` is spelled before each caption, as part of its first piece."""
        self._tokenizer, self._lead = tokenizer, lead
        self._spellings: dict[str, list[int]] = {}
        self._anchor_tokens = len(tokenizer.encode(ANCHOR, add_special_tokens=False))
        self.vocabulary: set[int] = set()
        self.lists_roads = max_roads > 0

        sample = write_caption(Sample([STUB] * 2))
        if str(tokenizer.decode(self.encode(sample))).strip() != sample:
            raise UserError(
                f"the tokenizer of {tokenizer.name_or_path} cannot spell {sample!r}. "
                "Choose another language model, or set model.head=pointer."
            )
        one, two = (PIECE_END.split(text)[0] for text in (write_caption(Sample([STUB])), sample))
        openings = [NO_ROADS, one if self.lists_roads else ROAD_FOUND]
        openings += [two.replace("2", str(count)) for count in range(2, max_roads + 1)]
        self.no_roads = self.encode(openings[0])
        self.openings = self._tree(
            (lead + opening, count) for count, opening in enumerate(openings)
        )
        pixels = range(size_px if self.lists_roads else 0)
        self.xs = self._tree((f"{ANCHOR}{x},", x) for x in pixels)
        # By how the road may end after this vertex. After its first, it can only go on.
        self.ys = {
            close: self._tree(
                (f"{ANCHOR} {y}{end}", (y, end)) for y in pixels for end in {NEXT_VERTEX, close}
            )
            for close in (NEXT_VERTEX, NEXT_ROAD, LAST_ROAD)
        }

    def encode(self, caption: str) -> list[int]:
        """Return the tokens of a caption in the form that `write_caption` gives."""
        opening, *rest = PIECE_END.split(caption)
        pieces = [self._lead + opening, *(ANCHOR + piece for piece in rest)]
        return [token for piece in pieces for token in self._spell(piece)]

    def _spell(self, piece: str) -> list[int]:
        if piece not in self._spellings:
            tokens = self._tokenizer.encode(piece, add_special_tokens=False)
            self._spellings[piece] = tokens[self._anchor_tokens * piece.startswith(ANCHOR) :]
        return self._spellings[piece]

    def _tree(self, pieces: Iterable[tuple[str, object]]) -> Tree:
        root: Tree = {}
        for piece, meaning in pieces:
            *path, last = tokens = self._spell(piece)
            self.vocabulary.update(tokens)
            node = root
            for token in path:
                node = node.setdefault(token, {})
            node[last] = meaning
        return root


class CaptionWriter:
    """One caption as it is written. Tokens with no alternative are added without being asked."""

    def __init__(self, grammar: Grammar, max_tokens: int):
        self.tokens: list[int] = []
        self.allowed: list[int] = []  # the choices for the next token; empty once it has ended
        self._max_tokens = max_tokens
        self._complete = False
        self._no_roads = grammar.no_roads
        self._roads: list[list[tuple[int, int]]] = []
        self._probs: list[float] = []  # of each choice, among those allowed
        self._walk = self._caption(grammar)
        self._offer(next(self._walk))

    def choose(self, logits: NDArray[np.float32]) -> None:
        """Take the likeliest of `allowed`, given their logits."""
        best = int(logits.argmax())
        self._probs.append(float(1 / np.exp(logits - logits[best]).sum()))
        self._offer(self._add(self.allowed[best]))

    def prediction(self) -> Prediction:
        """Return the roads. If the answer was cut short, those of its finished vertices."""
        # The first choice is whether there is a road. Later ones only doubt the exact pixel.
        roads = [Road(np.array(r, float), self._probs[0]) for r in self._roads if len(r) > 1]
        has_road = self.tokens != self._no_roads[: len(self.tokens)]
        return Prediction(roads, has_road and not roads, self._complete)

    def _add(self, token: int) -> list[int]:
        self.tokens.append(token)
        return self._walk.send(token)

    def _offer(self, allowed: list[int]) -> None:
        while len(allowed) == 1 and len(self.tokens) < self._max_tokens:
            allowed = self._add(allowed[0])
        self._complete = not allowed
        self.allowed = allowed if len(self.tokens) < self._max_tokens else []

    def _caption(self, grammar: Grammar) -> Walk:
        count = yield from _descend(grammar.openings)
        for left in reversed(range(count if grammar.lists_roads else 0)):
            self._roads.append(road := [])
            end = close = NEXT_VERTEX
            while end == NEXT_VERTEX:
                x = yield from _descend(grammar.xs)
                y, end = yield from _descend(grammar.ys[close])
                road.append((x, y))
                close = NEXT_ROAD if left else LAST_ROAD
        yield []


def _descend(node: Any) -> Walk:
    while isinstance(node, dict):
        # In order, so that a tie goes to the lowest id, as it does in an argmax.
        node = node[(yield sorted(node))]
    return node


@dataclass(frozen=True)
class CaptionExample:
    answer: list[int]  # the caption and the stop token

    @property
    def tokens(self) -> int:
        return len(self.answer)


class CaptionHead(Head[CaptionExample]):
    """Asks one question, and writes its answer under the caption grammar."""

    def __init__(self, recipe: ModelRecipe, lm: LanguageModel, size_px: int, lead: str = ""):
        super().__init__()
        self.task, self.stop = recipe.task, lm.prompter.stop_ids[0]
        self.prompt_text = lm.prompter.text(QUESTIONS[recipe.task])
        max_roads = recipe.max_tokens // MIN_ROAD_TOKENS if recipe.task == "coords" else 0
        self.grammar = Grammar(lm.tokenizer, size_px, max_roads, lead)

    def example(self, sample: Sample, rng: np.random.Generator) -> CaptionExample:
        text = write_caption(sample if self.task == "coords" else Sample([], sample.has_road))
        return CaptionExample([*self.grammar.encode(text), self.stop])

    def draw(
        self, lm: LanguageModel, features: Features, prompts: Sequence[Prompt], limits: DecodeLimits
    ) -> list[Prediction]:
        """Most answers are far below the limit, so each is given room for a third of it."""
        rows = limits.rows(limits.max_tokens // 3)
        parts = zip(*(values.split(rows) for values in features.values()), strict=True)
        batches = (dict(zip(features, part, strict=True)) for part in parts)
        return [answer for some in batches for answer in self.decode(lm, some, limits.max_tokens)]

    @abstractmethod
    def decode(self, lm: LanguageModel, features: Features, max_tokens: int) -> list[Prediction]:
        """Answer all these tiles together."""


class DigitsHead(CaptionHead):
    def __init__(self, recipe: ModelRecipe, shape: FeatureShape, lm: LanguageModel, size_px: int):
        super().__init__(recipe, lm, size_px)
        self.prompt = lm.prompter.encode(self.prompt_text)
        self.grid = min(shape.grid, POOLED_GRID)
        self.feature_names = ("queries",) if shape.queries else ("patches",)
        self.prefix_tokens = (shape.queries or self.grid**2) + len(self.prompt)
        self.projection = nn.Linear(shape.query_width if shape.queries else shape.width, lm.width)

    def prefix(self, lm: LanguageModel, features: Features) -> Tensor:
        """Return what the model reads before it answers: (tiles, prefix_tokens, width)."""
        image = features[self.feature_names[0]].to(self.projection.weight)
        if self.feature_names == ("patches",):
            image = pool_grid(image, self.grid)
        prompt = lm.embed(self.prompt).expand(len(image), -1, -1)
        return torch.cat([self.projection(image).to(prompt.dtype), prompt], dim=1)

    def loss(
        self, lm: LanguageModel, features: Features, examples: Sequence[CaptionExample]
    ) -> Tensor:
        # The prompt's last token predicts the answer's first, and the stop token is never read.
        inputs = lm.embed([t for one in examples for t in (self.prompt[-1], *one.answer[:-1])])
        counts = [one.tokens for one in examples]
        hidden = lm.forward_answers(self.prefix(lm, features)[:, :-1], inputs, counts)
        targets = _ids(lm, [token for one in examples for token in one.answer])
        return token_loss(lm.output_layer(), lm.config.vocab_size, hidden, targets)

    @torch.no_grad()
    def decode(self, lm: LanguageModel, features: Features, max_tokens: int) -> list[Prediction]:
        vocabulary = sorted(self.grammar.vocabulary)
        column = {token: index for index, token in enumerate(vocabulary)}
        output_layer = lm.output_layer(_ids(lm, vocabulary))

        state, prefix = lm.start_decoding(), self.prefix(lm, features)
        answers = rows = [CaptionWriter(self.grammar, max_tokens) for _ in prefix]
        hidden, read = state(prefix), 0
        while True:
            logits = output_layer(hidden).cpu().numpy()
            for answer, scores in zip(rows, logits, strict=True):
                if len(answer.tokens) == read:
                    answer.choose(scores[[column[token] for token in answer.allowed]])
            going = [row for row, answer in enumerate(rows) if answer.allowed]
            if not going:
                return [answer.prediction() for answer in answers]
            if len(going) < len(rows):
                state.keep(_ids(lm, going))
                rows = [rows[row] for row in going]
            # Rows advance together to the next choice that any of them has, so none is padded.
            start, read = read, min(len(answer.tokens) for answer in rows)
            hidden = state(lm.embed([answer.tokens[start:read] for answer in rows]))


def _ids(lm: LanguageModel, ids: ArrayLike) -> Tensor:
    return upload(np.asarray(ids, int), lm.device)


def pool_grid(patches: Tensor, side: int) -> Tensor:
    """Average (tiles, rows, columns, width) into (tiles, side * side, width), in reading order."""
    # Apple's GPUs can pool only sizes that divide.
    grids = (patches.cpu() if patches.is_mps else patches).permute(0, 3, 1, 2)
    return functional.adaptive_avg_pool2d(grids, side).flatten(2).mT.to(patches.device)


def token_loss(
    output_layer: OutputLayer, vocab_size: int, hidden: Tensor, targets: Tensor
) -> Tensor:
    """Return the summed loss of `targets` (tokens,), given the hidden state before each."""
    losses, tokens = [], max(1, CHUNK_LOGITS // vocab_size)
    for chunk, wanted in zip(hidden.split(tokens), targets.split(tokens), strict=True):
        logits = output_layer(leaf := chunk.detach().requires_grad_(chunk.requires_grad))
        # Cross-entropy and its gradient, from one softmax. Summing the wrong tokens' probs keeps
        # both precise in bfloat16 when the right one's is near 1. float16 would underflow.
        probs = logits.detach().softmax(1, torch.promote_types(logits.dtype, torch.bfloat16))
        at_wanted = torch.arange(len(wanted), device=wanted.device), wanted
        right = probs[at_wanted].float().clamp(min=1e-30)
        wrong = probs.index_put_(at_wanted, probs.new_zeros(len(wanted))).sum(1)
        loss = (wrong / right).log1p().sum()
        if logits.requires_grad:
            # Differentiating now frees the logits. The second term is zero, and has that gradient.
            (grad,) = torch.autograd.grad(logits, leaf, probs.index_put_(at_wanted, -wrong))
            loss = loss + ((chunk - leaf.detach()) * grad).sum()
        losses.append(loss)
    return torch.stack(losses).sum()


def start_from_minigpt4(projection: Any, source: str) -> None:
    repo, filename = open_file(source)
    found = read_tensors(repo.file(filename))
    try:
        projection.load_state_dict({n: found[f"llama_proj.{n}"] for n in ("weight", "bias")})
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"{source} has no llama_proj.weight of the size {tuple(projection.weight.shape)} that "
            "these base models need. Give the MiniGPT-4 checkpoint that was made for them."
        ) from error
