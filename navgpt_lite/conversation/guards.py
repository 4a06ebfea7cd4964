"""Checks that a reading of a line says no more and no less than the line. They use no model."""

import re

from navgpt_lite.conversation.query import FORMATS, QUOTE, SIDES, parse, unquoted

COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
TENS = "thirty forty fifty sixty seventy eighty ninety hundred"
NUMBER_WORDS: dict[str, float] = {
    **{word: number for number, word in enumerate(COUNTING.split())},
    **{word: 10 * number for number, word in enumerate(TENS.split(), 3)},
    **{"no": 0, "quarter": 0.25, "half": 0.5, "a": 1, "single": 1, "couple": 2, "pair": 2},
    **{"t": 3, "y": 3, "tee": 3, "crossroad": 4, "crossroads": 4, "dozen": 12, "thousand": 1000},
}
NUMBER = r"(?<![\w.:])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d*\.?\d+)"
DROP = r"drop|remov\w+|exclud\w+|ignor\w+|hide|(?:leav\w+|filter|throw) out|rid of|discard|skip"
NOT = rf"(?<!or )not|non|without|except|avoid\w*|\w+n't|(?:is|are|do|does|did)nt|{DROP}"
OVER = r"(?:longer|more|greater|higher|bigger) th[ae]n|over|above|exceeding|at least|>=?"
UNDER = r"(?:shorter|less|fewer|lower|smaller) th[ae]n|under|below|at most|<=?"

