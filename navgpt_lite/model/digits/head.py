"""The paper's head: one linear projection into the language model, which writes the caption.

A sequence is the image tokens, the prompt, the caption and the stop token. The image comes before
BOS because that is where a stock BLIP-2 processor puts it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from navgpt_lite.model.digits.grammar import Answer, Grammar
from navgpt_lite.model.digits.token_loss import token_loss
from navgpt_lite.model.head import Features, FeatureShape, Head
from navgpt_lite.recipe import ModelRecipe
from navgpt_lite.roads.captions import write_caption
from navgpt_lite.roads.prediction import Prediction
from navgpt_lite.roads.sample import Sample

if TYPE_CHECKING:
    from navgpt_lite.model.language.language_model import LanguageModel

QUESTIONS = {
    "coords": "Find the roads in this aerial image and give their image coordinates.",
    "presence": "Is there a road in this aerial image?",
}
POOLED_GRID = 6  # a plain ViT gives about as many image tokens as a Q-Former's 32
MIN_ROAD_TOKENS = 8  # four numbers and the marks after each


@dataclass(frozen=True)
class DigitsExample:
    answer: list[int]  # the caption and the stop token

    @property
    def tokens(self) -> int:
        return len(self.answer)


class DigitsHead(Head[DigitsExample]):
    def __init__(self, recipe: ModelRecipe, shape: FeatureShape, lm: "LanguageModel", size_px: int):
        super().__init__()
        self.task = recipe.task
        self.prompt_text = lm.prompter.text(QUESTIONS[recipe.task])
        self.prompt = lm.prompter.encode(self.prompt_text)
        self.stop = lm.stop_ids[0]
        self.grid = min(shape.grid, POOLED_GRID)
        self.feature_names = ("queries",) if shape.queries else ("patches",)
        self.prefix_tokens = (shape.queries or self.grid**2) + len(self.prompt)
        self.projection = nn.Linear(shape.query_width if shape.queries else shape.width, lm.width)
        max_roads = recipe.max_tokens // MIN_ROAD_TOKENS if recipe.task == "coords" else 0
        self.grammar = Grammar(lm.tokenizer, size_px, max_roads)

    def example(self, sample: Sample, rng: np.random.Generator) -> DigitsExample:
        text = write_caption(sample if self.task == "coords" else Sample([], sample.has_road))
        return DigitsExample([*self.grammar.encode(text), self.stop])

    def prefix(self, lm: "LanguageModel", features: Features) -> Tensor:
        """Return what the model reads before it answers: (tiles, prefix_tokens, width)."""
        image = features[self.feature_names[0]].to(self.projection.weight)
        if self.feature_names == ("patches",):
            pooled = functional.adaptive_avg_pool2d(image.permute(0, 3, 1, 2), self.grid)
            image = pooled.flatten(2).transpose(1, 2)
        prompt = lm.embed(self._ids(self.prompt)).expand(len(image), -1, -1)
        return torch.cat([self.projection(image).to(prompt.dtype), prompt], dim=1)

    def loss(
        self, lm: "LanguageModel", features: Features, examples: Sequence[DigitsExample]
    ) -> Tensor:
        fed = lm.embed(self._ids([token for one in examples for token in one.answer[:-1]]))
        pairs = zip(
            self.prefix(lm, features), fed.split([one.tokens - 1 for one in examples]), strict=True
        )
        lengths = [self.prefix_tokens + one.tokens - 1 for one in examples]
        hidden = lm.forward_packed(torch.cat([part for pair in pairs for part in pair]), lengths)

        # Answer tokens are found by place, never by id, so a stop token that is also pad counts.
        ends = zip(accumulate(lengths), examples, strict=True)
        places = [place for end, one in ends for place in range(end - one.tokens, end)]
        targets = self._ids([token for one in examples for token in one.answer])
        return token_loss(hidden[self._ids(places)], lm.output_weight, targets)

    @torch.no_grad()
    def decode(self, lm: "LanguageModel", features: Features, max_tokens: int) -> list[Prediction]:
        vocabulary = sorted(self.grammar.vocabulary)
        column = {token: index for index, token in enumerate(vocabulary)}
        weight = lm.output_weight[self._ids(vocabulary)].float()

        state, prefix = lm.start_decoding(), self.prefix(lm, features)
        answers = rows = [Answer(self.grammar, max_tokens) for _ in prefix]
        hidden, read = state(prefix), 0
        while True:
            with torch.autocast(hidden.device.type, enabled=False):
                logits = functional.linear(hidden.float(), weight).cpu().numpy()
            for answer, scores in zip(rows, logits, strict=True):
                if len(answer.tokens) == read:
                    answer.choose(scores[[column[token] for token in answer.allowed]])
            going = [row for row, answer in enumerate(rows) if answer.allowed]
            if not going:
                return [answer.prediction() for answer in answers]
            if len(going) < len(rows):
                state.keep(self._ids(going))
                rows = [rows[row] for row in going]
            # Rows advance together to the next choice that any of them has, so none is padded.
            start, read = read, min(len(answer.tokens) for answer in rows)
            hidden = state(lm.embed(self._ids([answer.tokens[start:read] for answer in rows])))

    def _ids(self, ids: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long, device=self.projection.weight.device)
