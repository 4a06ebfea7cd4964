"""Turn the model-written examples of parser_examples/ into pairs that chat's parser is trained on.

python tools/parser_examples.py                      # prints each example that is faulty
python tools/parser_examples.py --pairs pairs.json.gz  # also writes varied (prompt, target) pairs

An example is `line => query`, and a blank line ends a conversation. After `@ KIND`, each line is
alone, and follows a random query of that kind. In a query, `those` is the previous selection and
`same` the previous query; steps after them add to it, or replace a step of their own sort.
`$A` is a slot (see `slots`), `<name>` a phrase of phrases.txt, and `{a|b}` a choice.
"""

import argparse
import gzip
import json
import random
import re
import string
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from navgpt_lite.conversation.guards import COUNTING, NUMBER, NUMBER_WORDS, as_typed, unused_words
from navgpt_lite.conversation.parser import prompt, spaced
from navgpt_lite.conversation.query import (
    ASIDE,
    FILTERS,
    FLAGS,
    FORMATS,
    QUOTE,
    RANKS,
    STEPS,
    Step,
    first_step,
    parse,
    unquoted,
)

FOLDER = Path(__file__).with_suffix("")
STATUSES = ("new", "predicted", "known", "unseen")
PRONOUN = (
    r"(?i)^(and|now|just|only|ok|no)\b|\b(it|its|they|them|their|those|these|that|ones?|same)\b"
)
LEANING = r"\bthose\b|^same"
NARROWING = r"(?i)\b(which|any|only|just|drop|exclude|remove|keep|how many|the ones)\b"
SUBJECTLESS = ("unclear", "general", "edit", "look", "cannot [<foreign>]", "cannot [<tail>]")
Pair = tuple[str, str]

PHRASES: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
for entry in (FOLDER / "phrases.txt").read_text("utf-8").splitlines():
    if rule := re.fullmatch(r"<(\w+)> (.*?)(?: =>(.*))?", entry):
        # A phrase with no query of its own stands for itself.
        PHRASES[rule[1]] += [(text, rule[3]) for text in rule[2].split(" | ")]


@dataclass(frozen=True)
class Example:
    source: str
    turns: list[Pair]
    after: list[str]  # kinds of query that may come before


def read_examples(paths: list[Path]) -> Iterator[Example]:
    for path in paths:
        for block in re.split(r"\n\s*\n", path.read_text("utf-8")):
            lines = [line for line in block.splitlines() if line and not line.startswith("#")]
            turns = [(a, b) for a, _, b in (x.rpartition(" => ") for x in lines if x[0] != "@")]
            if lines and lines[0].startswith("@"):
                yield from (Example(path.stem, [turn], lines[0].split()[1:]) for turn in turns)
            elif turns:
                yield Example(path.stem, turns, ["anything"])


def phrased(line: str, query: str, chosen: dict[str, Pair] | None = None) -> Pair:
    """Make each choice, and replace each `<name>` on both sides. `<name2>` is a second one."""
    chosen = {} if chosen is None else chosen
    while choice := re.search(r"{([^{}]*)}", line):
        line = line.replace(choice[0], random.choice(choice[1].split("|")), 1)
    for mark, name in dict(re.findall(r"(<([a-z_]+)\d?>)", line + query)).items():
        if mark not in chosen:
            text, meaning = random.choice(PHRASES[name])
            text, own = phrased(text, meaning or "")
            chosen[mark] = text, text if meaning is None else own
        line, query = line.replace(mark, chosen[mark][0]), query.replace(mark, chosen[mark][1])
    return " ".join(line.split()), " ".join(query.split())


def pick(name: str) -> str:
    return phrased(f"<{name}>", "")[0]


def _point() -> str:
    x, y = (str(random.randrange(random.choice([250, 600, 3000]))) for _ in range(2))
    if random.random() < 0.45:
        digits = random.choice([2, 3, 3, 4, 4, 5, 6])
        x, y = (f"{random.uniform(-n, 2 * n):.{digits}f}" for n in random.sample([5, 44, 85], 2))
        return random.choice([f"{x}, {y}"] * 4 + [f"{x},{y}", f"{x} {y}", f"lat {x} lon {y}"])
    return random.choice([f"{x}, {y}"] * 4 + [f"{x},{y}"] * 3 + [f"{x} {y}", f"x={x}, y={y}"])