# A reading has one of the key's words if the line has one of the value's. It has the key's first
# word only then, or if the previous query has it.
LITERAL = {
    "mph": r"mph|miles (?:per|an) hour",
    "kph": r"kph|kmp?h|km/hr?|(?:km|kilom\w+) (?:per|an) hour",
    "km|kph|density": r"kms?|kilom\w+",
    "mi|mph": r"mi|miles?|mileage",
    "yd": r"yds?|yards?",
    "ft": r"ft|feet|(?<!on )(?<!by )foot",
    "walk": r"walk\w*|(?:on|by) foot|pedestrian",
    "bike": r"bikes?|bicycle|cycl(?:e|ing|ist)",
    "north|heading": r"north\w*|n[ew]|n-s|vertical\w*",
    "south|running|heading|north of": r"south\w*|s[ew]",
    "east|heading": r"(?:north|south)?east\w*|[ns]e|e-w|horizontal\w*",
    "west|running|heading|east of": r"(?:north|south)?west\w*|[ns]w",
}
# A reading has one of the key's words if the line has one of the value's.
IMPLIED = {
    "most length|least length all": r"longest",
    "least length|most length all|route|distance": r"shortest",
    "most confidence": r"most (?:confident|certain|sure|reliable)|highest (?:confidence|score)",
    "least confidence": r"least (?:confident|certain|sure|reliable)|lowest (?:confidence|score)",
    "confidence|sure|unsure": r"confiden\w+|how sure|\d+%",
    "most|least|show": r"(?:high|low|few|bigg|larg|small)est|(?<!at )most(?! of)|\w+ernmost",
    "nearest|traced|spacing|distance": r"nearest|closest",
    "near|nearest|within|meets|neighbours|distance|traced|route|in|go": r"nearby|close by",
    "fastest|speed": r"fastest|quickest",
    "item": r"(?:second|third|2nd|3rd) (?:one|\w+est|most|least)",
    "junctions|crossings|spacing|summary": r"junctions?|intersections?|crossroads",
    "arms": r"(?:three|four|3|4).?ways?|t.junctions?",
    "deadend": r"dead.?ends?|cul.de.sacs?|dangl\w+|one way in",
    "unseen": r"wrong|no longer (?:there|exists?)|disappeared|undetected|recall",
    "new|predicted|unseen|known|named": (
        r"(?<!merge the )(?<!combine the )(?:mis+ing(?! an? )|unmapped|new (?:road|street|one)s?)"
    ),
    "known|new|predicted|unseen|status": r"(?:mapped|existing|known) (?:roads?|streets?)",
    "unseen|status|route|networks": r"still (?:there|exists?)",
    "oneway|direction": r"(?:one|two).?way(?! in and)",
    "not oneway|check": r"(?:not|\w+n't) one.?way",
    "not deadend|check": r"(?:not|\w+n't) (?:an? )?(?:dead.?end|cul.de.sac)s?",
    "bridge": r"bridges?",
    "tunnel": r"tunnels?",
    "curvy|curve": r"curv\w+|winding",
    "lanes": r"many lanes",
    "speed": r"speed limits?|maxspeed",
    "density": r"density",
    "name|named|list|save": r"called|names?|(?:un)?named",
    "not named|check": r"no names?|unnamed|nameless|without (?:a )?names?",
    "surface|traced": r"(?:un)?paved|asphalt|tarmac|gravel|dirt|concrete",
    "class|traced": r"residential|primary|secondary|tertiary|motorways?|tracks|service roads?",
    "save|wkt|geojson": r"save|export",
    "wkt": r"wkt",
    "here|junctions": r"this (?:point|spot)",
    # A comparison takes two queries, or one with two subjects.
    ";|or": r"(?<!set )difference|any (?:shorter|quicker|faster)(?! th[ae]n)",
    "route|heading|direction|oneway": r"directions",
    "<=|not|check": r"or (?:less|fewer|under|lower|below)|at most|no (?:more|longer) than",
    ">=|not|check": r"or (?:more|over|higher|above)|at least",
    "show|count(?!.* length)|route": r"add up",
    "px": r"in pixels",
    r"all|\d+": r"sort(?! of)|rank",
    "whole": r"(?:whole|entire) (?:image|scene|town|mosaic|picture)|whole$",
    "top|north": r"(?:top|upper).(?=left|right|half)",
    "bottom|south": r"(?:bottom|lower).(?=left|right|half)",
    "left|west|running": r"(?:the|top|bottom|upper|lower).left",
    "right|east|running": r"(?:the|top|bottom|upper|lower).right",
    "not|known|[<>]=?": r"not counting|other than|apart from|excluding|avoiding",
    # "Not in my map" is `new`, and "not under 5 m" is `>= 5 m`.
    "not|new|unseen|deadend|networks|check|least|unsure|known|distance|[<>]=?": NOT,
}
RANKING = (
    r"\w*(?:est|most)|least|top|first|best|worst|(?:sort|rank|order|desc|asc)\w*|"
    r"(?:max|min)(?:imum|imal)?|record"
)
# A line with a subject and no sign of a follow-up is a whole question.
SUBJECT = r"roads?|streets?|segments?|junctions?|intersections?|network|ends|summary|\[.+\]"
THOSE = r"they|them|their|th[eo]se|(?:the|which|that) one(?!.way)|what(?:'?s| is) left"
FOLLOW_UP = (
    rf"^(?:and|or|but|no|not|with|in|per)|(?:what|how) about|its?|{THOSE}|ones?(?!.way)|"
    r"(?:that|this)(?! (?:are|is|have|do|tile|image|area|my)\w*)|(?<!is )(?<!are )there|same|such|"
    rf"now|only|just|too|also|instead|again|rest|(?:an)?other|remain\w*|meant?|^(?:{DROP})"
)
MOVING = r"(?:north|south|east|west)\w+|[ns][ew]|up|down|f[au]rther|more|again|keep|back|\d+"
ON_ROUTE = r"^to|^from|i|me|we|if|route|way|trip|us(?:e|ing)|via|through|on|without|avoid\w*"
REROUTE = r"try again|using|without|avoid\w*|(?:stick|keep)\w* to"
FILE = rf"[^\s'\"]+\.(?:{FORMATS})"
MERGE = r"merge|combine|together with|(?:save|export|write) (?:my|our|the) map (?:and|plus)"
# What no query can say, and the parser is apt to overlook.
UNMEASURED = (
    r"(?<!-)wide[rst]*|widths?|narrowe[rst]+|steep\w*|busy|olde[rst]+|twice|times as|"
    r"invert\w*|[cm]m|centimet\w+|inch(?:es)?|nautical|furlongs?|epsg\W?\d+|reproject\w*|"
    r"where (?:i|we) w(?:as|ere)|(?:previous|last) (?:view|place|tile)|precision|"
    r"(?:lower|raise) the threshold"
)
# What the vision-language model is never asked to guess.
FACTS = (
    r"how (?:many|long|far|wide|tall|big)|called|(?:name|area|length) of|distance|count the|"
    r"what(?:'?s| is) th(?:at|is) (?:road|street)|any (?:new|missing) roads"
)


