"""A line and the query before it become queries: SmolLM2-135M with a LoRA that ships here.

The likeliest reading that passes the grammar and the guards is used, unless it has a close rival.
"""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from navgpt_lite.conversation.guards import as_typed, stands_alone, unused_words, with_file_or_unit
from navgpt_lite.conversation.query import Query, parse
from navgpt_lite.errors import UserError
from navgpt_lite.model.device import pick_device, pick_dtype
from navgpt_lite.model.hub import open_repo
from navgpt_lite.model.weights import load_pretrained, read_tensors
from navgpt_lite.terminal import log

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
WEIGHTS = Path(__file__).with_name("parser.safetensors")
MAX_CHARACTERS, MAX_TOKENS = 500, 120  # of a line, and of its reading
BEAMS = 5
MIN_PROB, MIN_ANSWERED = 0.02, 0.3  # of any reading, and of one that is answered
MIN_SHARE = 0.6  # of the probability of all that pass the guards: a wrong answer is worse than none
HARMLESS = "cannot|unclear|about|help|thanks|manual|edit"  # these may have rivals
WITHOUT_MODEL = {  # all that is read if the base model cannot be had
    r"(is there a|(are there )?any) (road|street)s?( here)?": "any roads",
    r"how many( roads| streets)?( are there)?": "count roads",
    r"where( are they| are the roads)?": "list roads",
    r"(why|describe|tell me a) .*": "general",
}


class Parser:
    def read(self, line: str, previous: str, names: Iterable[str] = ()) -> list[Query]:
        """Return what a line asks. `names` are those of the known map, as the line spells them."""
        if len(line) > MAX_CHARACTERS:
            raise UserError(f"a line has at most {MAX_CHARACTERS} characters. Shorten it.")
        with suppress(ValueError):  # a selection that is typed as a query needs no reading
            if all(query.steps for query in parse(line)):
                return parse(line)
        line = marked(line, names)
        previous = "" if stands_alone(line, previous) else previous
        passed: dict[str, float] = {}
        refusal = None
        for text, prob in self.readings(previous, line):
            with suppress(ValueError):
                reading = with_file_or_unit(text.strip().lower(), line)
                reading = as_typed(reading, f"{line} {previous}")
                if not (unused := unused_words(reading, line, previous)):
                    passed[reading] = passed.get(reading, 0) + prob
                elif not (passed or refusal):
                    refusal = [Query("cannot", argument=", ".join(unused), text="unclear")]
        if not passed:
            return refusal or parse("unclear")
        best = next(iter(passed))
        alike = sum(prob for one, prob in passed.items() if _subject(one) == _subject(best))
        if alike >= max(MIN_ANSWERED, MIN_SHARE * sum(passed.values())) or re.match(HARMLESS, best):
            return parse(best)
        is_typable = all(query.steps for query in parse(best))
        return [Query("doubt" if is_typable else "unclear", argument=best, text="unclear")]

    @torch.inference_mode()
    def readings(self, previous: str, line: str) -> list[tuple[str, float]]:
        """Return the readings that a beam search finds, likeliest first, with their probability."""
        if self.model is None:
            plain = line.lower().strip("?.! ")
            return [(WITHOUT_MODEL[one], 1) for one in WITHOUT_MODEL if re.fullmatch(one, plain)]
        (tokenizer, lm), text, cache = self.model, prompt(previous, line), DynamicCache()
        inputs, finished = tokenizer([text])["input_ids"], {}
        beams: list[tuple[list[int], float, int]] = [([], 1, 0)]  # tokens, probability, cache row
        while beams and len(beams[0][0]) < MAX_TOKENS:
            # The cache's keyword differs between versions of transformers, but not its place.
            output = lm(torch.tensor(inputs).to(lm.device), None, None, cache, logits_to_keep=1)
            top, grown = output.logits[:, -1].float().softmax(1).topk(BEAMS), []
            for row, (tokens, before, _) in enumerate(beams):
                for prob, token in zip(top[0][row].tolist(), top[1][row].tolist(), strict=True):
                    if token == tokenizer.eos_token_id and before * prob >= MIN_PROB:
                        finished[tokenizer.decode(tokens)] = before * prob
                    elif before * prob >= MIN_PROB:
                        grown.append(([*tokens, token], before * prob, row))
            beams = sorted(grown, key=lambda beam: -beam[1])[:BEAMS]
            inputs = [tokens[-1:] for tokens, _, _ in beams]
            cache.reorder_cache(torch.LongTensor([row for _, _, row in beams]))
        return sorted(finished.items(), key=lambda pair: -pair[1])

    @cached_property
    def model(self) -> tuple[Any, Any] | None:
        """The tokenizer and the language model, with the LoRA merged in."""
        try:
            repo = open_repo(BASE, ("config.json", "tokenizer*.json"))
            lm = load_pretrained(AutoModelForCausalLM, repo, lambda _: False, dtype=torch.float32)
        except UserError as error:
            log.warning(f"Warning: chat can read little but queries, as `count roads`: {error}")
            return None
        lora = read_tensors(WEIGHTS)  # each kind of layer has one A and one B, stacked by depth
        for kind in (name.removesuffix(".A") for name in lora if name.endswith(".A")):
            for depth, layer in enumerate(lm.model.layers):
                a, b = lora[f"{kind}.A"][depth].float(), lora[f"{kind}.B"][depth].float()
                layer.get_submodule(kind).weight.data.addmm_(b, a)
        for weight in lm.to(device := pick_device()).parameters():  # not the rotary frequencies
            weight.data = weight.data.to(pick_dtype(device))
        return AutoTokenizer.from_pretrained(repo.folder, split_special_tokens=True), lm


def _subject(reading: str) -> list[object]:
    """Return what rival readings must share. `count` and `list`, say, give much the same answer."""
    return [
        {step for step in query.steps if step.word not in ("roads", "tile")}
        if query.steps
        else query
        for query in parse(reading)
    ]


def marked(line: str, names: Iterable[str]) -> str:
    """Return a line in plain characters, with each of the map's names in square brackets."""
    line = unicodedata.normalize("NFKC", line.encode(errors="replace").decode())
    line = " ".join(line.translate(str.maketrans("\u2019\u2212[]", "'-()")).split())
    found = sorted((name for name in names if name in line and not name.isdigit()), key=len)
    pattern = "|".join(map(re.escape, reversed(found))) or "(?!)"
    return re.sub(rf"(?<![\w/.])(?:{pattern})(?![\w/]|\.\w)", r"[\g<0>]", line)


def prompt(previous: str, line: str) -> str:
    return f"{spaced(previous)}\n{spaced(line)}\n"


def spaced(text: str) -> str:
    """Return text in which a quoted word has the same tokens as in the line."""
    return " " + " ".join(text.lower().replace("[", "[ ").replace("]", " ]").split())
