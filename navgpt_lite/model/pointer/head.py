"""The pointer head: the language model draws roads with a pen, one token for each vertex.

A token tells the model what lies around the pen. From its hidden state come the weights that score
the cells: those near the pen as the next vertex or, while the pen is up, those of its territory as
a place to begin. One more choice, "stop", ends the stroke or the answer. The same hidden state
gives the attributes of the road that the pen is on.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from more_itertools import chunked
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.model.device import upload
from navgpt_lite.model.encoders.encoder import tile_starts
from navgpt_lite.model.head import DecodeLimits, Features, FeatureShape, Head
from navgpt_lite.model.lm import LanguageModel
from navgpt_lite.model.pointer import losses
from navgpt_lite.model.pointer.decode import BatchDecoder, Pen, within_imagery
from navgpt_lite.model.pointer.features import (
    KEY_WIDTH,
    WIDTH,
    WINDOW,
    Canvas,
    CellProjection,
    Cells,
    Logits,
    PenState,
    add_ink,
    ink_of,
)
from navgpt_lite.model.pointer.postprocess import ProbMap, to_prediction
from navgpt_lite.model.pointer.targets import PointerExample
from navgpt_lite.roads.types import LabelSpec, Prediction, Prompt, Sample

FEATURE_DROPOUT = 0.1
CONTEXT_TOKENS = 256  # after this many, a pen goes on with an empty context
RATE_POWER = 3  # tuned; the rate is judged on the clearest roads, and so comes out too high
SCORE_GAIN = 1 / 4  # of the weights that the language model gives to a cell's features


class PointerHead(Head[PointerExample]):
    def __init__(
        self, shape: FeatureShape, lm: LanguageModel, size_px: int, labels: LabelSpec, stride: int
    ) -> None:
        """In a large image, the encoder's tiles are `stride` patches apart."""
        super().__init__()
        self.labels, self.size_px, self.grid, self.stride = labels, size_px, shape.grid, stride
        self.feature_names = ("patches", "queries") if shape.queries else ("patches",)
        self.prefix_tokens = shape.queries or 1  # without a Q-Former, the mean of the patches
        self.cells = CellProjection(shape)
        self.cell_px = size_px / self.cells.side
        self.projection = nn.Linear(shape.query_width or WIDTH, lm.width)
        self.token = nn.Linear(Canvas.TOKEN_WIDTH + WIDTH, lm.width)
        self.pen = nn.Embedding(len(PenState), lm.width)
        nn.init.normal_(self.pen.weight, std=0.5)
        self.outputs = [KEY_WIDTH, Canvas.STEP_WIDTH, WINDOW, 1, Canvas.START_WIDTH, 1]
        self.choose = _zeros(lm.width, sum(self.outputs))
        self.label_rate = nn.Parameter(torch.zeros(1))
        self.attributes = nn.ModuleList(
            _zeros(lm.width, len(v)) for v in labels.attributes.values()
        )
        self.overpass = _zeros(WIDTH, self.cells.split**2) if labels.overpasses else None
        self.value_weights = [np.ones(len(v), np.float32) for v in labels.attributes.values()]

    def prepare(self, samples: Iterable[Sample]) -> None:
        """Weigh each value by the inverse root of its share, so that rare ones are learned."""
        roads = (road for sample in samples for road in sample.roads)
        counts = Counter(pair for road in roads for pair in road.attributes.items())
        for weights, (name, values) in zip(
            self.value_weights, self.labels.attributes.items(), strict=True
        ):
            roots = np.sqrt([counts[name, value] + 1 for value in values])
            weights[:] = (roots**2).sum() / roots.sum() / roots

    def example(self, sample: Sample, rng: np.random.Generator) -> PointerExample:
        roads = [road.along(road.line / self.cell_px) for road in sample.roads]
        return PointerExample.of(roads, self.cells.side, self.labels, rng)

    def loss(
        self, lm: LanguageModel, features: Features, examples: Sequence[PointerExample]
    ) -> Tensor:
        patches, device = features["patches"], self.label_rate.device
        if self.training:  # by each tile's own seed, so it does not depend on how they are batched
            draws = [np.random.default_rng(e.seed).random(patches.shape[-1]) for e in examples]
            kept = upload(np.greater(draws, FEATURE_DROPOUT), device).to(patches.dtype)
            patches = patches * (kept / (1 - FEATURE_DROPOUT))[:, None, None]
        canvas = self.replay(cells := self.cells(patches), examples)
        prefixes = self.image_tokens(cells, features, self.grid)
        hidden = lm.forward_answers(prefixes, self.tokens(canvas), [e.tokens for e in examples])
        states = np.concatenate([example.moves[:, 0] for example in examples])
        logits = self.logits(canvas, upload(np.flatnonzero(states == PenState.UP), device), hidden)
        rate, overpass = losses.label_rate(self.label_rate), self.overpass_logits(cells)
        return losses.total_loss(canvas, logits, overpass, examples, rate, self.value_weights)

    @property
    def road_odds(self) -> float:
        """What to multiply the odds of a road by, for the roads that the labels lacked."""
        rate = 1 if self.labels.complete else losses.label_rate(self.label_rate).item()
        return rate**-RATE_POWER

    def set_label_rate(self, rate: float) -> None:
        """Replace the learned share of the roads that is labelled."""
        nn.init.constant_(self.label_rate, losses.parameter_of(rate))

    def replay(self, cells: Cells, examples: Sequence[PointerExample]) -> Canvas:
        """Return what the pen would see at each token of `examples`. Its territory is the tile."""
        tiles = np.repeat(np.arange(len(examples)), [example.tokens for example in examples])
        table = np.column_stack([tiles, np.concatenate([example.moves for example in examples])])
        moves = upload(table.astype(np.float32), cells.road.device)
        (tile, state), came_from, at = moves[:, :2].long().unbind(1), moves[:, 2:4], moves[:, 4:6]
        tokens = torch.arange(len(tiles), device=tile.device)
        ink = add_ink(ink_of([e.known for e in examples], cells.road)[tile], tokens, came_from, at)
        # Each tile's ink is lifted above the last's, so that one running maximum serves them all.
        lift = 2 * tile[:, None, None]
        ink = (ink + lift).cummax(0).values.sub_(lift)
        own = cells.road.flatten(1).index_select(0, tile), ink.flatten(1)
        return Canvas(cells, tile, state, came_from, at, ink, tokens, *own)

    def draw(
        self, lm: LanguageModel, features: Features, prompts: Sequence[Prompt], limits: DecodeLimits
    ) -> list[Prediction]:
        """A single tile has one pen, as in training. A larger image has one for each territory."""
        cell_px, odds = self.cell_px, self.road_odds
        cells = within_imagery(self.cells(features["patches"]), prompts, cell_px)
        is_tile = max(cells.patches.shape[1:3]) <= self.grid
        # A territory is about half a tile. It divides the stride, so any window has the same pens.
        halves = self.stride > self.grid // 2 and not self.stride % 2
        side = self.grid if is_tile else self.stride // 2 if halves else self.stride
        known = [[line / cell_px for line in prompt.known] for prompt in prompts]
        decoder = BatchDecoder(cells, known, side * self.cells.split, odds)
        starts = [None if p.start is None else np.divide(p.start, cell_px) for p in prompts]
        pens = decoder.pens(starts)
        prefixes = self.image_tokens(cells, features, side)
        for left in range(limits.max_tokens, 0, -CONTEXT_TOKENS):
            tokens = min(left, CONTEXT_TOKENS)
            for some in chunked([pen for pen in pens if not pen.finished], limits.rows(tokens)):
                self._move_pens(lm, decoder, some, prefixes, tokens)

        overpass = self.overpass_logits(cells)
        return [
            to_prediction(
                [pen for pen in pens if pen.image == image],
                ProbMap(road).with_odds(odds),
                None if overpass is None else ProbMap(overpass[image].sigmoid().cpu().numpy()),
                prompts[image],
                self.labels,
                cell_px,
                self.size_px if is_tile else None,
            )
            for image, road in enumerate(cells.road.sigmoid().cpu().numpy())
        ]

    def _move_pens(
        self,
        lm: LanguageModel,
        decoder: BatchDecoder,
        pens: list[Pen],
        prefixes: Tensor,
        steps: int,
    ) -> None:
        state, device = lm.start_decoding(), prefixes.device
        state(prefixes[upload(np.array([pen.territory for pen in pens]), device)])
        # The head's products are small, and in 16 bits each new number of rows compiles a kernel.
        with torch.autocast(device.type, enabled=False):
            for _ in range(steps):
                canvas, up = decoder.look(pens)
                hidden = state(self.tokens(canvas)[:, None]).float()
                decoder.move(pens, canvas, up, self.logits(canvas, up, hidden))
                going = np.flatnonzero([not pen.finished for pen in pens])
                if not len(going):
                    return
                if len(going) < len(pens):
                    state.keep(upload(going, device))
                    pens = [pens[row] for row in going]

    def image_tokens(self, cells: Cells, features: Features, side: int) -> Tensor:
        """Return (territories, prefix_tokens, width), for territories of `side` patches."""
        means = functional.avg_pool2d(cells.patches.permute(0, 3, 1, 2), side, ceil_mode=True)
        if "queries" not in self.feature_names:
            return self.projection(means.permute(0, 2, 3, 1).flatten(0, 2)[:, None])
        # A territory gets the queries of the tile that it lies in.
        tiles = [
            len(tile_starts(count, self.grid, self.stride)) for count in cells.patches.shape[1:3]
        ]
        y, x = (
            (torch.arange(count, device=means.device) * side // self.stride).clamp(max=limit - 1)
            for count, limit in zip(means.shape[2:], tiles, strict=True)
        )
        queries = self.projection(features["queries"]).unflatten(0, (-1, *tiles))
        return queries[:, y][:, :, x].flatten(0, 2)

    def overpass_logits(self, cells: Cells) -> Tensor | None:
        if self.overpass is None:
            return None
        return self.cells.to_cells(self.overpass(cells.patches))[..., 0].float()

    def tokens(self, canvas: Canvas) -> Tensor:
        features = torch.cat([canvas.token_features(), canvas.patch / 2], dim=1)
        return self.token(features) + self.pen(canvas.pen)

    def logits(self, canvas: Canvas, up: Tensor, hidden: Tensor) -> Logits:
        """`up` has the rows of the pens that are up."""
        hidden = functional.layer_norm(hidden, hidden.shape[-1:])
        query, step, offset, stop, start, end = self.choose(hidden).float().split(self.outputs, 1)
        matches = (canvas.keys @ query[..., None].to(canvas.keys))[..., 0] / KEY_WIDTH**0.5
        steps = offset + matches + SCORE_GAIN * (canvas.step_features() * step[..., None]).sum(1)
        starts = (canvas.start_features(up) * (1 + SCORE_GAIN * start[up, :, None])).sum(1)
        attributes = [linear(hidden) for linear in self.attributes]
        return torch.cat([steps, stop], dim=1), torch.cat([starts, end[up]], dim=1), attributes


def _zeros(inputs: int, outputs: int) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return linear