def found(pattern: str, text: str) -> list[str]:
    """Return the whole words that match. A unit may follow its number without a space."""
    return re.findall(rf"(?<![a-z'_])(?:{pattern})(?![a-z'_]|\.[a-z])", text.lower())


def stands_alone(line: str, previous: str) -> bool:
    """Whether a line names its own subject, so that the previous query would only mislead."""
    leans = f"{FOLLOW_UP}|{ON_ROUTE}" if "route" in previous else FOLLOW_UP
    return bool(found(SUBJECT, line)) and not found(leans, line)


def with_file_or_unit(reading: str, line: str) -> str:
    """Return a reading with the file or the unit that a line ends in, if it has none."""
    if name := re.search(rf"(?i)\b(?:to|as|into|called|named) ({FILE})\W*$", line):
        return re.sub(rf"^(save .* to) (?:{FORMATS})$", lambda x: f"{x[1]} [{name[1]}]", reading)
    for unit in ("km", "mi", "yd", "ft"):
        cue = next(cue for words, cue in LITERAL.items() if words.startswith(unit))
        if found(rf"in (?:{cue})\W*$", line) and re.match("(list|count|show) (?!.* as )", reading):
            return f"{reading} as {unit}"
    return reading


def as_typed(reading: str, source: str) -> str:
    """Return a reading with its quotes as they stand in `source`, or raise ValueError."""

    def original(quote: re.Match[str]) -> str:
        # Part of a word, of a number or of a path is not a quote.
        before = r"\w/\\~." + "-" * bool(re.search(r"[\d.]", quote[0]))
        words = rf"(?i)(?<![{before}]){re.escape(unquoted(quote[0]))}(?![\w/\\]|\.\w)"
        if match := re.search(words, source):
            return f"[{match[0]}]"
        raise ValueError(f"{quote[0]} is not in the line")

    return re.sub(QUOTE, original, reading)


def unused_words(reading: str, line: str, previous: str) -> list[str]:
    """Return the words of a line that a reading lacks or turns round.

    Raises ValueError if it is no query, has words that nobody gave, or refuses for no cause.
    """
    reading, line, previous = reading.lower(), line.lower(), previous.lower()
    is_measured = False
    for query in parse(reading):
        if query.verb == "cannot":
            is_name = query.argument in line  # with its square brackets
            if is_name or _is_measurable(query.argument):
                raise ValueError(f"{query.argument} can be used")
        elif query.verb in ("look", "general") and found(FACTS, line):
            return found(FACTS, line)
        elif query.verb == "pan" and not found(f"{SIDES}|{MOVING}", line):
            raise ValueError("nothing asks to move")
        elif query.verb == "save" and found(MERGE, line) and found("new", query.text):
            raise ValueError("the known roads are wanted too")
        elif re.search(r"^\w+ route .* roads ", query.text) and found(REROUTE, line):
            raise ValueError("another route is wanted, and not some roads of this one")
        elif "( roads )" in query.text:
            raise ValueError("all the roads are no place")
        elif query.verb != "look":
            is_measured |= bool(query.steps) or query.verb in ("go", "pan")
    if not is_measured and _is_measurable(line):
        raise ValueError("the line can be measured")
    return _unused_in_measuring(reading, line, previous) if is_measured else []