def _slot(letter: str) -> Pair:
    """Return what a slot is in a line, and in a query."""
    if letter in "DE":
        return phrased("<part>", "<part>")
    if letter == "K":  # how many
        number = random.choice([2, 3, 3, 4, 5, 5, 6, 7, 8, 10, 10, 12, 15, 20])
        return random.choice([str(number), COUNTING.split()[number]]), str(number)
    if letter in "NMS":  # two sizes and a confidence
        size = random.choice([random.randint(1, 99), 5 * random.randint(2, 99), 100, 50, 1500, 0.5])
        return (str(random.randint(10, 99) / 100 if letter == "S" else size),) * 2
    if letter in "TUI":
        return (pick({"T": "thing", "U": "things", "I": "whole"}[letter]),) * 2
    kinds = dict.fromkeys("ABC", "name") | {"V": "value", "W": "value", "F": "file"}
    text = _point() if letter in "PQR" else pick(kinds[letter])
    if letter in "ABC":
        text = string.capwords(text) if text.islower() else text
        is_marked = random.random() < 0.4  # as the parser marks a name that the map has
        return f"[{text}]" if is_marked else text, f"[{text}]"
    return f"({text})" if letter in "PQR" and random.random() < 0.15 else text, f"[{text}]"


def filled(turns: list[Pair]) -> list[Pair]:
    """Return a conversation with phrases for its marks, and other numbers for its own."""
    slots: dict[str, Pair] = {}
    numbers: dict[str, str] = {}
    chosen: dict[str, Pair] = {}
    turns = [phrased(line, query, chosen) for line, query in turns]
    words = re.findall("[a-z]+", " ".join(line for line, _ in turns).lower())
    fixed = {f"{NUMBER_WORDS[word]:g}" for word in words if word in NUMBER_WORDS}

    def other(number: re.Match[str]) -> str:
        if number[0] in fixed or not re.fullmatch(r"0\.\d\d?|[1-9]\d0?0?", number[0]):
            return number[0]
        scale = 0.01 if "." in number[0] else 10 ** (len(number[0]) - 2)
        value = random.choice([random.randint(10, 99), 5 * random.randint(2, 19)])
        return numbers.setdefault(number[0], f"{value * scale:g}")

    def fill(text: str, side: int) -> str:
        text = re.sub(NUMBER, other, text)
        for letter in re.findall(r"\$([A-Z])", text):
            slots[letter] = slots.get(letter) or _slot(letter)
            text = text.replace(f"${letter}", slots[letter][side])
        return text

    return [(fill(line, 0), fill(query, 1)) for line, query in turns]


def picks_one(step: Step) -> bool:
    return step.kind in ("item", "traced") or (step.kind in RANKS and step.count in ("", "1"))


def _sort(step: Step) -> object:
    """Return what steps have in common if one replaces the other."""
    if step.kind == "compare":
        return step.word, step.op[0]
    if step.kind == "flag":
        return "status" if step.word in STATUSES else step.word
    if step.kind == "stop" and step.word != "via":
        return step.word
    return step.kind if step.kind in ("in", "scope", "mode", "at", "item", "within") else step


def merged(steps: list[Step], added: list[Step], is_same: bool) -> list[Step]:
    for step in added:
        start = max(n for n, one in enumerate(steps) if one.kind in ("noun", "traced"))
        if step.kind == "noun":
            is_there = step == steps[start] and step.word != "neighbours"
            steps = steps + [step] * (not is_there)
            continue
        gone = (_sort(step), "at" * (step.kind == "mode"))
        start *= step.kind != "scope"
        steps = steps[:start] + [one for one in steps[start:] if _sort(one) not in gone]
        end = len(steps)
        # "The longest" and a sorted list are chosen anew, but "of the five longest" are kept.
        while steps[end - 1].kind in RANKS and (
            is_same or picks_one(steps[end - 1]) or steps[end - 1].count == "all"
        ):
            end -= 1
        if step.kind == "item":
            is_one = steps[-1].kind in RANKS and picks_one(steps[-1])
            steps = [*steps[:-1], first_step(steps[-1].text + " all" * is_one), step]
        else:
            steps = [*steps[:end], step, *steps[end:] * (step.kind not in RANKS)]
    return steps


