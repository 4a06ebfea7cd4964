"""Free answers, from an untuned vision-language model that is shown the tile."""

from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import Event
from typing import Any

from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TextIteratorStreamer

from navgpt_lite.model.device import pick_device, pick_dtype
from navgpt_lite.model.hub import open_repo
from navgpt_lite.model.weights import load_pretrained
from navgpt_lite.roads.tile import Pixels

DEFAULT_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
REPLY_TOKENS = 256
REMEMBERED_TURNS = 4
REPETITION_PENALTY = 1.1  # small models loop under plain greedy decoding
CUT_SHORT = " [cut short]"


class Vlm:
    """Any of transformers' image-text models, by folder or Hub id. It loads at first need."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or DEFAULT_VLM

    def reply(
        self, image: Pixels | None, turns: Sequence[tuple[str, str]], question: str
    ) -> Generator[str, None, None]:
        """Answer `question` after the latest `turns`. Closing the generator stops the model."""
        processor, model = self._loaded
        texts = [text for turn in turns[-REMEMBERED_TURNS:] for text in turn]
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[i % 2], "content": [{"type": "text", "text": text}]}
            for i, text in enumerate([*texts, question])
        ]
        if image is not None:
            messages[0]["content"].insert(0, {"type": "image", "image": Image.fromarray(image)})
        inputs = processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device, model.dtype)
        pieces = TextIteratorStreamer(
            processor.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        stopped = Event()
        with ThreadPoolExecutor(1) as pool:
            generated = pool.submit(
                model.generate,
                **inputs,
                streamer=pieces,
                do_sample=False,
                max_new_tokens=REPLY_TOKENS,
                repetition_penalty=REPETITION_PENALTY,
                stopping_criteria=[lambda *_, **__: stopped.is_set()],
            )
            generated.add_done_callback(lambda _: pieces.end())  # also if it fails
            try:
                yield next((piece.lstrip() for piece in pieces if piece.strip()), "")
                yield from filter(None, pieces)
            finally:
                stopped.set()
        if generated.result().shape[1] - inputs["input_ids"].shape[1] == REPLY_TOKENS:
            yield CUT_SHORT

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        repo = open_repo(self.name, ("*.json", "*.jinja", "*.txt", "*.model"))
        # A tile is small. Split into parts, it would cost many times as much and show no more.
        processor = AutoProcessor.from_pretrained(repo.folder, do_image_splitting=False)
        options = {"dtype": pick_dtype(pick_device()), "device_map": pick_device()}
        return processor, load_pretrained(AutoModelForImageTextToText, repo, bool, **options)