def _unused_in_measuring(reading: str, line: str, previous: str) -> list[str]:
    unused = _turned_round(reading, line) + _lost_subject(reading, line, previous)
    for quote in sorted(re.findall(QUOTE, reading), key=len, reverse=True):
        line = re.sub(rf"\[?(?<!\w){re.escape(unquoted(quote))}(?!\w)\]?", " ", line)
    unused += map(unquoted, re.findall(QUOTE, line))
    if re.search(rf"save .* to (?:{FORMATS})\b", reading):
        unused += re.findall(rf"{FILE}\b", line)
    line, reading, previous = (re.sub(QUOTE, " ", text) for text in (line, reading, previous))

    given = _numbers(f"{line} {previous}") | set(map(NUMBER_WORDS.get, found("[a-z]+", line)))
    if _numbers(re.sub(r"item \d+", "", reading)) - given:
        raise ValueError("a number is not in the line")
    if found("most|least", reading) and not found(RANKING, f"{line} {previous}"):
        raise ValueError("nothing asks for an order")
    numbers = rf"{NUMBER}|\b(?:{'|'.join(COUNTING.split()[3:])})\b"
    for number in re.findall(rf"(?<!those )(?<!these )(?<!all )(?<!of the )(?:{numbers})", line):
        if (_numbers(number) or {NUMBER_WORDS[number]}) - _numbers(reading):
            unused.append(number)
    for words, cue in (LITERAL | IMPLIED).items():
        first = words.partition("|")[0]
        if not found(words, reading):
            unused += found(cue, line)
        elif words in LITERAL and found(first, reading) and not found(cue, f"{line} {previous}"):
            raise ValueError(f"nothing asks for {first}")
    return list(dict.fromkeys(unused + found(UNMEASURED, line)))


def _is_measurable(text: str) -> bool:
    """Whether a text holds only words that a query can say, and so gives no cause to refuse."""
    cues = [*LITERAL.values(), *IMPLIED.values(), SUBJECT, OVER, UNDER, FORMATS]
    cues.append("the|in|of|m|is|it|a|any|loop")
    covered = " ".join(words for cue in cues for words in found(cue, unquoted(text)))
    return set(re.findall("[a-z]+", text)) <= set(re.findall("[a-z]+", covered))


def _turned_round(reading: str, line: str) -> list[str]:
    """Return the comparisons and the negations that a reading has the wrong way round."""
    bounds = reading.replace("not within", ">").replace("within", "<")
    wrong = found(rf"^(?:{DROP}) the \w+est", line) if found("most|least", reading) else []
    for match in re.finditer(rf"\b(no |not )?(?:({OVER})|{UNDER}) ?({NUMBER})", line):
        is_negated = bool(match[1] or found(DROP, line[: match.start()]))
        signs = re.findall(rf"([<>])=? {re.escape(match[3])}(?![\d.])", bounds)
        if signs and (">" if bool(match[2]) != is_negated else "<") not in signs:
            wrong.append(match[0])
    for match in re.finditer(rf"\b(?:{NOT})[ -](?:the |an? )?\[?(\w+)", line):
        if re.search(rf"(?<!not )(?<!if )\[{match[1]}\b", reading):
            wrong.append(match[0])
    return wrong


def _lost_subject(reading: str, line: str, previous: str) -> list[str]:
    """Return words such as "those", if a reading lacks what they stand for."""
    if not previous or found(SUBJECT, line):
        return []
    steps = parse(previous)[-1].steps
    if (
        not steps
        and re.match("unclear|cannot|look|general", previous)
        and found(f"it|{THOSE}", line)
    ):
        raise ValueError("the previous line left no subject")
    kept = (step.text for step in steps if step.kind in ("flag", "value", "compare"))
    is_lost = any(text not in reading for text in kept) and not re.search(r"\d", line)
    return found(THOSE, line) if is_lost else []


def _numbers(text: str) -> set[float]:
    return {float(number.replace(",", "")) for number in re.findall(NUMBER, text)}
