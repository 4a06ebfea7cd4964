"""Guesses at how things look, from a vision-language model that is shown the tile."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

from PIL import Image
from transformers import TextIteratorStreamer

from navgpt_lite.errors import UserError, printable
from navgpt_lite.model.device import autocast
from navgpt_lite.model.vlm import VisionLanguageModel, load_vlm
from navgpt_lite.roads.types import Pixels, Predictor

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REPLY_TOKENS = 256
REMEMBERED_TURNS = 4
REPETITION_PENALTY = 1.1  # small models loop under plain greedy decoding
CUT_SHORT = " [cut short]"


class Guesser:
    """The model `name`, or else the road model if it is a whole one. It loads at first need."""

    def __init__(self, name: str | None, model: Predictor) -> None:
        own = None if name else getattr(model, "lm", None)
        self._tuned = own if isinstance(own, VisionLanguageModel) else None
        self.name = self._tuned.repo.name if self._tuned else name or DEFAULT_VLM

    def reply(
        self,
        image: Pixels | None,
        turns: Sequence[tuple[str, str]],
        question: str,
        tuned: bool = True,
    ) -> Generator[str, None, None]:
        """Answer `question` after the latest `turns`. Closing the generator stops the model."""
        vlm = self._loaded
        processor, model = vlm.processor, vlm.model
        mark = f"[A guess by {'tuned ' if tuned and self._tuned else ''}{Path(self.name).name}] "
        texts = [text for turn in turns[-REMEMBERED_TURNS:] for text in turn]
        # Typed text must not pass for the model's own tokens, such as <image>.
        ids = processor.tokenizer(list(map(printable, [*texts, question])))["input_ids"]
        texts = processor.tokenizer.batch_decode(ids, skip_special_tokens=True)
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[i % 2], "content": [{"type": "text", "text": text}]}
            for i, text in enumerate(texts)
        ]
        if image is not None:
            messages[0]["content"].insert(0, {"type": "image", "image": Image.fromarray(image)})
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(vlm.device, vlm.dtype)
        pieces = TextIteratorStreamer(
            processor.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        stopped = Event()
        weights = vlm.untuned() if self._tuned and not tuned else nullcontext()
        with weights, ThreadPoolExecutor(1) as pool:
            generated = pool.submit(
                autocast(vlm.device, vlm.dtype)(model.generate),
                **inputs,
                streamer=pieces,
                do_sample=False,
                max_new_tokens=REPLY_TOKENS,
                repetition_penalty=REPETITION_PENALTY,
                stopping_criteria=[lambda *_, **__: stopped.is_set()],
            )
            generated.add_done_callback(lambda _: pieces.end())  # also if it fails
            try:
                yield mark + next((piece.lstrip() for piece in pieces if piece.strip()), "")
                yield from filter(None, pieces)
            finally:
                stopped.set()
        if generated.result().shape[1] - inputs["input_ids"].shape[1] == REPLY_TOKENS:
            yield CUT_SHORT

    @cached_property
    def _loaded(self) -> VisionLanguageModel:
        try:
            return self._tuned or load_vlm(self.name)
        except (UserError, ImportError) as error:  # some processors need a further package
            raise UserError(f"the vision-language model (--vlm) cannot answer: {error}") from error