def _in_order(steps: tuple[Step, ...]) -> str:
    """Return the one way in which a selection is written."""
    kinds = ["noun", "traced", *RANKS, "stop", *FILTERS, "scope", *STEPS]
    words = ["from", "to", "via", *FLAGS.split("|")]
    run, keyed = 0, []
    for step in steps:
        run += step.kind in ("noun", *RANKS)
        word = words.index(step.word) if step.kind in ("stop", "flag") else 0
        text = step.text
        if isinstance(step.place, tuple) and not step.alternative:
            inner = re.sub(rf"^\( roads ({QUOTE}) \)$", r"\1", f"( {_in_order(step.place)} )")
            text = re.sub(r"\( .* \)", inner.replace("\\", r"\\"), text)
        keyed.append(
            ((min(run, 1) if step.kind == "scope" else run, kinds.index(step.kind), word), text)
        )
    text = " ".join(text for _, text in sorted(keyed, key=lambda pair: pair[0]))
    return re.sub(r"((?:most|least) \w+) (?:all item )?1\b(?!\.)", r"\1", text)


def resolved(query: str, previous: str) -> str:
    """Return a query in full and in its one right form."""
    done: list[str] = []
    for text in query.split(" ; "):
        last = [one for one in parse(" ; ".join([previous or "next", *done])) if one.steps][-1:]
        own = list(last[0].steps) if last else [first_step("roads")]
        if is_same := text.startswith("same"):
            if not (last and last[0].verb != "distance"):
                unit = re.sub(r" as \w+$", "", previous) if " as " in text else previous
                text, is_same = unit + text.removeprefix("same"), False
            else:
                before, _, after = last[0].text.partition(" ".join(one.text for one in own))
                added, unit = re.findall(r"^same(.*?)( as \w+)?$", text)[0]
                after = re.sub(r"( as \w+)?$", unit, after, count=1) if unit else after
                text = f"{before}those{added}{after}"
        while found := re.search(r"\bthose\b(?![^\[]*\])", text):
            rest, added = text[found.end() :], []
            end = rf" \)| if | as |$| to (\[[^\]]*\.[A-Za-z]\w*\]|{FORMATS})( as \w+)?$"
            while not re.match(end, rest):
                added.append(first_step(rest[1:]))
                rest = rest[len(added[-1].text) + 1 :]
            steps = " ".join(step.text for step in merged(own, added, is_same))
            text = text[: found.start()] + steps + rest
        (one,) = parse(re.sub(r"^go (\[[^\]\d]+\])", r"go roads \1", text))
        text = one.text.replace(" ".join(step.text for step in one.steps), _in_order(one.steps), 1)
        text = re.sub(rf"\broads ({QUOTE}) junctions", r"junctions \1", text)
        if kind_of(text) == "route":
            text = re.sub(
                "^(show (time|length)( time| length)?|count|summary) route", "list route", text
            )
        done.append(text)
    return " ; ".join(dict.fromkeys(done))


def kind_of(reading: str) -> str:
    """Return what a query is about: "road", "roads", "junction", "route" and so on."""
    found = [query for query in parse(reading) if query.steps]
    if not found or found[-1].verb == "distance":
        return "other"
    steps = found[-1].steps
    noun = [step.word for step in steps if step.kind in ("noun", "traced")][-1]
    noun = "roads" if noun in ("segments", "neighbours", "") else noun
    names = [s for s in steps if s.kind == "value" and s.word[1].isupper() and not s.negated]
    is_named = len(names) == 1 + (noun == "junctions") and steps[-1].kind != "noun"
    if picks_one(steps[-1]) or (is_named and not names[0].alternative):
        return noun.removesuffix("s")
    return noun


