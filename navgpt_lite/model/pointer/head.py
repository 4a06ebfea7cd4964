"""The pointer head: the language model draws roads with a pen, one token for each vertex.

A token tells the model what lies around the pen. From its hidden state come the weights that score
the cells: those near the pen as the next vertex or, while the pen is up, all of them as a place to
begin. One more choice, "stop", ends the stroke or the answer.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.model.head import Features, FeatureShape, Head
from navgpt_lite.model.language.language_model import LanguageModel
from navgpt_lite.model.pointer.canvas import WINDOW, Canvas, ink_of
from navgpt_lite.model.pointer.cells import KEY_WIDTH, WIDTH, CellProjection, Cells, road_loss
from navgpt_lite.model.pointer.decoder import Pens
from navgpt_lite.model.pointer.strokes import Moves, Pen, plan_moves
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.sample import Sample

IMAGE_GRID = 3  # without a Q-Former, the image tokens are the patches pooled to this grid
ROAD_LOSS_WEIGHT = 0.3


class PointerHead(Head[Moves]):
    def __init__(
        self, recipe: ModelRecipe, shape: FeatureShape, lm: LanguageModel, size_px: int
    ) -> None:
        super().__init__()
        self.size_px = size_px
        self.feature_names = ("patches", "queries") if shape.queries else ("patches",)
        self.prefix_tokens = shape.queries or IMAGE_GRID**2
        self.cells = CellProjection(shape)
        self.projection = nn.Linear(shape.query_width or WIDTH, lm.width)
        self.sight = nn.Linear(Canvas.SIGHT_WIDTH + WIDTH, lm.width)
        self.pen = nn.Embedding(len(Pen), lm.width)
        nn.init.normal_(self.pen.weight, std=0.5)
        self.outputs = [KEY_WIDTH, Canvas.STEP_WIDTH, WINDOW, 1, Canvas.START_WIDTH, 1]
        self.choose = nn.Linear(lm.width, sum(self.outputs))
        nn.init.zeros_(self.choose.weight)
        nn.init.zeros_(self.choose.bias)

    def example(self, sample: Sample, rng: np.random.Generator) -> Moves:
        return plan_moves(
            [road.line * (self.cells.side / self.size_px) for road in sample.roads], rng
        )

    def loss(self, lm: LanguageModel, features: Features, examples: Sequence[Moves]) -> Tensor:
        cells = self.cells(features["patches"], [moves.seed for moves in examples])
        side = self.cells.side
        pen, came_from, at, target = (
            torch.from_numpy(np.concatenate(column)).to(cells.road.device)
            for column in zip(
                *((m.pen, m.came_from, m.at, m.target) for m in examples), strict=True
            )
        )
        counts = [moves.tokens for moves in examples]
        ink = ink_of(came_from, at, side)
        for tile_ink in ink.split(counts):
            for before, now in pairwise(tile_ink):
                torch.maximum(before, now, out=now)
        tile = torch.repeat_interleave(torch.tensor(counts, device=pen.device))
        canvas = Canvas(cells, tile, pen, came_from, at, ink)

        pairs = zip(self._image(cells, features), self._tokens(canvas).split(counts), strict=True)
        lengths = [self.prefix_tokens + count for count in counts]
        hidden = lm.forward_packed(torch.cat([part for pair in pairs for part in pair]), lengths)
        hidden = torch.cat([tokens[self.prefix_tokens :] for tokens in hidden.split(lengths)])
        steps, starts = self._logits(canvas, hidden)

        stop = (target[:, :1] < -1).float()
        step_targets = torch.cat([canvas.target(target) * (1 - stop), stop], dim=1)
        start_targets = np.stack([_spread(points, side) for m in examples for points in m.undrawn])
        down = pen != Pen.UP
        return (
            functional.cross_entropy(steps[down], step_targets[down], reduction="sum")
            + functional.cross_entropy(starts, starts.new_tensor(start_targets), reduction="sum")
            + ROAD_LOSS_WEIGHT * road_loss(cells, [moves.roads for moves in examples])
        )

    def decode(self, lm: LanguageModel, features: Features, max_tokens: int) -> list[Prediction]:
        cells = self.cells(features["patches"])
        pens, stream = Pens(cells), lm.start_decoding()
        stream(self._image(cells, features))
        # The head's products are small, and in 16 bits each new number of rows compiles a kernel.
        with torch.autocast(cells.road.device.type, enabled=False):
            for _ in range(max_tokens):
                canvas = pens.canvas
                hidden = stream(self._tokens(canvas)[:, None]).float()
                going = pens.move(*self._logits(canvas, hidden))
                if not len(going):
                    break
                if len(going) < len(canvas.tile):
                    stream.keep(going)
        return pens.drawings(self.size_px)

    def _image(self, cells: Cells, features: Features) -> Tensor:
        if "queries" in self.feature_names:
            return self.projection(features["queries"])
        pooled = functional.adaptive_avg_pool2d(cells.patches.permute(0, 3, 1, 2), IMAGE_GRID)
        return self.projection(pooled.flatten(2).transpose(1, 2))

    def _tokens(self, canvas: Canvas) -> Tensor:
        x, y = (canvas.at.long().clamp(0, canvas.side - 1) // self.cells.split).T
        patch = canvas.cells.patches[canvas.tile, y, x]
        return self.sight(torch.cat([canvas.sight(), patch / 2], dim=1)) + self.pen(canvas.pen)

    def _logits(self, canvas: Canvas, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits over each token's window, and over the tile where the pen is up.

        The last column of both is "stop".
        """
        chosen = self.choose(functional.layer_norm(hidden, hidden.shape[-1:])).float()
        query, step, offset, stop, start, end = chosen.split(self.outputs, dim=1)
        matches = (canvas.keys @ query[..., None].to(canvas.keys))[..., 0] / KEY_WIDTH**0.5
        steps = offset + matches + (canvas.steps() * step[..., None]).sum(1) / 4
        up = canvas.pen == Pen.UP
        starts = (canvas.starts(up) * (1 + start[up, :, None] / 4)).sum(1)
        return torch.cat([steps, stop], dim=1), torch.cat([starts, end[up]], dim=1)


def _spread(points: np.ndarray, side: int) -> np.ndarray:
    """Return an even chance for each of `points`, by cell; "stop" if there are none."""
    x, y = points.astype(int).clip(0, side - 1).T
    counts = np.bincount(y * side + x if len(points) else [side**2], minlength=side**2 + 1)
    return counts / counts.sum()
