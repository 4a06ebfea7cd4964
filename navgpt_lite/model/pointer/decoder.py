"""Greedy decoding for the pointer head: a pen for each tile, moved by the model's choices."""

from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from navgpt_lite.model.pointer.canvas import Canvas, ink_of
from navgpt_lite.model.pointer.cells import Cells, confidence
from navgpt_lite.model.pointer.strokes import OFF_TILE, Pen
from navgpt_lite.roads.geometry import canonical
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.repair import connect
from navgpt_lite.roads.road import Road

Point = list[float]

STOP_CHANCE = 0.5
END_CHANCE = 0.75  # a doubtful road is drawn: its low confidence tells, where its absence would not
FRESH_INK = 0.4  # a stroke begins only where there is less ink than this
RETRACED_INK = 0.75  # three vertices in a row on this much ink end a stroke, so none circles
SNAP_CELLS = 1.5
LEAST_CONFIDENCE = 0.2


@dataclass
class Hand:
    """One tile's strokes so far."""

    pen: Pen = Pen.UP
    came_from: Point = field(default_factory=OFF_TILE.tolist)
    at: Point = field(default_factory=OFF_TILE.tolist)
    strokes: list[list[Point]] = field(default_factory=list)
    returned: bool = False
    on_ink: int = 0  # how many vertices in a row fell on lines already drawn
    finished: bool = False

    def move(self, point: Point, stop: bool, ink: float) -> None:
        if self.pen == Pen.UP:
            self.finished = stop
            self.strokes.append([point])
            self.pen, self.came_from, self.at = Pen.DOWN, point, point
            self.returned, self.on_ink = False, 0
            return
        stroke = self.strokes[-1]
        self.on_ink = self.on_ink + 1 if ink > RETRACED_INK else 0
        if not stop and self.on_ink < 3:
            stroke.append(point)
            self.pen, self.came_from, self.at = Pen.MOVED, self.at, point
        elif not self.returned:
            stroke.reverse()
            self.pen, self.came_from, self.at = Pen.RETURNED, stroke[-2:][0], stroke[-1]
            self.returned, self.on_ink = True, 0
        else:
            self.pen, self.came_from = Pen.UP, self.at


class Pens:
    """The hands of a batch. `canvas` has a row for each one that has not finished."""

    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.hands = [Hand() for _ in cells.road]
        along = torch.arange(cells.road.shape[-1]).to(cells.road) + 0.5
        self.centres = torch.cartesian_prod(along, along).flip(1)
        self._look(torch.arange(len(self.hands), device=cells.road.device), cells.road * 0)

    def move(self, steps: Tensor, starts: Tensor) -> Tensor:
        """Follow the logits for `canvas`, and return the rows of it that go on."""
        canvas, side = self.canvas, self.canvas.side
        up, rows = canvas.pen == Pen.UP, torch.arange(len(steps), device=steps.device)

        stop = steps.softmax(1)[:, -1] > STOP_CHANCE
        point = _peak(steps[:, :-1], canvas.centres).clamp(0, side)
        starts[:, :-1].masked_fill_(canvas.ink[up].flatten(1) > FRESH_INK, -1e9)
        stop[up] = starts.softmax(1)[:, -1] > END_CHANCE
        point[up] = _peak(starts[:, :-1], self.centres.expand(len(starts), -1, -1))

        x, y = point.long().clamp(max=side - 1).T
        hands = [self.hands[tile] for tile in canvas.tile.tolist()]
        moves = zip(point.tolist(), stop.tolist(), canvas.ink[rows, y, x].tolist(), strict=True)
        for hand, move in zip(hands, moves, strict=True):
            hand.move(*move)
        going = rows[[not hand.finished for hand in hands]]
        self._look(canvas.tile[going], canvas.ink[going])
        return going

    def drawings(self, size_px: int) -> list[Prediction]:
        chances = self.cells.road.sigmoid().cpu().numpy()
        return [_drawing(*pair, size_px) for pair in zip(self.hands, chances, strict=True)]

    def _look(self, tiles: Tensor, ink: Tensor) -> None:
        hands = [self.hands[tile] for tile in tiles.tolist()]
        pen = tiles.new_tensor([hand.pen for hand in hands])
        points = ink.new_tensor([(hand.came_from, hand.at) for hand in hands]).view(-1, 2, 2)
        came_from, at = points.unbind(1)
        ink = torch.maximum(ink, ink_of(came_from, at, ink.shape[-1]))
        self.canvas = Canvas(self.cells, tiles, pen, came_from, at, ink)


def _peak(logits: Tensor, centres: Tensor) -> Tensor:
    """Return each row's best point, placed within its cell by the chances of the cells around."""
    best = centres.take_along_dim(logits.argmax(1)[:, None, None], 1)
    near = logits.masked_fill((centres - best).abs().amax(-1) > 1, -torch.inf)
    return (near.softmax(1)[..., None] * centres).sum(1)


def _drawing(hand: Hand, chances: np.ndarray, size_px: int) -> Prediction:
    cell_px = size_px / len(chances)
    strokes = [np.array(stroke) * cell_px for stroke in hand.strokes if len(stroke) > 1]
    strokes = list(compress(strokes, confidence(strokes, chances, size_px) >= LEAST_CONFIDENCE))
    roads = canonical(connect(strokes, SNAP_CELLS * cell_px), size_px)
    sure = confidence(roads, chances, size_px).tolist()
    return Prediction(list(map(Road, roads, sure)), complete=hand.finished)