def stands_alone(line: str, query: str) -> bool:
    """Whether a follow-up means the same after any query of one kind."""
    if query.startswith("same"):
        return bool(re.fullmatch(r"same( as \w+| in [a-z ]+| whole| tile| walk| bike)+", query))
    given = re.findall(rf"{QUOTE}|[\d.]+| as ", query)
    return len(line.split()) > 2 and all(unquoted(one) in line for one in given)


class Sampler:
    """Yields (previous query, line, query), and keeps queries for other lines to follow."""

    def __init__(self, is_plain: bool) -> None:
        self.is_plain = is_plain
        self.pool: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=3000))
        for seed in ("roads", "roads most length", "junctions", "junctions most arms"):
            self.keep(f"list {seed}")
        for seed in ("roads nearest [1, 2]", "route from north to south", "networks"):
            self.keep(f"list {seed}")

    def keep(self, reading: str) -> None:
        if re.fullmatch(ASIDE, reading) or len(reading) > 130:
            return
        kind = kind_of(reading)
        kinds = ["anything"]
        if " ; " not in reading and re.match("(list|count|show|any|summary) ", reading):
            kinds += [kind, *["selection"] * (kind != "other")]
            kinds += ["places"] * (kind in ("roads", "junctions"))
            kinds += ["point"] * bool(re.search(r"nearest \[[-\d][^\]]*\]$", reading))
        for name in kinds:
            self.pool[name].append(reading)

    def before(self, kinds: list[str], line: str, query: str) -> str:
        kind = random.choice(kinds)
        if kind == "nothing" or (kind == "anything" and random.random() < 0.2):
            return ""
        for _ in range(20):
            previous = random.choice(self.pool[kind] or self.pool["roads"])
            # It is not clear whether "and the paved ones?" replaces another value, or adds to it.
            if not ("[" in previous and re.match(r"same.* \[", query) and kind != "point"):
                break
        if kind in ("road", "roads") and not query.startswith("same") and random.random() < 0.15:
            verb = random.choice(["look", "go", f"cannot [{pick('foreign')}]", "wkt"])
            return f"{verb} {' '.join(step.text for step in parse(previous)[0].steps)}"
        return previous

    def turns(self, example: Example) -> Iterator[tuple[str, str, str]]:
        turns, earlier = filled(example.turns), ""
        previous = self.before(example.after, *turns[0])
        if len(turns) > 1 and (re.search(PRONOUN, turns[0][0]) or "unclear" in turns[0][1]):
            previous = ""
        shown = previous
        for line, query in turns:
            reading = target = resolved(query, previous)
            # The parser sees only one query, so it cannot know what an earlier one named.
            quotes = map(unquoted, re.findall(QUOTE, reading))
            is_lost = any(x in earlier and x not in line + shown for x in quotes)
            if is_lost or (shown != previous and re.search(LEANING, query)):
                target = "unclear"
            elif re.search(NARROWING, line) and kind_of(reading).endswith("s"):
                # After "which of those pass the school?", "they" are no longer the old subject.
                target = re.sub(rf"^(cannot {QUOTE}|look) [^;]*$", r"\1", reading)
            yield shown, line, target
            if (shown, target) == (previous, reading) and not self.is_plain:
                self.keep(reading)
                yield from self.variants(previous, line, query, reading)
            if not re.fullmatch(ASIDE, reading):
                previous, shown, earlier = reading, target, earlier + reading

    def variants(
        self, previous: str, line: str, query: str, reading: str
    ) -> Iterator[tuple[str, str, str]]:
        """Yield the same line in other settings, and with more words."""
        leans, chance = re.search(LEANING, query.split(" ; ")[0]), random.random()
        is_measured = parse(reading)[0].verb in ("list", "count", "show", "any", "check")
        if leans and chance < 0.07 and not query.startswith(("cannot", "look")):
            yield phrased("", random.choice(SUBJECTLESS))[1], line, "unclear"
        elif leans and chance < 0.4 and previous and (kind := kind_of(previous)) in self.pool:
            if " ; " not in previous and stands_alone(line, query):
                other = self.before([kind], line, query)
                yield other, line, resolved(query, other)
        elif is_measured and chance > 0.94 and " ; " not in query and "?" not in line[:-1]:
            tail = pick("tail")
            yield previous, f"{line.rstrip('?.!')} {tail}", f"cannot [{tail}]"
        elif is_measured and chance > 0.8 and not leans and query.count("roads") == 1:
            noun = r"(?i)\b(?:the|many|any|all|which|of) (?=(?:road|street)s\b)"
            if len(re.findall(r"(?i)\b(road|street)", line)) == 1 and re.search(noun, line):
                ((word, step),) = filled([("<adjective>", "<adjective>")])
                if not re.search("networks|route", query):
                    more = resolved(query.replace("roads", f"roads {step}".strip()), previous)
                    yield previous, re.sub(noun, lambda m: f"{m[0]}{word} ", line), more


