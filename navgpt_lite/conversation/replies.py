"""Free conversation: the untuned language model's reply, a few letters at a time."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import torch
from transformers import RepetitionPenaltyLogitsProcessor

from navgpt_lite.errors import UserError
from navgpt_lite.model.language.prompter import Prompter
from navgpt_lite.model.road_model import RoadModel

CONTEXT_TOKENS = 2048  # or the model's own limit, if lower. The whole of it is read for each reply
REPLY_SHARE = 0.25  # of the context
REPETITION_PENALTY = 1.1  # small models loop under plain greedy decoding
CUT_SHORT = " [cut short]"
NOTE = 'I asked a road detector "{}" about an aerial image, and it answered: {}'
NOTED = "Understood. What would you like to know?"


@dataclass(frozen=True)
class Turn:
    question: str
    answer: str
    about_roads: bool  # False: the untuned model answered


@torch.no_grad()
def reply(model: RoadModel, turns: Sequence[Turn], question: str) -> Generator[str, None, None]:
    """Answer `question` in the light of the earlier `turns`."""
    with model.untuned() as lm:
        stream = lm.stream()
    context_tokens = min(lm.context_tokens, CONTEXT_TOKENS)
    reply_tokens = int(context_tokens * REPLY_SHARE)
    unread = recent_ids(lm.prompter, turns, question, context_tokens - reply_tokens)
    penalize, stops = RepetitionPenaltyLogitsProcessor(REPETITION_PENALTY), lm.stop_ids
    stop_text = lm.prompter.stop_text

    tokens: list[int] = []
    text = said = ""
    for _ in range(reply_tokens):
        # LoRA is off for one step at a time, so a reply that is abandoned cannot leave it off.
        with model.untuned():
            logits = stream(lm.embed(unread)[None]).to(lm.dtype) @ lm.output_weight.T
        so_far = torch.tensor([tokens], dtype=torch.long, device=logits.device)
        unread = [int(penalize(so_far, logits.float()).argmax())]
        if unread[0] in stops:
            break
        tokens += unread
        text = lm.tokenizer.decode(tokens, skip_special_tokens=True).lstrip()
        if stop_text and stop_text in text:
            text = text.partition(stop_text)[0]
            break
        # Hold back half a character, and what may become the stop text.
        settled = text.rstrip(f"\N{REPLACEMENT CHARACTER} \n{stop_text or ''}")
        if len(settled) > len(said):
            yield settled[len(said) :]
            said = settled
    else:
        text += CUT_SHORT
    if rest := text.rstrip()[len(said) :]:
        yield rest


def recent_ids(
    prompter: Prompter, turns: Sequence[Turn], question: str, max_tokens: int
) -> list[int]:
    """Return the prompt with as many of the latest turns as fit."""
    fitting = prompter.ids([question])
    if len(fitting) > max_tokens:
        raise UserError(
            f"that question takes {len(fitting)} tokens, and {max_tokens} fit. Shorten it."
        )
    for count in range(1, len(turns) + 1):
        ids = prompter.ids([*_messages(turns[-count:]), question])
        if len(ids) > max_tokens:
            break
        fitting = ids
    return fitting


def _messages(turns: Sequence[Turn]) -> list[str]:
    # Shown captions as its own words, a small model answers anything with an invented one.
    notes = [NOTE.format(turn.question, turn.answer) for turn in turns if turn.about_roads]
    talk = [text for turn in turns if not turn.about_roads for text in (turn.question, turn.answer)]
    return ["\n".join(notes), NOTED, *talk] if notes else talk