def mistyped(line: str, reading: str, previous: str) -> Pair:
    """Return a line with a slip in one word, which its query then quotes as it is."""
    words = re.findall(r"(?<![\w\[./])[A-Za-z]{4,}(?![\w\]./])", re.sub(QUOTE, "", line))
    if not words or (word := random.choice(words)) in " ".join(re.findall(QUOTE, previous)):
        return line, reading
    at = random.randrange(1, len(word) - 1)
    head, this, following, tail = word[:at], word[at], word[at + 1], word[at + 2 :]
    slips = [following + this, following, this + this + following, this]
    slip = head + random.choice([*slips, random.choice("aeiorstn") + following]) + tail
    reading = re.sub(QUOTE, lambda quote: re.sub(rf"\b{word}\b", slip, quote[0]), reading)
    return re.sub(rf"\b{word}\b", slip, line), reading


def roughened(previous: str, line: str, reading: str) -> Pair:
    """Return a line as it might be typed, and its query."""
    if random.random() < 0.15:
        line, reading = mistyped(line, reading, previous)
    if random.random() < 0.3:
        line = line.rstrip("?.!") + random.choice(["", "", "?", "?", ".", "??", "!"])
    if random.random() < 0.15 and "'" not in reading:
        line = line.replace("'", "")
    if reading not in ("thanks", "unclear"):
        if random.random() < 0.17:
            line = f"{pick(random.choice(['opener', 'opener', 'remark']))} {line}"
        if random.random() < 0.08:
            line = f"{line.rstrip('?.!')}{random.choice(['', ','])} {pick('closer')}"
    return line, reading


def fault(previous: str, line: str, reading: str) -> str:
    try:
        as_typed(reading, f"{line} {previous}")
        return ", ".join(unused_words(reading, line, previous))
    except ValueError as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(FOLDER.glob("*.txt")))
    parser.add_argument("--pairs", type=Path, help="the file to write")
    parser.add_argument("--rounds", type=int, default=14, help="how often each example is varied")
    parser.add_argument("--plain", action="store_true", help="add no slips and no words")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    examples = list(read_examples([path for path in args.files if path.stem != "phrases"]))
    weights = {"lines": 1, "templates": 14}  # conversations are most like real use
    sampler, pairs = Sampler(args.plain), []
    for turn in range(args.rounds if args.pairs else 1):
        chosen = [one for one in examples for _ in range(weights.get(one.source, 3) if turn else 1)]
        for example in random.sample(chosen, len(chosen)):
            try:
                for previous, line, reading in sampler.turns(example):
                    if (words := fault(previous, line, reading)) and not args.pairs:
                        print(f"{example.source}: {line} => {reading}   GUARD: {words}")
                    if "is not in the line" not in words:
                        typed = (
                            (line, reading) if args.plain else roughened(previous, line, reading)
                        )
                        pairs.append((prompt(previous, typed[0]), spaced(typed[1])))
            except ValueError as error:
                if not args.pairs:
                    print(f"{example.source}: in or after {example.turns[0][0]!r}   FAULT: {error}")
    if args.pairs:
        args.pairs.write_bytes(gzip.compress(json.dumps(pairs).encode(), 6))
        print(
            f"Wrote {len(pairs):,} pairs from {sum(len(one.turns) for one in examples):,} examples."
        )


if __name__ == "__main__":
    main()
